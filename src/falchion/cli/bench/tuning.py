"""What tuning and changing sizes cost, each in a new process with an empty cache."""

import tempfile

from falchion.cli.bench.host import run_child
from falchion.cli.bench.report import TuningCosts

_SETUP = """
import time, torch, falchion as fl
a, b = (torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(2))
torch.cuda.synchronize()
"""
_TUNE = """
start = time.perf_counter()
fl.tune(fl.matmul, a, b.T)
print(time.perf_counter() - start)
"""
_EVERY_M = """
for m in range(1, 4097):
    fl.matmul(a[:m], b.T)
torch.cuda.synchronize()
print(fl.stats().compiles)
"""


def measure_tuning() -> TuningCosts:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        return TuningCosts(run_child(_SETUP + _TUNE, first), int(run_child(_SETUP + _EVERY_M, second)))
