"""`falchion demo`."""

import argparse
import time

import numpy as np

import falchion as fl
from falchion.core.errors import DeviceError
from falchion.devices.cuda import driver

SIZE = 1024


def run(options: argparse.Namespace) -> int:
    started = time.perf_counter()
    plan = fl.op.Gemm(element=np.float16, layout=fl.LayoutType.RowMajor)
    a, b, c, d = (np.ones((SIZE, SIZE), dtype=np.float16) for _ in range(4))
    plan.run(a, b, c, d)
    seconds = time.perf_counter() - started

    device = fl.explain(fl.matmul, a, b).device
    if device.startswith("cuda:"):
        device += f" ({driver.describe_gpu(int(device.removeprefix('cuda:')))[0]})"
    if wrong := np.count_nonzero(d != SIZE):
        raise DeviceError(f"{wrong} elements of the result on {device} are wrong; run `falchion doctor`")
    print(f"Multiplied two {SIZE}x{SIZE} f16 matrices of ones on {device}: every element is {SIZE}.")
    print(f"That took {seconds:.2f} s, start-up included. `falchion bench` measures speed.")
    return 0
