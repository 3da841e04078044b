"""A whole model's step, and the jobs that time it. Weights are random, and nothing is downloaded."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import falchion as fl
import falchion.torch as ft
from falchion.cli.bench.cases import WrongResult, poison, synchronize, wall_microseconds
from falchion.cli.bench.report import Timed
from falchion.cli.bench.whole_models import difference
from falchion.cli.bench.workloads import Model

_ROUNDS, _CALLS = 15, 6  # A step that waits for the host varies by 10% or more between rounds.
_failed_graphs: list[Any] = []  # Kept alive, since an error in a destructor would abort the process.

Loss = Callable[[Any], Tensor]  # Takes the network, compiled or not.
Step = Callable[[], Sequence[Tensor]]


def _image_model(model: Model, device: str) -> tuple[Any, Loss]:
    network = import_module("timm").create_model(model.architecture, **model.config)
    images = torch.randn(model.batch, 3, model.size, model.size, device=device)
    images = images.bfloat16().to(memory_format=torch.channels_last)
    network = network.to(device).bfloat16().to(memory_format=torch.channels_last)
    return network, lambda network: network(images).float().square().mean()


def _language_model(model: Model, device: str) -> tuple[Any, Loss]:
    transformers, is_masked = import_module("transformers"), model.architecture == "Bert"
    kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    config = getattr(transformers, f"{model.architecture}Config")(**model.config)
    with torch.device(device):
        network = kind.from_config(config, dtype=torch.bfloat16)
    if model.phase == "lora":
        peft = import_module("peft")
        adapters = peft.LoraConfig(r=32, target_modules="all-linear")
        network = peft.get_peft_model(network, adapters, autocast_adapter_dtype=False)
    ids = torch.randint(1, config.vocab_size, (model.batch, model.size), device=device)
    how = {} if is_masked else {"use_cache": False, "logits_to_keep": 0 if model.trains else 1}
    if model.trains:
        return network, lambda network: network(input_ids=ids, labels=ids, **how).loss
    return network, lambda network: network(input_ids=ids, **how).logits[:, -1].float().square().mean()


BUILDERS = {"timm": _image_model, "transformers": _language_model}


def _steps(model: Model, device: str, offload: str) -> dict[str, Step]:
    """By backend. Each gives the loss, and in training the gradients, of the same network."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    network, loss_of = BUILDERS[model.library](model, device)
    network.train(model.trains)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def step(network: Any) -> list[Tensor]:
        with torch.set_grad_enabled(model.trains):
            loss = loss_of(network)
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True) if model.trains else ()
        return [loss.detach(), *(gradient for gradient in gradients if gradient is not None)]

    if device == "cuda":
        # Autograd ties a leaf to the stream of its first use, and the default stream cannot be captured.
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    ours = torch.compile(network, backend="falchion", options={"falchion.offload": offload})
    networks = {"eager": network, "falchion": ours, "inductor": torch.compile(network)}
    return {backend: partial(step, network) for backend, network in networks.items()}


def steady(model: Model, device: str, offload: str, profile: bool) -> Iterator[dict[str, Any]]:
    """A job whose figures are fields of `WholeResult`."""
    steps = _steps(model, device, offload)
    ours, peer = steps["falchion"], steps["inductor"]
    with ft.fusion_report() as lines:
        norms = _norms(ours())
    expected = _norms(peer())
    _check(norms, expected)
    launches = fl.stats().launches
    _check(_norms(ours()), expected)  # Later calls take a shorter path than the first.
    launches = fl.stats().launches - launches
    torch.cuda.empty_cache()
    yield {"fusion_report": lines, "launches": launches}
    wall = _time(ours, peer)
    yield {"microseconds": wall.microseconds, "peers": wall.peers}
    if device == "cuda":
        yield {"graph": _time_in_graphs(ours, peer, expected)}
    if profile:
        try:
            yield {"kernels": {"ours": _kernels(ours, device), "compiled": _kernels(peer, device)}}
        except RuntimeError as error:  # It must not cost the times.
            yield {"notes": [f"not profiled: {error}"]}


def first(model: Model, device: str, offload: str, backend: str) -> Iterator[dict[str, Any]]:
    """A job that times one side's first step, after all that a process pays only once."""
    from torch._inductor.async_compile import AsyncCompile

    steps = _steps(model, device, offload)
    steps["eager"]()  # Sets up CUDA and cuBLAS, and runs cuDNN's benchmark.
    for name in ("inductor", "falchion"):  # Imports the compilers, and starts Inductor's workers.
        x = torch.ones(8, device=device, requires_grad=True)
        torch.compile(lambda x: x.sin().sum(), backend=name)(x).backward()
    if device == "cuda" and hasattr(AsyncCompile, "wait_pool_ready"):
        AsyncCompile.wait_pool_ready()
    synchronize()
    torch.cuda.empty_cache()
    yield {}
    results: list[Tensor] = []
    microseconds = wall_microseconds(lambda: results.extend(steps[backend]()), 1, wait=True)
    yield {"time": microseconds, "norms": _norms(results)}


def _norms(results: Sequence[Tensor]) -> list[float]:
    return [float(result.float().norm()) for result in results]


def _check(norms: Sequence[float], expected: Sequence[float], where: str = "") -> None:
    if reason := difference(norms, expected):
        raise WrongResult(reason + where)


def _time(*sides: Callable[[], object]) -> Timed:
    """Of ours and the peer, which take turns to go first."""
    times: list[list[float]] = [[], []]
    for turn in range(_ROUNDS):
        for side in (turn % 2, 1 - turn % 2):
            sides[side]()
            times[side].append(wall_microseconds(sides[side], _CALLS, wait=True))
    ours, peer = map(statistics.median, times)
    return Timed(microseconds=ours, peers={"compiled": peer})


def _time_in_graphs(ours: Step, peer: Step, expected: Sequence[float]) -> Timed:
    graphs, results = [], []
    for name, step in {"our": ours, "torch.compile's": peer}.items():
        graphs.append(torch.cuda.CUDAGraph())
        try:
            with torch.cuda.graph(graphs[-1], stream=torch.cuda.current_stream()):
                results.append(step())
        except Exception as error:  # Some models wait for the GPU within a step.
            _failed_graphs.extend(graphs)
            return Timed(notes=[f"{name} step cannot be captured in a graph: {error!r:.200}"])
    poison(results[0])
    timed = _time(*(graph.replay for graph in graphs))
    _check(_norms(results[0]), expected, " in a CUDA graph")
    return timed


def _kernels(step: Step, device: str) -> dict[str, float]:
    """Each kernel's total microseconds in one step, longest first."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as run:
        wall_microseconds(step, 1, wait=True)
    totals: Counter[str] = Counter()
    for event in run.events():
        if event.device_type.name == device.upper():
            totals[event.name] += event.time_range.elapsed_us()
    return dict(totals.most_common())
