"""`tune` and `tuning`: from a call's arguments to scratch arrays, trials and a record."""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from falchion import codegen, devices, tuner
from falchion.core.config import Config
from falchion.core.dtypes import INT8
from falchion.core.errors import ArgumentError, KernelError
from falchion.core.problem import Problem, ProblemList, problems_in
from falchion.core.tensor import ceil_div
from falchion.devices import cache
from falchion.devices.base import Prepared
from falchion.devices.cuda.context import get_context
from falchion.devices.cuda.memory import get_pool
from falchion.lowering import Lowered, LoweredList, lower
from falchion.ops import dispatch
from falchion.ops.arguments import Arguments, read_arguments
from falchion.ops.operator import Operator
from falchion.tuner import records
from falchion.tuner.buckets import buckets
from falchion.tuner.rig import GpuRig, Rig, Slot
from falchion.tuner.trials import Trials, Tuning

DEFAULT_BUDGET = 3.0
# Candidates must agree with this kernel, which shares no mainloop with the fast ones.
REFERENCE = Config(family="simt", split_k=1, stream_k=False)
_log = logging.getLogger("falchion")
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class _Effort:
    mode: str
    budget: float
    again: bool = False

    def __post_init__(self) -> None:
        if self.mode not in records.MODES:
            raise ArgumentError(f"mode is {self.mode!r}; expected one of {records.MODES}")
        if not isinstance(self.budget, Real) or not float(self.budget) >= 0:
            raise ArgumentError(f"budget is {self.budget!r}; expected a number of seconds")


def tune(
    function: Callable[..., Any] | Operator,
    *operands: Any,
    mode: str = "budget",
    budget: float = DEFAULT_BUDGET,
    vary: Mapping[str, tuple[int, int]] | None = None,
    again: bool = False,
    **keywords: Any,
) -> Tuning:
    """Measures configs for `function(*operands, **keywords)`, and records the best for all later calls.

    mode    "budget"; "first", for the first config that is right; or "exhaustive"
    budget  the seconds after which no more configs are started, for each size
    vary    such as `{"m": (1, 4096)}`, to tune a range of sizes; the arrays have the largest
    again   whether to measure even if there is a record that is at least as thorough

    No array is written. The result has `.config`, and prints as a table.
    """
    effort = _Effort(mode, budget, again)
    job = _Job(read_arguments(function, operands, keywords))
    problems = buckets(job.request.problem, vary)
    if job.is_capturing():
        raise ArgumentError("tune was called while a CUDA graph is captured; expected it before the capture")
    *smaller, largest = [job.tune(problem, effort) for problem in problems]
    return replace(largest, buckets=tuple(smaller))


@contextmanager
def tuning(*, mode: str = "budget", budget: float = DEFAULT_BUDGET) -> Iterator[list[Tuning]]:
    """Inside it, any thread tunes a problem that has no record before running it. Yields the results.

    A call that is captured in a CUDA graph is not tuned. The keywords are those of `tune`.
    """
    effort, results = _Effort(mode, budget), list[Tuning]()
    seen: set[object] = set()

    def prepare(signature: tuple[Any, ...], epilogue: Any, *reading: Any) -> dispatch.Call:
        job = _Job(Arguments(signature, epilogue, *reading))
        identity = job.request.problem, job.request.device, job.request.signature.config
        if identity not in seen:
            if job.is_capturing():
                return job.call  # Not kept, so that the same call is tuned after the capture.
            results.append(job.tune(job.request.problem, effort))
            seen.add(identity)
        return dispatch.prepared_call(signature, epilogue)

    dispatch.PREPARERS.append(prepare)
    dispatch.forget_calls()
    try:
        yield results
    finally:
        dispatch.PREPARERS.remove(prepare)


class _NoLaunch:
    workspace_bytes = 0

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        pass


class _Job:
    def __init__(self, given: Arguments) -> None:
        self._given, self.request = given, given.request()
        # Values that the call would refuse, such as offsets out of order, must not shape a record.
        # A Layout in an array's place has no address, and so none to check.
        layouts = self.request.layouts[: self.request.given]
        if all(pointer or layout.is_empty for pointer, layout in zip(given.pointers, layouts, strict=True)):
            self.request.guarded(_NoLaunch())(given.pointers, given.scalars, 0)

    @cached_property
    def call(self) -> dispatch.Call:
        return dispatch.Call(self.request)

    def is_capturing(self) -> bool:
        gpu = self.request.gpu
        return gpu is not None and any(map(get_context(gpu).is_capturing, self._streams()))

    def _streams(self) -> set[int]:
        first, others = dispatch.choose_stream(self.call, self._given.loans, self._given.stream)
        return {first, *others}

    def tune(self, problem: Problem | ProblemList, effort: _Effort) -> Tuning:
        target, wanted = devices.get_target(self.request.device), self.request.signature.config or Config()
        if target is None:
            return Tuning("cpu", None, "this device runs no kernel, so there is nothing to tune")
        lowered = lower(problem, target, wanted.family)
        key, sizes = records.key_of(lowered, wanted), records.sizes_of(lowered)
        title = records.title(key, sizes)
        configs = tuner.candidates(lowered, wanted)
        if not all(sizes):
            return Tuning(title, configs[0], "the GEMM is empty, so there is nothing to tune")
        with _one_at_a_time:
            old = None if effort.again else tuner.choose(lowered, wanted).record
            if old and old.sizes == sizes and old.is_as_thorough_as(effort.mode):
                return Tuning(title, old.config, f"as recorded in {old.path}")
            record = records.Record(key, sizes, configs[0], effort.mode)
            trials = self._try(problem, lowered, configs, record, effort.budget)
        if trials.winner is None:
            first = f"{configs[0]}: {trials.rejected[configs[0]]}"
            raise KernelError(f"no config for {title} agrees with the simt kernel; the first was {first}")
        note = f"tried {len(trials.microseconds) + len(trials.rejected)} of {len(configs)} configs"
        return Tuning(title, trials.winner, note, trials.microseconds, trials.rejected)

    def _try(
        self,
        problem: Problem | ProblemList,
        lowered: Lowered | LoweredList,
        configs: list[Config],
        record: records.Record,
        budget: float,
    ) -> Trials:
        gpu, device = self.request.gpu, devices.get_device(self.request.device)
        plain = lower(problem, lowered.target, REFERENCE.family)  # It may dequantise where the others scale.
        slots, reference = self._slots, tuner.candidates(plain, REFERENCE)[0]

        def prepare(config: Config) -> Prepared:
            own = plain if config.family == REFERENCE.family else lowered
            return device.prepare(problem, codegen.generate(own, config))

        with Rig() if gpu is None else GpuRig(gpu) as rig:
            rotation = (
                1 if gpu is None else ceil_div(2 * lowered.target.l2_bytes, _operand_bytes(lowered.problem))
            )
            rig.load(slots, self._given.scalars, rotation, _has_floats(problem))
            trials = Trials(rig, prepare)
            try:
                trials.run(records.title(record.key, record.sizes), configs, reference, record.mode, budget)
            except KeyboardInterrupt:
                # An exhaustive search that was interrupted must not pass for a whole one.
                _keep(record._replace(mode="first" if record.mode == "first" else "budget"), trials)
                raise
            _keep(record, trials)
        return trials

    @cached_property
    def _slots(self) -> list[Slot]:
        request, slots = self.request, []
        if request.gpu is not None:
            for stream in self._streams():
                get_context(request.gpu).synchronize(stream)
        for slot, layout in enumerate(request.layouts):
            is_packed = bool(layout.encoding and layout.encoding.nibbles)
            layout = request.staged[slot].layout if slot in request.staged else layout
            span, is_output = (0, 0) if layout.is_empty else layout.span, slot >= request.first_output
            is_operand = slot < len(request.signature.operator.operands)
            is_random = is_operand and (layout.dtype.is_float or layout.dtype in INT8)
            contents = None if is_output or is_random else self._contents(slot, span)
            slots.append(Slot(layout.dtype, span, layout.misalignment, is_output, contents, is_packed))
        return slots

    def _contents(self, slot: int, span: tuple[int, int]) -> np.ndarray[Any, Any]:
        """An argument keeps its values: they may be indices, or choose between branches."""
        request, pointer = self.request, self._given.pointers[slot]
        if staged := request.staged.get(slot):
            view = staged.elements.view(pointer)
            return np.array(view, view.dtype.newbyteorder("="), order="C")
        contents = np.zeros(span[1] - span[0], np.uint8)
        if pointer and contents.size and request.gpu is None:
            ctypes.memmove(contents.ctypes.data, pointer + span[0], contents.size)
        elif pointer and contents.size and request.gpu is not None:
            pool, stream = get_pool(request.gpu), min(self._streams())
            pool.download(contents.ctypes.data, pointer + span[0], contents.size, stream)
            pool.context.synchronize(stream)
        return contents


def _operand_bytes(problem: Problem | ProblemList) -> int:
    pairs = (p for x in problems_in(problem) for p in zip(x.operation.operands, x.prologues, strict=True))
    sources = [prologue.source if prologue else operand for operand, prologue in pairs]
    return sum(x.distinct_elements * x.dtype.size for x in sources)


def _has_floats(problem: Problem | ProblemList) -> bool:
    return any(node.dtype.is_float for x in problems_in(problem) for node in x.epilogue.graph.nodes)


def _keep(record: records.Record, trials: Trials) -> None:
    for config, why in trials.rejected.items():
        _log.warning("Tuning rejected %s: %s", config, why)
    if trials.winner:
        try:
            records.write(record._replace(config=trials.winner))
        except OSError as error:
            _log.warning("The tuned config is not recorded. %s", cache.describe_write_failure(error))
        dispatch.forget_calls()
