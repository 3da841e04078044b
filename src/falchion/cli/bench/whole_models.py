"""Whole models under our backend, beside plain torch.compile: runs the jobs of `steps`, and makes rows."""

import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec

from falchion.cli.bench.jobs import Job, run_in_turn
from falchion.cli.bench.report import FirstStepResult, ModelResult, Timed, WholeResult
from falchion.cli.bench.workloads import Model

STEPS = "falchion.cli.bench.steps"
# NVRTC keeps results in the driver's cache, which is the last.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FALCHION_CACHE_DIR", "CUDA_CACHE_PATH")
_TAKEN = re.compile(r"\S+ \S+ \(.*?\) x \(.*?\) (fuses|runs on Falchion)")


def measure(
    models: Mapping[str, Model], offload: str, profile: bool, timeout: float, device: str = "cuda"
) -> Iterator[ModelResult]:
    """Yields each row as it finishes."""
    steady: dict[str, Model] = {}
    first: dict[str, Model] = {}
    for name, model in models.items():
        is_first_step = name.startswith("models.first_step.")
        if missing := " ".join(package for package in model.packages if not find_spec(package)):
            kind = FirstStepResult if is_first_step else WholeResult
            yield kind(name, notes=[f"skipped, for want of a package. Fix: pip install {missing}"])
        else:
            (first if is_first_step else steady)[name] = model
    yield from _steady_steps(steady, offload, profile, timeout, device)
    yield from _first_steps(first, offload, timeout, device)


def _steady_steps(
    models: Mapping[str, Model], offload: str, profile: bool, timeout: float, device: str
) -> Iterator[WholeResult]:
    threads = max(2, (os.cpu_count() or 1) // max(1, len(models)))  # The other cores have jobs of their own.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
    jobs = [Job(f"{STEPS}:steady", (x, device, offload, profile), environment) for x in models.values()]
    with closing(run_in_turn(jobs, timeout)) as finished:
        for name, figures in zip(models, finished, strict=True):
            result = WholeResult(name, **figures)
            products = [line for line in result.fusion_report if not line.startswith("scaled_dot_product")]
            result.products, result.taken = len(products), sum(bool(_TAKEN.match(x)) for x in products)
            if result.error:
                result.microseconds, result.peers, result.graph = None, {}, Timed()
            yield result


def _first_steps(
    models: Mapping[str, Model], offload: str, timeout: float, device: str
) -> Iterator[FirstStepResult]:
    """Each side has its own process and its own empty caches."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def job(model: Model, backend: str) -> Job:
            environment = {name: tempfile.mkdtemp(dir=folder) for name in _CACHES}
            environment["TORCHINDUCTOR_QUIESCE_ASYNC_COMPILE_POOL"] = "0"  # Or workers exit while it waits.
            return Job(f"{STEPS}:first", (model, device, offload, backend), environment)

        jobs = [job(model, backend) for model in models.values() for backend in ("falchion", "inductor")]
        with closing(run_in_turn(jobs, timeout)) as finished:
            for name in models:
                ours, peer = next(finished), next(finished)
                error = ours.get("error") or peer.get("error") or difference(ours["norms"], peer["norms"])
                result = FirstStepResult(name, error=error)
                if not error:
                    result.microseconds, result.peers = ours["time"], {"compiled": peer["time"]}
                    result.multiple = ours["time"] / peer["time"]
                yield result


def difference(ours: Sequence[float], peer: Sequence[float]) -> str | None:
    """Compares the norms of a step's results. In bf16 a deep model's elements differ between any two runs."""
    parts = (ours[:1], peer[:1]), (ours[1:], peer[1:])  # Or a large loss would hide the gradients.
    if len(ours) == len(peer) and all(math.dist(x, y) < 0.05 * math.hypot(*y) for x, y in parts if y):
        return None
    # Which ones differ shows where in the backward pass it went wrong.
    pairs = enumerate(zip(ours, peer, strict=False))
    norms = [f"{at}: {x:.3g} for {y:.3g}" for at, (x, y) in pairs if not math.isclose(x, y, rel_tol=0.05)]
    return f"the loss or the gradients differ from torch.compile's; the last norms that do: {norms[-4:]}"
