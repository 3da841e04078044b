"""Runs a call: one look-up finds it prepared, or else it is prepared and kept."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from falchion import devices
from falchion.arrays import Kind, Loan, stream_handle
from falchion.arrays.allocator import workspace_memory
from falchion.arrays.base import HostMemory, Memory
from falchion.core.errors import ArgumentTypeError
from falchion.devices.cuda.context import LEGACY_STREAM, get_context
from falchion.devices.cuda.memory import get_pool
from falchion.fusion.dynamo import has_recent_torch, in_dynamo, untraced
from falchion.ops import resizing
from falchion.ops.operator import Operator
from falchion.ops.overlap import check_apart
from falchion.ops.prologues import names_of
from falchion.ops.request import Request
from falchion.ops.signature import RETRACE, Signature, read_call
from falchion.ops.staging import Staged

MAX_PREPARED_CALLS = 4096
# A prepared call's memory grows with its arrays, by about 2 KB each, and a list has thousands.
MAX_PREPARED_ARRAYS = 2**15
_calls: dict[object, "Call"] = {}
_total_weight = 0
_calls_lock = threading.RLock()  # For changes; a look-up needs none.
# The last of these, if there is one, prepares the calls that are not found. `tuning` adds one.
PREPARERS: list[Callable[..., "Call"]] = []
# While torch.compile traces a call, this makes it a node of the graph, or returns None. The package sets it.
add_to_graph: Callable[..., Any] | None = None
# A child cannot use its parent's kernels, and preparing afresh is what tells it so.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_calls.clear)


@functools.lru_cache(maxsize=256)
class Frameworks:
    """What the arrays' frameworks need around a launch. Calls that differ only in sizes share it."""

    def __init__(
        self, kinds: tuple[Kind, ...], names: tuple[str, ...], on_gpu: tuple[bool, ...], written: range
    ) -> None:
        """`written` are the slots of the outputs that are given. Those to allocate follow."""
        self.names = names
        self.tracing_checks = [
            (hint, kind, names[kinds.index(kind)]) for kind in set(kinds) for hint in kind.tracing_hints
        ]
        hooks = [(slot, kinds[slot].before_write) for slot in written]
        self.before_writes = [(slot, hook, names[slot]) for slot, hook in hooks if hook]
        exports = [(slot, kinds[slot].export) for slot in range(written.stop, len(kinds))]
        self.exports = [(slot, export) for slot, export in exports if export]
        # The first framework that has streams lends its stream and its memory. Any others are guests.
        with_streams = [kind for kind in dict.fromkeys(compress(kinds, on_gpu)) if kind.current_stream]
        self.lender = with_streams[0] if with_streams else None
        self.guests: list[Any] = [kind.current_stream for kind in with_streams[1:]]


class Call:
    """All that can be worked out from a signature, laid out so that `dispatch` has little left to do."""

    def __init__(self, request: Request) -> None:
        problem, given, gpu = request.problem, request.given, request.gpu
        kinds, layouts = request.kinds, tuple(request.layouts)
        device, self.gpu = devices.get_device(request.device), gpu
        # Capped, so that the longest lists cannot evict each other, or everything else, on every call.
        self.weight = min(len(layouts), MAX_PREPARED_ARRAYS // 4)
        self.pairs = request.pairs()
        self.layouts = layouts if self.pairs else ()
        on_gpu = tuple([x.gpu is not None for x in layouts])
        shared = Frameworks(tuple(kinds), tuple(request.names), on_gpu, range(request.first_output, given))
        self.names, self.tracing_checks, self.guests = shared.names, shared.tracing_checks, shared.guests
        self.before_writes, self.exports, lender = shared.before_writes, shared.exports, shared.lender
        self.current_stream: Any = lender and lender.current_stream
        self.allocators = tuple([kinds[slot].allocator(layouts[slot]) for slot in range(given, len(layouts))])
        self.output_slots = tuple(request.output_slots)
        self.single_slot = self.output_slots[0] if request.single else None

        prepared = device.prepare(problem, resizing.program_for(request))
        if request.staged:
            prepared = Staged(prepared, problem, request.staged, request.first_output, gpu)
        self.run, self.workspace_bytes = request.guarded(prepared).__call__, prepared.workspace_bytes
        if gpu is not None and self.workspace_bytes:
            self.memory: Memory = workspace_memory(gpu, lender.workspace(gpu) if lender else get_pool(gpu))
        elif self.workspace_bytes:
            self.memory = HostMemory()

    def queue(self, arrays: list[Any], pointers: list[int], scalars: Sequence[Any], stream: int) -> None:
        """Allocates the results, appends them to `arrays`, and launches. The caller has checked the rest."""
        for allocate in self.allocators:
            array, pointer = allocate(stream)
            arrays.append(array)
            pointers.append(pointer)
        workspace = self.memory.allocate(self.workspace_bytes, stream) if self.workspace_bytes else 0
        pointers.append(workspace)
        try:
            self.run(pointers, scalars, stream)
        finally:
            if workspace:
                self.memory.free(workspace, stream)


class JointCall(Call):
    """Calls on one GPU that run in turn, each on some of the arrays. It is only ever queued."""

    def __init__(self, calls: Sequence[Call], positions: Sequence[Sequence[int]]) -> None:
        self.gpu, self.current_stream = calls[0].gpu, calls[0].current_stream
        self.weight = sum(call.weight for call in calls)
        self._parts = list(zip(calls, positions, strict=True))

    def queue(self, arrays: list[Any], pointers: list[int], scalars: Sequence[Any], stream: int) -> None:
        for call, positions in self._parts:
            call.queue(arrays, [pointers[at] for at in positions], scalars, stream)


def prepared_call(signature: tuple[Any, ...], epilogue: Any) -> Call:
    try:
        return _calls[signature]
    except (KeyError, TypeError):  # If something is unhashable, Request says what.
        pass
    return _prepare(signature, epilogue)


def _prepare(signature: tuple[Any, ...], epilogue: Any) -> Call:
    request = resizing.request_for(Signature(*signature), epilogue)
    is_retraced = request.signature.epilogue is RETRACE
    key = (signature, names_of(epilogue), *request.traced) if is_retraced else signature
    try:
        call = _calls.get(key)
    except TypeError as error:
        raise ArgumentTypeError(f"a keyword's value cannot be used: {error}") from error
    if call is None:
        _keep(key, call := Call(request))
    return call


find_call = _calls.get  # By a signature, or by an alias that `launch` was given.


def join_calls(key: object, aliases: Sequence[object], positions: Sequence[Sequence[int]]) -> None:
    """Keeps the calls with these aliases as one, if all are still kept."""
    with _calls_lock:
        if all(alias in _calls for alias in aliases):
            _keep(key, JointCall([_calls[alias] for alias in aliases], positions))


def _keep(key: object, call: Call) -> None:
    """Evicts the oldest calls to make room."""
    global _total_weight
    with _calls_lock:
        if not _calls:
            _total_weight = 0
        if _calls.setdefault(key, call) is call:
            _total_weight += call.weight
        while len(_calls) > MAX_PREPARED_CALLS or _total_weight > MAX_PREPARED_ARRAYS:
            _total_weight -= _calls.pop(next(iter(_calls))).weight


def dispatch(
    operator: Operator,
    arrays: list[Any],
    out: Any,
    out_dtype: Any,
    epilogue: Any,
    args: Any,
    precision: Any,
    config: Any,
    device: Any,
    stream: Any,
) -> Any:
    if in_dynamo():
        if out is None and config is None and stream is None and add_to_graph and has_recent_torch():
            results = add_to_graph(operator, arrays, out_dtype, epilogue, args, precision, device)
            if results is not None:
                return results
        # torch.compile would otherwise trace all that follows, and turn its NumPy into PyTorch.
        outside = untraced(dispatch)
        return outside(operator, arrays, out, out_dtype, epilogue, args, precision, config, device, stream)
    if stream is not None:
        stream = stream_handle(stream)
    signature, pointers, scalars, loans = read_call(
        operator, arrays, out, out_dtype, epilogue, args, precision, config, device, stream
    )
    return launch(signature, epilogue, arrays, pointers, scalars, loans, stream)


def run_operator(
    operator: Operator,
    arrays: list[Any],
    device: Any,
    stream: Any = None,
    *,
    dtype: Any = None,
    args: Any = None,
) -> Any:
    """For those that are no GEMM, and so take no `out`, epilogue, precision or config."""
    return dispatch(operator, arrays, None, dtype, None, args, None, None, device, stream)


def launch(
    signature: tuple[Any, ...],
    epilogue: Any,
    arrays: list[Any],
    pointers: list[int],
    scalars: list[Any],
    loans: list[Loan],
    stream: Any,
    alias: object = None,
) -> Any:
    """Runs what `read_call` has read. Each function call here is a few percent of a GEMM's host time.

    `alias` is a key that stands for the signature, and is cheaper to hash.
    """
    try:
        call = _calls.get(alias or signature)
    except TypeError:
        call = None
    if call is None:
        if preparers := PREPARERS[-1:]:
            call = preparers[0](signature, epilogue, pointers, scalars, loans, stream)
        else:
            call = _prepare(signature, epilogue)
        if alias:
            with _calls_lock:
                if _calls.get(signature) is call:
                    _keep(alias, call)

    for hint, kind, name in call.tracing_checks:
        if hint():
            kind.refuse_tracing(name)
    for output, other, low, high, may_coincide in call.pairs:
        if low < (distance := pointers[output] - pointers[other]) < high and (distance or not may_coincide):
            check_apart(call.names, call.layouts, output, other, distance)
    for slot, before_write, name in call.before_writes:
        before_write(arrays[slot], name)

    others = None
    if loans or call.guests:
        stream, others = _join_streams(call, loans, stream)
    elif stream is None:
        stream = call.current_stream(call.gpu) if call.current_stream else LEGACY_STREAM
    elif call.current_stream and stream != call.current_stream(call.gpu):
        others = set()  # The framework would reuse a freed array's memory without waiting for this stream.
    try:
        call.queue(arrays, pointers, scalars, stream)
    finally:
        if others is not None:
            _part_streams(call, (loans, tuple(arrays)), stream, others)

    for slot, export in call.exports:
        arrays[slot] = export(arrays[slot])
    if call.single_slot is not None:
        return arrays[call.single_slot]
    return tuple([arrays[slot] for slot in call.output_slots])


def choose_stream(call: Call, loans: list[Loan], stream: int | None) -> tuple[int, set[int]]:
    """The stream to launch on, and the others that the arrays may be in use on."""
    streams = [loan.stream for loan in loans if loan.stream is not None]
    if stream is not None:
        streams.insert(0, stream)
    elif call.current_stream:
        streams[:0] = [current(call.gpu) for current in (call.current_stream, *call.guests)]
    first = streams[0] if streams else LEGACY_STREAM
    if stream is None and call.gpu is not None and len(set(streams)) > 1:
        first = next(filter(get_context(call.gpu).is_capturing, streams), first)
    return first, set(streams) - {first}


def _join_streams(call: Call, loans: list[Loan], stream: int | None) -> tuple[int, set[int] | None]:
    stream, others = choose_stream(call, loans, stream)
    if call.gpu is None:
        return stream, None
    return stream, {other for other in others if get_context(call.gpu).order(other, stream)}


def _part_streams(call: Call, in_use: object, stream: int, others: set[int]) -> None:
    assert call.gpu is not None
    context = get_context(call.gpu)
    for other in others:
        context.order(stream, other)
    context.keep_alive(in_use, stream)


def forget_calls() -> None:
    """Makes every call choose its config again."""
    with _calls_lock:
        _calls.clear()
        resizing.forget()


def reload() -> None:
    """Forgets every prepared call and loaded kernel, so that the next call reads the headers again."""
    forget_calls()
    devices.forget_devices()
