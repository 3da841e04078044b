"""Checks a call and turns it into a Problem. It sees only the signature, so nothing else can go stale."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

from falchion import codegen, devices, fusion, tuner
from falchion.arrays import Kind, Layout
from falchion.codegen.program import Program
from falchion.core.config import Config
from falchion.core.convolution import CHANNELS_LAST, Convolution
from falchion.core.dtypes import BF16, FP8, HALF, I32, INT8, DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.memo import cached_property
from falchion.core.problem import Problem, ProblemList, accumulator_type, check_precision, problems_in
from falchion.core.prologue import Prologue
from falchion.core.tensor import Tensor
from falchion.devices.base import Prepared
from falchion.fusion.tracer import Output
from falchion.lowering import Lowered, LoweredList, lower
from falchion.ops.gathered import with_indices
from falchion.ops.names import indexed
from falchion.ops.overlap import Overlaps, Pair, overlaps_itself
from falchion.ops.prologues import Tracing, covering, names_of
from falchion.ops.signature import Signature, array_names
from falchion.ops.staging import StagingCopy

_log = logging.getLogger("falchion")


def default_output_type(a: DType, b: DType) -> DType:
    if a in INT8 and b in INT8:
        return I32
    if a in FP8 and b in FP8:
        return BF16
    return b if b in HALF else a


class Request:
    """`names`, `kinds` and `layouts` are by slot: the arrays that were given, then those to allocate."""

    template: object = None  # `resizing` gives the same one to requests that differ only in their rows.

    def __init__(self, signature: Signature, epilogue: Any) -> None:
        self.signature = signature
        if not isinstance(signature.config, Config | None):
            raise ArgumentTypeError(f"config is {signature.config!r}; expected a falchion.Config")
        self._naming = names_of(epilogue)
        self.names = array_names(signature.operator, signature.args, signature.out, self._naming)
        self.kinds: list[Kind] = [form[0].framework(form) for form in signature.forms]
        self.layouts: list[Layout] = [
            form[0].layout(form, name) for form, name in zip(signature.forms, self.names, strict=True)
        ]
        self.given = len(self.layouts)
        self.first_output = self.given - sum(signature.out)
        self.traced: list[object] = []  # What each of the user's functions left, in order.
        self.staged: dict[int, StagingCopy] = {}

        self.device = self._device_name()
        family, number = devices.parse_name(self.device)
        self.gpu = (number or 0) if family == "cuda" else None
        self.tensors = [self._tensor(slot) for slot in range(self.given)]
        self.results, self.single = self._trace(epilogue)
        self.output_slots = self._place_results()

    @cached_property
    def problem(self) -> Problem | ProblemList:
        return self._traced_problem()

    def _traced_problem(self) -> Problem:
        outputs = [self.tensors[slot] for slot in self.output_slots]
        return self.hooks.problem(self.trace, self.operation, outputs, self.signature.precision)

    def pairs(self) -> tuple[Pair, ...]:
        """The arrays whose overlap is checked on every call."""
        return self._overlaps().pairs() if self.first_output < self.given else ()

    def _overlaps(self) -> Overlaps:
        arguments = range(len(self.signature.operator.operands), self.first_output)
        return Overlaps(problems_in(self.problem), self.names, self.layouts[: self.given], arguments)

    def guarded(self, prepared: Prepared) -> Prepared:
        """With any further check that each call needs before it launches."""
        return prepared

    @cached_property
    def lowered(self) -> Lowered | LoweredList | None:
        target, config = devices.get_target(self.device), self.signature.config
        return lower(self.problem, target, config and config.family) if target else None

    def generate(self) -> tuple[tuner.Choice | None, Program | None]:
        """The config and the launches. The cpu device has neither."""
        if (lowered := self.lowered) is None:
            return None, None
        choice = tuner.choose(lowered, self.signature.config)
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s: %s %s", tuner.title(lowered), choice.reason, choice.config)
        return choice, codegen.generate(lowered, choice.config)

    def _device_name(self) -> str:
        wanted, source = self.signature.device, "device"
        if wanted is None and self.signature.device_variable:
            wanted, source = os.fsdecode(self.signature.device_variable), "FALCHION_DEVICE"
        family, number = ("cuda", None) if wanted is None else devices.parse_name(wanted, source)
        # An empty array has no memory, so where it claims to be counts only if nothing else does.
        on_gpus = [(n, x) for n, x in zip(self.names, self.layouts, strict=True) if x.gpu is not None]
        placed = [(name, x.gpu) for name, x in on_gpus if not x.is_empty]
        placed = placed or [(name, max(x.gpu or 0, 0)) for name, x in on_gpus[:1]]
        if not placed:
            return devices.default_device_name() if wanted is None else str(wanted)
        first, gpu = placed[0]
        for name, other in placed:
            if other != gpu:
                raise ArgumentError(
                    f"{first} is on cuda:{gpu} and {name} is on cuda:{other}; expected one GPU"
                )
        if family != "cuda" or number not in (None, gpu):
            raise ArgumentError(
                f"{source} is {wanted!r}, but {first} is on cuda:{gpu}, and must be used there"
            )
        return f"cuda:{gpu}"

    def _tensor(self, slot: int) -> Tensor:
        """The array as the device will see it."""
        layout = self.layouts[slot]
        if layout.gpu is not None and not layout.is_native:
            raise ArgumentError(
                f"{self.names[slot]} is a GPU array with misaligned or byte-swapped elements; "
                f"expected its address and strides, {layout.strides}, to be multiples of {layout.dtype.size}"
            )
        if layout.gpu is None and not layout.is_empty and (self.gpu is not None or not layout.is_native):
            self.staged[slot] = StagingCopy(layout)
            layout = self.staged[slot].layout
        return layout.tensor(slot)

    def _arguments(self) -> dict[Any, Any]:
        """A Tensor or a ScalarArgument for each key of `args`."""
        arrays, positions = iter(self.tensors[len(self.signature.operator.operands) :]), itertools.count()
        return {
            key: next(arrays) if scalar_type is None else fusion.ScalarArgument(next(positions), scalar_type)
            for key, scalar_type in self.signature.args
        }

    def _trace(self, epilogue: Any) -> tuple[Sequence[Output], bool]:
        """The results, and whether there is one that is not in a tuple."""
        operator, args = self.signature.operator, self._arguments()
        self._trace_prologues(epilogue, with_indices(self.tensors[: len(operator.operands)], args), args)
        self.operation, self.shape = operator.describe(*self.hooks.operands)
        a, b = self.operation.operands
        accumulator_type(a.dtype, b.dtype, operator.operands)  # Refuses a pair that cannot be multiplied.
        given = self.tensors[:2] if self.hooks.scales_accum else (a, b)
        check_precision(self.signature.precision, given[0].dtype, given[1].dtype)
        try:
            self._trace_epilogue(self.hooks.epilogue_args)
        finally:  # This says more than the tracer's refusal to broadcast.
            if self._convolution and self._convolution.channels_first:
                self._check_no_vector(args)
        return self.trace.results, self.trace.single

    def _check_no_vector(self, args: dict[Any, Any]) -> None:
        graphs = [x.graph for x in self.traced if isinstance(x, Prologue | fusion.Trace)]
        broadcast = self.hooks.taken.difference(*[graph.tables for graph in graphs])
        for name, x in args.items():
            if name in broadcast and isinstance(x, Tensor) and len(x.shape) == 1 and x.shape != (1,):
                raise ArgumentError(
                    f"{self.names[x.slot]} has shape {x.shape}, which would lie along the width of "
                    f"an NCHW array such as {self.shape}; expected {(*x.shape, 1, 1)} for a value per channel"
                )

    @property
    def _convolution(self) -> Convolution | None:
        return self.operation if isinstance(self.operation, Convolution) else None

    def _trace_prologues(self, functions: Any, operands: Sequence[Tensor], args: dict[str, Any]) -> None:
        self.hooks = Tracing(functions, operands, args, self._for_matrix)
        self.traced += self.hooks.prologues

    def _for_matrix(self, args: dict[str, Any]) -> dict[str, Any]:
        return args

    def _trace_epilogue(self, args: dict[str, Any]) -> None:
        (a, b), shape = self.operation.operands, self.shape
        default = BF16 if self.hooks.scales_accum else default_output_type(a.dtype, b.dtype)
        types = accumulator_type(a.dtype, b.dtype), default
        args = covering(args, shape, self._naming)
        self.trace = fusion.trace(self.hooks.epilogue, *types, shape, self.operation.shape, args)
        self.traced.append(self.trace)

    def _place_results(self) -> list[int]:
        """The slot of each result."""
        count, out_dtype = len(self.results), self.signature.out_dtype
        if not isinstance(out_dtype, tuple):
            out_dtype = () if out_dtype is None else (out_dtype,)
        given = _one_each("out", self.signature.out, count)
        dtypes = _one_each("out_dtype", out_dtype, count)
        operands = range(len(self.signature.operator.operands))
        home = next((slot for slot in operands if self.layouts[slot].gpu is not None), 0)
        gpu = None if self.layouts[home].gpu is None else self.gpu
        given_slots, slots = iter(range(self.first_output, self.given)), []
        for index, result in enumerate(self.results):
            keyword = indexed("out_dtype", index, count)
            dtype = None if dtypes[index] is None else as_dtype(dtypes[index], keyword)
            if given[index]:
                slots.append(next(given_slots))
                self._check_output(slots[-1], tuple(result.shape), dtype)
            else:
                slots.append(len(self.layouts))
                self.names.append(self._naming.output(index, count))
                self.kinds.append(self.kinds[home])
                layout = self._new_layout(self.kinds[home], dtype or result.dtype, result.shape, gpu)
                self.layouts.append(layout)
                self.tensors.append(self._tensor(slots[-1]))
        return slots

    def _new_layout(self, kind: Kind, dtype: DType, shape: tuple[int, ...], gpu: int | None) -> Layout:
        """C order, except that a convolution's NCHW result is channels-last if one of its operands is."""
        conv = self._convolution
        if conv and conv.channels_first and len(shape) == 4 and kind.allocates_any_order:
            telling = [x for x in conv.operands if x.shape[3] > 1 and x.shape[1] * x.shape[2] > 1]
            if any(x.strides[3] == 1 for x in telling):
                return Layout.dense(dtype, shape, gpu, CHANNELS_LAST)
        return Layout.dense(dtype, shape, gpu)

    def _check_output(self, slot: int, shape: tuple[int, ...], dtype: DType | None) -> None:
        name, layout = self.names[slot], self.layouts[slot]
        if not layout.writable or layout.encoding:
            raise ArgumentError(f"{name} is read-only; expected an array that can be written in place")
        if layout.shape != shape:
            conv = self._convolution
            order = f", read as {'NCHW' if conv.channels_first else 'NHWC'}" if conv else ""
            raise ArgumentError(f"{name} has shape {layout.shape}; expected {shape}{order}")
        if dtype not in (None, layout.dtype):
            raise ArgumentTypeError(f"{name} has type {layout.dtype}; expected {dtype}, as out_dtype says")
        if overlaps_itself(layout):
            raise ArgumentError(
                f"{name}, of shape {layout.shape} and byte strides {layout.strides}, overlaps itself; "
                "expected each element to have memory of its own"
            )


def make_request(signature: Signature, epilogue: Any) -> Request:
    """Of the class that the operation names, if it needs one of its own."""
    kind: type[Request] = getattr(signature.operator, "request", Request)
    return kind(signature, epilogue)


def _one_each(keyword: str, values: Sequence[Any], count: int) -> Sequence[Any]:
    if values and len(values) != count:
        raise ArgumentError(f"{keyword} has {len(values)} entries; expected {count}, one for each result")
    return values or [None] * count
