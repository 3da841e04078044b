"""The plans for a convolution and its two gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from falchion.arrays import Layout
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion.shaping import integers
from falchion.ops import conv
from falchion.plans.base import OperationBase
from falchion.plans.calls import PlanCall, Settings
from falchion.plans.enums import (
    ConvKind,
    DataType,
    IteratorAlgorithm,
    SplitKMode,
    StrideSupport,
    Swizzle,
    member,
    optional,
)
from falchion.plans.operation import PlanOperation, RunResult
from falchion.plans.options import BANDS
from falchion.plans.plan import NATURAL, Alignments
from falchion.plans.runner import MAX_CALLS, Runner
from falchion.plans.tensors import Declared, declare, layout_of, stand_ins
from falchion.plans.visitor import Visitor
from falchion.tuner.trials import Tuning

# Without arrays, the kernel is chosen for a layer that is large enough to fill any GPU.
_IMAGE, _FILTERS = (128, 28, 28, 256), (256, 3, 3, 256)
_TYPICAL_SHAPES = {
    "fprop": {"A": _IMAGE, "B": _FILTERS, "D": _IMAGE},
    "dgrad": {"A": _IMAGE, "B": _FILTERS, "D": _IMAGE},
    "wgrad": {"A": _IMAGE, "B": _IMAGE, "D": _FILTERS},
}


class Conv2d(OperationBase):
    """`D = activation(alpha * convolve(A, B) + beta * C)`. Shapes are NCHW for torch, and otherwise NHWC.

    A, B and D are the input, weight and output for `kind="fprop"`; the output's gradient, the weight and the
    input's gradient for "dgrad"; the output's gradient, the input and the weight's gradient for "wgrad".
    The other parameters are as in `Gemm`.
    """

    def __init__(
        self,
        kind: Any = "fprop",
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        element: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        element_accumulator: Any = None,
        cc: int | None = None,
        kernel_cc: int | None = None,
    ) -> None:
        self.conv_kind = member(ConvKind, kind, "kind")
        self._kind = self.conv_kind.name.lower()
        self._iterator_algorithm: IteratorAlgorithm | None = None
        elements = {"A": element_A, "B": element_B, "C": element_C, "D": element_D}
        declared = declare({"A": A, "B": B, "C": C, "D": D}, elements, element)
        super().__init__(
            conv.rules(self._kind, (), _TYPICAL_SHAPES[self._kind]["D"], 1, 1, 1, 1, "NHWC"),
            {name: Declared(x.dtype) for name, x in declared.items()},
            (A, B, C, D),
            alpha=alpha,
            beta=beta,
            element_accumulator=element_accumulator,
            tf32=all((element if x is None else x) is DataType.tf32 for x in (element_A, element_B)),
            cc=cc,
            kernel_cc=kernel_cc,
        )

    def _adopt(self, settings: Settings) -> None:
        if isinstance(settings.epilogue, Visitor) and len(settings.epilogue.shape) != 4:
            raise ArgumentError(
                f"the epilogue_visitor's accum has shape {settings.epilogue.shape}; "
                "expected the four axes of a convolution's result"
            )
        super()._adopt(settings)

    def _keep(self, settings: Settings) -> None:
        super()._keep(settings)
        self._runners: dict[object, Runner] = {}  # One for each geometry and split.

    def _typical_call(self, settings: Settings, alignments: Alignments = NATURAL) -> PlanCall:
        """Leaves out any visitor, whose examples would not fit the typical layer."""
        if isinstance(settings.epilogue, Visitor):
            settings = replace(settings, epilogue=self._linear("identity"))
        return super()._typical_call(settings, alignments)

    def _typical_layouts(self, alignments: Alignments, shape: tuple[int, ...] | None) -> dict[str, Layout]:
        return stand_ins(self._declared, _TYPICAL_SHAPES[self._kind], alignments, {})

    def _set(self, algorithm: Any, stride_support: Any, swizzle: Any, activation: Any) -> None:
        optional(StrideSupport, stride_support, "stride_support")
        given = {"iterator_algorithm": algorithm, "swizzling_functor": swizzle, "activation": activation}
        for name, value in given.items():
            if value is not None:
                setattr(self, name, value)

    def construct(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
        iterator_algorithm: Any = None,
        stride_support: Any = None,
        swizzling_functor: Any = None,
        epilogue_functor: Any = None,
    ) -> PlanOperation:
        """The kernel for a typical layer, not compiled. `epilogue_functor` is an activation."""
        self._set(iterator_algorithm, stride_support, swizzling_functor, epilogue_functor)
        return self._construct(tile_description, (alignment_A, alignment_B, alignment_C))

    def compile(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
        iterator_algorithm: Any = None,
        stride_support: Any = None,
        swizzling_functor: Any = None,
        epilogue_functor: Any = None,
        print_module: bool = False,
    ) -> PlanOperation:
        """Compiles what `construct` describes. The plan keeps the tile, and the result as `operation`.

        Prologues are left out, so a plan that has one builds its kernels at the first run.
        """
        self._set(iterator_algorithm, stride_support, swizzling_functor, epilogue_functor)
        return self._compile(tile_description, (alignment_A, alignment_B, alignment_C), print_module)

    def run(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        stride: conv.Pair = (1, 1),
        padding: conv.Padding = (0, 0),
        dilation: conv.Pair = (1, 1),
        alpha: float | None = None,
        beta: float | None = None,
        split_k: Any = ("serial", 1),
        sync: bool = True,
        print_module: bool = False,
        stream: Any = None,
        *,
        visitor_args: Any = None,
    ) -> RunResult:
        """A gradient's shape is that of D, or else of C. With one slice, split-K is chosen automatically."""
        runner = self._runner_for(A, B, self._shape(C, D, visitor_args), stride, padding, dilation, split_k)
        inputs = self._inputs(A, B, C, D, alpha, beta, visitor_args, stream)
        return self._run(runner, inputs, sync, print_module)

    def tune(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        stride: conv.Pair = (1, 1),
        padding: conv.Padding = (0, 0),
        dilation: conv.Pair = (1, 1),
        alpha: float | None = None,
        beta: float | None = None,
        split_k: Any = ("serial", 1),
        *,
        visitor_args: Any = None,
        **how: Any,
    ) -> Tuning:
        """Tunes what `run` would do, and writes no array. `how` is the options of `falchion.tune`."""
        runner = self._runner_for(A, B, self._shape(C, D, visitor_args), stride, padding, dilation, split_k)
        return self._tune(runner, (A, B, C, D, alpha, beta, visitor_args), how)

    def _shape(self, C: Any, D: Any, visitor_args: Any) -> Any:
        """A gradient's shape, which does not follow from the operands."""
        if self._kind == "fprop":
            return None
        if D is None and isinstance(visitor_args, Mapping):
            D = visitor_args.get("D")
        result = next((x for x in (D, self.D, C, self.C) if x is not None), None)
        if result is None:
            raise ArgumentError(f"D is missing; expected it, or a C, to give {self._kind}'s result its shape")
        return getattr(result, "shape", None) or layout_of(result, "D")[1].shape

    def _runner_for(
        self, A: Any, B: Any, shape: Any, stride: Any, padding: Any, dilation: Any, split_k: Any
    ) -> Runner:
        A, B = self.A if A is None else A, self.B if B is None else B
        rules = conv.rules(
            self._kind, [x for x in (A, B) if x is not None], shape, stride, padding, dilation, 1, None
        )
        slices, settings = _read_split(split_k), self._current().settings
        runner = self._runners.get((rules, slices))
        if runner is None:
            if len(self._runners) >= MAX_CALLS:
                self._runners.clear()
            settings = replace(settings, rules=rules, options=replace(settings.options, split_k=slices))
            runner = self._runners[rules, slices] = Runner(settings, self._warned, self._bound)
        return runner

    @staticmethod
    def output_size(
        input_size: Sequence[int],
        weight_size: Sequence[int],
        padding: conv.Padding,
        stride: conv.Pair,
        dilation: conv.Pair,
    ) -> tuple[int, ...]:
        """(N, P, Q, K), from NHWC and KRSC."""
        shapes = {"x": integers(input_size, "input_size"), "w": integers(weight_size, "weight_size")}
        return conv.rules("fprop", (), None, stride, padding, dilation, 1, "NHWC").geometry(shapes)[1]["y"]

    @property
    def iterator_algorithm(self) -> IteratorAlgorithm | None:
        """A hint: the loader follows from the channels and the geometry."""
        return self._iterator_algorithm

    @iterator_algorithm.setter
    def iterator_algorithm(self, value: Any) -> None:
        self._iterator_algorithm = optional(IteratorAlgorithm, value, "iterator_algorithm")

    @property
    def swizzling_stride(self) -> int:
        """How many rows of tiles are rasterised together: 1, 2, 4 or 8."""
        return BANDS.get(self.swizzling_functor or Swizzle.IdentitySwizzle1, 1)

    @swizzling_stride.setter
    def swizzling_stride(self, value: Any) -> None:
        if type(value) is not int or value not in (1, 2, 4, 8):
            raise ArgumentError(f"swizzling_stride is {value!r}; expected 1, 2, 4 or 8")
        self.swizzling_functor = Swizzle[f"IdentitySwizzle{value}"]


def _read_split(split_k: Any) -> int | None:
    """Both split-K modes reduce the slices in a fixed order, and then run the epilogue once."""
    if (
        not isinstance(split_k, tuple | list)
        or len(split_k) != 2
        or type(split_k[1]) is not int
        or split_k[1] < 1
    ):
        raise ArgumentError(f"split_k is {split_k!r}; expected ('serial' or 'parallel', a positive integer)")
    member(SplitKMode, split_k[0], "the mode of split_k")
    return split_k[1] if split_k[1] > 1 else None


class _OneKind(Conv2d):
    """Takes `Conv2d`'s parameters but `kind`, with its own names for A, B and D."""

    _fixed_kind: ClassVar[str]
    _names: ClassVar[tuple[str, str, str]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(self._fixed_kind, *arguments, **self._renamed(keywords))

    def run(self, *arguments: Any, **keywords: Any) -> RunResult:
        return super().run(*arguments, **self._renamed(keywords))

    def tune(self, *arguments: Any, **keywords: Any) -> Tuning:
        return super().tune(*arguments, **self._renamed(keywords))

    def _renamed(self, keywords: dict[str, Any]) -> dict[str, Any]:
        for own, common in zip(self._names, "ABD", strict=True) if keywords else ():
            for prefix in ("", "element_"):
                if prefix + own in keywords:
                    if prefix + common in keywords:
                        raise ArgumentTypeError(
                            f"got {prefix + own} and {prefix + common}; expected one of them"
                        )
                    keywords[prefix + common] = keywords.pop(prefix + own)
        return keywords


class Conv2dFprop(_OneKind):
    """`Conv2d("fprop", ...)`, with A, B and D named `input`, `weight` and `output`."""

    _fixed_kind, _names = "fprop", ("input", "weight", "output")


class Conv2dDgrad(_OneKind):
    """`Conv2d("dgrad", ...)`, with A, B and D named `grad_output`, `weight` and `grad_input`."""

    _fixed_kind, _names = "dgrad", ("grad_output", "weight", "grad_input")


class Conv2dWgrad(_OneKind):
    """`Conv2d("wgrad", ...)`, with A, B and D named `grad_output`, `input` and `grad_weight`."""

    _fixed_kind, _names = "wgrad", ("grad_output", "input", "grad_weight")
