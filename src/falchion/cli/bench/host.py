"""What a call costs the host: when it is repeated, and when it is a process's first."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import falchion as fl
from falchion.cli.bench.cases import make_case
from falchion.cli.bench.report import HostTimes
from falchion.cli.bench.timing import Rotating
from falchion.cli.bench.workloads import Row
from falchion.core.errors import DeviceError

_CALLS = 200  # Too few to fill the launch queue, which would make the host wait for the GPU.
_LIST_CALLS = 20
_ROUNDS = 25
_FIRST_CALL = """
import time, torch, falchion as fl
a, b, d = (torch.randn(1024, 1024, dtype=torch.float16, device="cuda") for _ in range(3))
torch.cuda.synchronize()
start = time.perf_counter()
fl.matmul(a, b, out=d)
torch.cuda.synchronize()
print(time.perf_counter() - start)
torch.testing.assert_close(d.double(), a.double() @ b.double(), rtol=2**-10, atol=2**-8)
"""


def measure_host() -> HostTimes:
    case = make_case(Row((512, 512, 512)), sets=1)
    case.check()
    (a, b), (d,) = case.inputs[0], case.outputs[0]

    def microseconds(function: Callable[..., object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            function(a, b, out=d)
        return 1e6 * (time.perf_counter() - start) / _CALLS

    rounds = [(microseconds(fl.matmul), microseconds(torch.mm)) for _ in range(_ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    with tempfile.TemporaryDirectory() as cache:
        return HostTimes(ours, peer, run_child(_FIRST_CALL, cache), run_child(_FIRST_CALL, cache))


def measure_lists() -> dict[str, tuple[float, float]]:
    return {"multiples of 8": _list_microseconds(8), "any": _list_microseconds(1)}


def _list_microseconds(multiple: int) -> tuple[float, float]:
    """Wall time for 20 products with sides from 128 to 1024: as a list, and as a loop of torch.mm."""
    generator = random.Random(0)
    sizes = [[generator.randrange(128, 1025, multiple) for _ in "mnk"] for _ in range(20)]
    cases = [make_case(Row(tuple(size), "rr", "f16"), sets=1) for size in sizes]
    a, b = ([case.inputs[0][side] for case in cases] for side in (0, 1))
    for case, result in zip(cases, fl.grouped_matmul(a, b), strict=True):
        side = Rotating(lambda _, result=result: result, 1)  # type: ignore[misc]
        side()
        case.verify(side)

    def microseconds(run: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_LIST_CALLS):
            run()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / _LIST_CALLS

    runs = lambda: fl.grouped_matmul(a, b), lambda: list(map(torch.mm, a, b))
    rounds = [tuple(map(microseconds, runs)) for _ in range(_ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    return ours, peer


def run_child(script: str, cache: str) -> float:
    """The last number that the script prints, in a new process with this cache."""
    environment = os.environ | {"FALCHION_CACHE_DIR": cache}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    if child.returncode:
        raise DeviceError(f"a measurement failed in a new process:\n{child.stderr}")
    return float(child.stdout.split()[-1])
