"""What a call costs the host: when it is repeated, and when it is a process's first."""

import os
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
from falchion.cli.bench.workloads import Row
from falchion.core.errors import DeviceError

_CALLS = 200  # Too few to fill the launch queue, which would make the host wait for the GPU.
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
        return HostTimes(ours, peer, _first_call_seconds(cache), _first_call_seconds(cache))


def _first_call_seconds(cache: str) -> float:
    environment = os.environ | {"FALCHION_CACHE_DIR": cache}
    child = subprocess.run(
        [sys.executable, "-c", _FIRST_CALL], env=environment, capture_output=True, text=True
    )
    if child.returncode:
        raise DeviceError(f"the first call failed in a new process:\n{child.stderr}")
    return float(child.stdout.split()[-1])
