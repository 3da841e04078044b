"""Decides whether a GEMM, with all that it fuses, is faster on Falchion than on PyTorch."""

import math
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

from falchion import devices
from falchion.core.errors import Error
from falchion.core.target import Target
from falchion.devices.cuda import nvrtc
from falchion.ops.request import Request
from falchion.torch.backend import expected, measured
from falchion.torch.backend.options import Options
from falchion.torch.backend.regions import Region, bytes_of, is_stored_anyway
from falchion.torch.fused import invocation_of

# Times nearer than this count as equal, and then ours wins: it costs the host less.
TOLERANCE = 1.03
# For a pointwise kernel to start and end.
_KERNEL_MICROSECONDS = 2.0
_SLOW_SUM = 1.6  # Inductor's sum over rows takes so many times as long as reading them.
_MEMORY_EFFICIENCY = 0.85
# The cost model hides a prologue behind the MMAs of a large tile. On an H200 it adds about this share.
_PROLOGUE_SHARE = 0.08


def why_not(region: Region, call: Node, policy: str, gain: float) -> str | None:
    """The reason to leave the region to PyTorch, given its call and what a prologue gains, in µs."""
    gemm = region.gemm
    if gemm.is_ours or policy == "always":
        return None
    if policy == "never":
        return "falchion.offload is 'never'"
    # cuBLAS's model is of the GEMM alone. cuDNN's is a ratio, so the kernels are ranked only once, fused.
    if not (request := _request(call) if gemm.geometry else _request(call, epilogue=None, args=None)):
        return None
    target = _target(request)
    if config.max_autotune or config.max_autotune_gemm or not expected.is_known(target):
        try:
            how, (ours, theirs) = "measured", measured.verdict(gemm, call, target)
        except torch.OutOfMemoryError:
            return "there is too little free memory to time it"
    else:
        how, (ours, theirs) = "expected", expected.verdict(request, target)
    theirs += _saved_microseconds(region, target) + gain
    if ours <= TOLERANCE * theirs:
        return None
    return f"it is {how} to take {ours:,.1f} µs on Falchion and {theirs:,.1f} µs there, fusion counted"


def takes_untimed(options: Options, result: torch.Tensor) -> bool:
    """Whether to make a rewrite that commits a GEMM to Falchion before it can be timed."""
    if options.offload == "never" or options.batch_invariant:
        return False
    if options.offload == "always" or not result.is_cuda:
        return result.device.type in ("cpu", "cuda")
    return torch.cuda.get_device_capability(result.device)[0] == 9


def saves_a_pass(plain: Region, longer: Region) -> bool:
    """Whether the longer region stores a large value that Inductor would otherwise compute."""
    return any(4 * bytes_of(x) > bytes_of(plain.gemm.node) for x in longer.outputs if x not in plain.outputs)


def is_faster(longer: Region, call: Node, plain_call: Node, policy: str) -> bool:
    """Whether a call that also rearranges or sums beats the plain one and Inductor's further kernel."""
    if not (request := _request(call)):
        return True
    read = bytes_of(longer.gemm.node)
    moved = _SLOW_SUM * read if longer.sums else read + max(map(bytes_of, longer.outputs))
    # Its launch is not counted: a small kernel often runs anyway, for other work that Inductor fuses into it.
    saved = _pass_microseconds(moved, _target(request)) - _KERNEL_MICROSECONDS
    return _added_microseconds(request, plain_call) < (math.inf if policy == "always" else saved)


def prologue_gain(call: Node, plain_call: Node, moved: int, policy: str) -> float:
    """In microseconds, over the plain call and a kernel that moves so many bytes. Zero if it is no faster."""
    if not (request := _request(call)):
        return math.inf
    saved = math.inf if policy == "always" else _pass_microseconds(moved, _target(request))
    added = _added_microseconds(request, plain_call, 1 + _PROLOGUE_SHARE)
    return saved - added if added < saved else 0


def _added_microseconds(request: Request, plain_call: Node, slowdown: float = 1) -> float:
    """Infinite if it takes a further kernel, as when its epilogue or its prologue cannot be fused."""
    (ours, program), (plain, plain_program) = request.generate(), (_request(plain_call) or request).generate()
    assert ours and plain and program and plain_program
    return (
        math.inf
        if len(program.copies) > len(plain_program.copies)
        else 1e6 * (slowdown * ours.seconds - plain.seconds)
    )


def compile_ahead(call: Node) -> None:
    """Starts on its kernels, so that a graph's are compiled together and while Inductor compiles its own."""
    try:
        request = _request(call)
        program = request and request.generate()[1]
    except Error:  # The call itself will raise it.
        return
    for launch in program.launches if request and program else ():
        nvrtc.compile_ahead(launch.source, _target(request))


def _request(call: Node, **changes: Any) -> Request | None:
    """For the graph's example sizes. None unless it runs on a GPU."""
    site, invocation = invocation_of(call)
    first = invocation.operands[0]
    if not first.is_cuda:
        return None
    invocation.keywords = {"precision": site.setting(first)} | invocation.keywords | changes
    return invocation.request(first.device.index)


def _target(request: Any) -> Target:
    target = devices.get_target(request.device)
    assert target
    return target


def _saved_microseconds(region: Region, target: Target) -> float:
    """Unfused, the GEMM's result is written and read back, by a kernel that may have had to run anyway."""
    if not any(map(is_stored_anyway, {*region.outputs} - {region.gemm.node})):
        return 0
    passes = 1 if region.gemm.node in region.outputs else 2
    return _pass_microseconds(passes * bytes_of(region.gemm.node), target)


def _pass_microseconds(moved: float, target: Target) -> float:
    return _KERNEL_MICROSECONDS + 1e6 * moved / (_MEMORY_EFFICIENCY * target.memory_bytes_per_second)
