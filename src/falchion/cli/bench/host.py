"""Wall-clock costs: the host's time per call, a process's first call, and tuning.

Each part adds its figures to a dictionary, for the JSON, and yields its lines of text.
"""

import copy
import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import falchion as fl
import falchion.torch as ft
from falchion.cli.bench.calls import RowCall
from falchion.cli.bench.cases import Case, as_tuple, compare, poison, reset_compiler, wall_microseconds
from falchion.cli.bench.measure import compile_ahead
from falchion.cli.bench.timing import Rotating
from falchion.cli.bench.workloads import Row

_ROUNDS = 25
_SIDE, _LAYERS = 64, 40  # Small enough that the GPU waits for the host.
# Each row at its largest size, and how many smaller sizes to time. It is the first axis of A that varies.
NEW_SIZES = {
    "matmul": (Row((4096, 4096, 4096)), 1000),
    "epilogue": (Row((4096, 4096, 4096), epilogue="bias_gelu"), 200),
    "conv2d": (Row((512, 14, 256, 256, 3, 1, 1), "nhwc", "f16", conv="fprop"), 200),
    "grouped_matmul": (Row((8, 4096, 4096, 4096), suite="grouped"), 200),
}
_FIRST_CALL = """
a, b, d = (torch.randn(1024, 1024, dtype=torch.float16, device="cuda") for _ in range(3))
torch.cuda.synchronize()
start = time.perf_counter()
fl.matmul(a, b, out=d)
torch.cuda.synchronize()
print(time.perf_counter() - start)
torch.testing.assert_close(d.double(), a.double() @ b.double(), rtol=2**-10, atol=2**-8)
"""
_SQUARES = """
a, b = (torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(2))
torch.cuda.synchronize()
"""
_TUNE = "start = time.perf_counter(); fl.tune(fl.matmul, a, b.T); print(time.perf_counter() - start)"
_EVERY_M = """
for m in range(1, 4097):
    fl.matmul(a[:m], b.T)
torch.cuda.synchronize()
print(fl.stats().compiles)
"""


def repeated_call(figures: dict[str, Any]) -> Iterator[str]:
    case = Case(Row((512, 512, 512)), sets=1)
    case.check()
    runs = [partial(f, *case.calls[0].inputs, out=case.outputs[0][0]) for f in (fl.matmul, torch.mm)]
    ours, peer = _medians(runs, 200, wait=False)  # Too few calls to fill the launch queue and block the host.
    figures.update(call_microseconds=ours, torch_mm_microseconds=peer)
    yield f"repeated matmul(a, b, out=d) {ours:.1f} µs, {ours / peer:.2f} of torch.mm's {peer:.1f} µs"


def compiled_layer(figures: dict[str, Any], device: str = "cuda") -> Iterator[str]:
    torch.manual_seed(0)
    x, layers = _small(device), [torch.nn.Linear(_SIDE, _SIDE) for _ in range(_LAYERS)]
    network = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.ReLU())))
    network.requires_grad_(False)
    for layer in layers:  # Near the identity, so that the result still depends on x and on every layer.
        layer.weight.div_(8).add_(torch.eye(_SIDE))
    network.to(device, torch.bfloat16)
    expected = copy.deepcopy(network).double()(x.double())
    reset_compiler()
    compiled = partial(torch.compile, network, dynamic=False, fullgraph=True)
    sides = compiled(backend="falchion", options={"falchion.offload": "always"}), compiled(backend="inductor")
    with torch.no_grad():
        times = _checked_times([partial(side, x) for side in sides], expected, 2**-4, calls=10)
    label = f"a compiled layer of {_LAYERS} x (Linear, ReLU)"
    yield _record(figures, "compiled_layer", label, "Inductor", *(time / _LAYERS for time in times))


def eager_linear(figures: dict[str, Any], device: str = "cuda") -> Iterator[str]:
    x, dy = _small(device).requires_grad_(), _small(device)
    ours, peer = (kind(_SIDE, _SIDE).to(device, torch.bfloat16) for kind in (ft.Linear, torch.nn.Linear))
    ours.load_state_dict(peer.state_dict())

    def train(layer: Any, x: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)

    expected = train(copy.deepcopy(peer).double(), x.double(), dy.double())
    with torch.no_grad():
        times = _checked_times([partial(side, x.detach()) for side in (ours, peer)], expected[0], 2**-8)
    yield _record(figures, "linear_inference", "eager Linear without gradients", "nn.Linear", *times)
    times = _checked_times([partial(train, side, x, dy) for side in (ours, peer)], expected, 2**-8)
    yield _record(figures, "linear_training", "eager Linear, forward and backward", "nn.Linear", *times)


def plan_run(figures: dict[str, Any], device: str = "cuda") -> Iterator[str]:
    a = _small(device)
    b, c, d, peer_d = (torch.randn_like(a) for _ in range(4))
    plan = fl.op.Gemm(element=a.dtype, element_accumulator=torch.float32, layout=fl.LayoutType.RowMajor)

    def ours() -> torch.Tensor:
        plan.run(a, b, c, d, sync=False)
        return d

    times = _checked_times([ours, lambda: torch.mm(a, b, out=peer_d)], a.double() @ b.double(), 2**-8)
    yield _record(figures, "plan_run", "plan.run(sync=False)", "torch.mm", *times)


def _small(device: str) -> torch.Tensor:
    return torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device=device)


def _checked_times(
    sides: Sequence[Callable[[], Any]], expected: Any, tolerance: float, calls: int = 200
) -> list[float]:
    """Of ours and the peer. Ours is checked afterwards, on the path that repeated calls take."""
    for side in sides:
        side()
    times = _medians(sides, calls, wait=True)
    poison(as_tuple(sides[0]()))  # The next call may return the same memory.
    launches, results = fl.stats().launches, as_tuple(sides[0]())
    if results[0].is_cuda and fl.stats().launches == launches:
        raise RuntimeError("none of Falchion's kernels ran, so the time would be PyTorch's")
    for position, pair in enumerate(zip(results, as_tuple(expected), strict=True)):
        compare(f"result {position}", *pair, relative=tolerance, of_typical=tolerance)
    return times


def _record(figures: dict[str, Any], key: str, label: str, peer: str, ours: float, theirs: float) -> str:
    figures[key] = {"microseconds": ours, "peers": {peer: theirs}, "speedup": theirs / ours}
    return f"{label} {ours:.1f} µs, speed-up {theirs / ours:.2f} ({peer} {theirs:.1f} µs)"


def first_call(figures: dict[str, Any]) -> Iterator[str]:
    cold, warm = run_in_new_processes(_FIRST_CALL, _FIRST_CALL)
    figures.update(first_call_cold_seconds=cold, first_call_warm_seconds=warm)
    yield f"first call of a process {cold:.3f} s with an empty cache, {warm:.3f} s with a warm one"


def lists(figures: dict[str, Any]) -> Iterator[str]:
    """20 GEMMs with sides from 128 to 1024: as a list, and as a loop of torch.mm."""
    for sides, multiple in {"multiples of 8": 8, "any": 1}.items():
        generator = random.Random(0)
        shapes = [tuple(generator.randrange(128, 1025, multiple) for _ in "mnk") for _ in range(20)]
        cases = [Case(Row(shape, "rr", "f16"), sets=1) for shape in shapes]
        a, b = ([case.calls[0].inputs[side] for case in cases] for side in (0, 1))
        for case, result in zip(cases, fl.grouped_matmul(a, b), strict=True):
            side = Rotating([result.clone])
            side()
            case.verify(side)
        ours, peer = _medians([partial(fl.grouped_matmul, a, b), partial(_loop, a, b)], 20, wait=True)
        figures.setdefault("lists", {})[sides] = ours, peer
        yield f"a list of 20 (sides: {sides}) {ours:.0f} µs, {peer / ours:.2f} times a loop's speed"


def _loop(a: list[torch.Tensor], b: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.mm, a, b))


def _medians(runs: Sequence[Callable[[], object]], calls: int, wait: bool) -> list[float]:
    rounds = [[wall_microseconds(run, calls, wait=wait) for run in runs] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def new_sizes(figures: dict[str, Any]) -> Iterator[str]:
    """The host's mean time for a call whose size the process has not seen, once the kernels are compiled."""
    means = figures["new_size_microseconds"] = {}
    for name, (row, count) in NEW_SIZES.items():
        case = Case(row, sets=1)
        call, most = case.calls[0], len(case.outputs[0][0])
        warm = {round(most ** (i / 48)) for i in range(48)} | {*range(1, most, most // 32 | 1)}
        unseen = [size for size in random.Random(0).sample(range(1, most), most - 1) if size not in warm]
        compile_ahead(_shrunk(call, size) for size in warm)
        for size in warm:
            _shrunk(call, size)()
        means[name] = _mean_without_compiles((_shrunk(call, size) for size in unseen), count)
        case.check()  # The largest size is new too.
        line = f"{name} at a new size {means[name]:.0f} µs, the mean of {count} calls"
        if name == "matmul":
            (a, b), (d,) = call.inputs, case.outputs[0]
            for size in warm:
                torch.mm(a[:size], b, out=d[:size])
            # cuBLAS has many kernels and loads each at its first use, so its later sizes cost it less.
            peers = (partial(torch.mm, a[:size], b, out=d[:size]) for size in unseen)
            for peer in ("torch.mm", "torch.mm on further sizes"):
                means[peer] = _mean_without_compiles(peers, count)
                line += f"; {peer} {means[peer]:.0f} µs, a speed-up of {means[peer] / means[name]:.2f}"
        yield line


def _shrunk(call: RowCall, size: int) -> partial[Any]:
    (a, *others), keywords = call.ours.args, call.ours.keywords
    changed = {"out": keywords["out"][:size]}
    if "offsets" in keywords:
        changed["offsets"] = keywords["offsets"].clamp(max=size)
    return partial(call.ours.func, a[:size], *others, **keywords | changed)


def _mean_without_compiles(runs: Iterable[Callable[[], object]], count: int) -> float:
    """Of the first `count` runs that compile nothing: a few may need a kernel that the warm-up missed."""
    gc.collect()  # Or a full collection that earlier rows have made due would be charged to this one.
    times = []
    for run in runs:
        compiles, microseconds = fl.stats().compiles, wall_microseconds(run, 1, wait=False)
        if fl.stats().compiles == compiles:
            times.append(microseconds)
        if len(times) == count:
            return statistics.mean(times)
    raise RuntimeError("new sizes kept compiling kernels, so the time would be the compiler's")


def tuning(figures: dict[str, Any]) -> Iterator[str]:
    (seconds,), (compiles,) = (run_in_new_processes(_SQUARES + script) for script in (_TUNE, _EVERY_M))
    figures.update(tune_seconds=seconds, compiles_over_m=int(compiles))
    yield f"4096x4096x4096 from an empty cache, with the default budget, {seconds:.1f} s"
    yield f"{compiles:.0f} compiles while M goes from 1 to 4096 at N = K = 4096"


def jitted(figures: dict[str, Any], mlp: tuple[int, int, int] = (8192, 1024, 4096)) -> Iterator[str]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some of the memory.
    try:
        from falchion.cli.bench import jax_steps
    except ImportError as error:
        raise fl.DeviceError(f"{error}\nFix: pip install jax[cuda13]") from error
    label = "a jitted MLP of {} x {} x {}, forward and backward".format(*mlp)
    yield _record(figures, "mlp", label, "XLA", *jax_steps.mlp(*mlp))
    yield _record(figures, "small_matmul", "a small jitted matmul", "jnp.dot", *jax_steps.small_matmul(_SIDE))


PARTS: dict[str, list[Callable[[dict[str, Any]], Iterator[str]]]] = {
    "host": [repeated_call, compiled_layer, eager_linear, plan_run, first_call, lists, new_sizes],
    "tuning": [tuning],
    "jax": [jitted],
}


def run_in_new_processes(*scripts: str) -> list[float]:
    """The last number that each prints. They run in turn, and share a cache that starts empty."""
    numbers = []
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FALCHION_CACHE_DIR": cache}
        for script in scripts:
            command = [sys.executable, "-c", f"import os, time, torch, falchion as fl\n{script}"]
            child = subprocess.run(command, env=environment, capture_output=True, text=True)
            if child.returncode:
                raise fl.DeviceError(f"a measurement failed in a new process:\n{child.stderr}")
            numbers.append(float(child.stdout.split()[-1]))
    return numbers
