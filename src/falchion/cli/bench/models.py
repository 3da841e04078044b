"""Layers and a whole network in PyTorch, beside PyTorch's own; and the time that an export takes."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import falchion as fl
import falchion.torch as ft
from falchion.cli.bench.calls import with_cudnn
from falchion.cli.bench.cases import PEER_ROUNDOFF, as_tuple, compare, reset_compiler
from falchion.cli.bench.host import run_in_new_processes
from falchion.cli.bench.measure import time_and_verify
from falchion.cli.bench.report import ModelResult
from falchion.cli.bench.resnet import resnet
from falchion.cli.bench.timing import Rotating

_EMIT = """
a, b = (torch.randn(1024, 1024, dtype=torch.float16, device="{device}") for _ in range(2))
cc = int("%d%d" % torch.cuda.get_device_capability()) if a.is_cuda else 90
folder = os.path.join(os.environ["FALCHION_CACHE_DIR"], "exported")
a[0, 0].item()  # Waits for the GPU.
start = time.perf_counter()
plan = fl.op.Gemm(element=torch.float16, element_accumulator=torch.float32, layout=fl.LayoutType.RowMajor)
d = fl.emit.pytorch(plan.construct(), "exported_gemm", cc, jit=True, sourcedir=folder).run(a, b)
d[0, 0].item()
print(time.perf_counter() - start)
torch.testing.assert_close(d.double(), a.double() @ b.double(), rtol=2**-10, atol=2**-8)
"""


class Workload(NamedTuple):
    """Each function takes what `new_inputs` returns. The reference is given its floats in f32."""

    new_inputs: Callable[[], Sequence[Tensor]]
    ours: Callable[..., Any]
    peers: dict[str, Callable[..., Any]]
    reference: Callable[..., Any]
    tolerance: float  # For each element, beyond its own rounding, as a share of the typical element.
    parts: Mapping[str, Callable[[], object]] = {}  # Timed beside it. Our time over each one's is a figure.
    figures: Mapping[str, float] = {}
    relative: float = 0  # What it may be off by as a share of itself, where a few elements are far larger.


def with_gradients(layer: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    def step(dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Autograd ties a leaf to the stream of its first use, which a capture could not wait for.
        # So each step has new leaves, and nothing that it returns keeps them alive.
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        y = layer(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return step


def random_array(device: str, *shape: int, terms: int = 1) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device).div_(math.sqrt(terms))


def head(device: str, tokens: int = 8192, width: int = 768, words: int = 50257) -> Workload:
    def new_inputs() -> list[Tensor]:
        dy, x = random_array(device, tokens, words), random_array(device, tokens, width)
        return [dy, x, random_array(device, words, width, terms=width)]

    eager = with_gradients(functional.linear)
    # Tensor cores truncate as they accumulate, by up to 2**-24 per word.
    return Workload(new_inputs, with_gradients(ft.linear), {"eager": eager}, eager, 2**-8)


def _eager_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return functional.linear(functional.gelu(functional.linear(x, w1, b1), approximate="tanh"), w2, b2)


def mlp(device: str, tokens: int = 8192, width: int = 768, hidden: int = 3072) -> Workload:
    def new_inputs() -> list[Tensor]:
        first = random_array(device, hidden, width, terms=width), random_array(device, hidden)
        second = random_array(device, width, hidden, terms=hidden), random_array(device, width)
        return [random_array(device, tokens, width), random_array(device, tokens, width), *first, *second]

    eager = with_gradients(_eager_mlp)
    compiled = with_gradients(torch.compile(_eager_mlp, dynamic=False, fullgraph=True))
    ours = with_gradients(partial(ft.mlp, activation="gelu_tanh"))
    # Every side rounds the hidden values, and their gradients, to bf16.
    return Workload(new_inputs, ours, {"eager": eager, "compiled": compiled}, eager, 2**-5)


def resnet50(device: str, batch: int = 128, side: int = 224, offload: str = "auto", **sizes: Any) -> Workload:
    with torch.device(device):
        network: Any = resnet(**sizes).half().requires_grad_(False).eval()
    network.to(memory_format=torch.channels_last)

    def new_inputs() -> list[Tensor]:
        # Pooling averages noise away. A colour for each image keeps their results apart.
        images = random_array(device, batch, side, side, 3) + random_array(device, batch, 1, 1, 3)
        return [images.half().permute(0, 3, 1, 2)]

    compiled = partial(torch.compile, network, dynamic=False, fullgraph=True)
    ours = partial(with_cudnn, compiled(backend="falchion", options={"falchion.offload": offload}))
    peer = partial(with_cudnn, compiled(backend="inductor"))
    reference = partial(with_cudnn, copy.deepcopy(network).float(), benchmark=False)
    return Workload(new_inputs, ours, {"compiled": peer}, reference, 2**-6)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "models.head": head,
    "models.mlp": mlp,
    "models.resnet50": resnet50,
}


def measure_model(name: str, device: str = "cuda", offload: str = "auto") -> ModelResult:
    with _row(name) as result:
        if name == "models.emit":
            result.microseconds = 1e6 * run_in_new_processes(_EMIT.format(device=device))[0]
        elif name == "models.resnet50":
            _measure(
                result, partial(WORKLOADS[name], device, offload=offload), may_decline=offload != "always"
            )
        else:
            _measure(result, partial(WORKLOADS[name], device))
    return result


def measure_layer(suite: str, shape: tuple[int, ...], device: str = "cuda") -> ModelResult:
    """A row of `LAYERS`."""
    module, function = suite.split(".")
    with _row(f"{suite} {'x'.join(map(str, shape))}") as result:
        make = getattr(import_module(f"falchion.cli.bench.{module}"), function)
        _measure(result, partial(make, device, shape))
    return result


@contextmanager
def _row(name: str) -> Iterator[ModelResult]:
    """A row that is refused, faults or comes out wrong has `error` set, and no time."""
    result = ModelResult(name)
    try:
        yield result
    except Exception as error:  # PyTorch's compilers raise every kind.
        result.error = f"{type(error).__name__}: {error}"


def _measure(result: ModelResult, make: Callable[[], Workload], may_decline: bool = False) -> None:
    reset_compiler()
    torch.manual_seed(0)
    workload = make()
    inputs = [workload.new_inputs()]
    if inputs[0][0].is_cuda:
        l2_bytes = torch.cuda.get_device_properties(inputs[0][0].device).L2_cache_size
        sets = math.ceil(2 * l2_bytes / sum(array.nbytes for array in inputs[0]))
        inputs += [workload.new_inputs() for _ in range(sets - 1)]

    def rotating(function: Callable[..., Any]) -> Rotating:
        return Rotating([partial(function, *arrays) for arrays in inputs])

    def verify(side: Rotating, is_peer: bool) -> None:
        wide = [array.float() if array.is_floating_point() else array for array in inputs[side.index]]
        expected = as_tuple(workload.reference(*wide))
        tolerance = PEER_ROUNDOFF if is_peer else workload.tolerance
        for position, pair in enumerate(zip(as_tuple(side.result), expected, strict=True)):
            compare(f"result {position}", *pair, relative=workload.relative, of_typical=tolerance)

    ours, launches = rotating(workload.ours), fl.stats().launches
    ours()
    if inputs[0][0].is_cuda and fl.stats().launches == launches:
        if not may_decline:
            raise RuntimeError("none of Falchion's kernels ran, so the time would be PyTorch's")
        result.notes.append("the backend left every product to PyTorch")
    peers = {name: rotating(peer) for name, peer in workload.peers.items()}
    parts = {name: Rotating([part]) for name, part in workload.parts.items()}
    times = time_and_verify(result, ours, peers, verify, **parts)
    result.figures = {f"time over that of {name}": times["ours"] / times[name] for name in parts}
    result.figures |= workload.figures
