"""The kernel itself draws the masks on its first call, and sets a flag: see kernels/epilogue/alone.cuh.

It needs a GPU, or FALCHION_DEVICE=emulator.
"""

import os
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import falchion as fl

os.environ["FALCHION_KERNEL_PATH"] = str(Path(__file__).parent / "kernels")
fl.reload()  # In case this process has run kernels already.

rng = np.random.default_rng(0)
x, w = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 9, 7, 16), (72, 3, 3, 16)])

plan = fl.Conv2dFprop(element=np.int8, element_C=np.int32, element_D=np.int32)
plan.prologue_B = lambda w, zeros, ones: (w & ~zeros) | ones
plan.bind(zeros=fl.State(like="B"), ones=fl.State(like="B"), seed=1)
plan.bind(drawn=fl.State((), np.int32), arrived=fl.State((), np.int32))

first = plan.run(x, w, padding=(1, 1)).D
zeros, ones = plan.bound["zeros"], plan.bound["ones"]
assert plan.bound["drawn"] == 1, "no kernel ran: this needs a GPU, or FALCHION_DEVICE=emulator"
assert zeros.any() and ones.any()
patches = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), axis=(1, 2))
expected = np.einsum("npqcrs,krsc->npqk", patches, (w & ~zeros) | ones, dtype=np.int32)
np.testing.assert_array_equal(first, expected)

plan.bind(seed=2)  # The flag is set, so the masks stay as they are.
np.testing.assert_array_equal(plan.run(x, w, padding=(1, 1)).D, first)
print(f"the kernel drew masks that touch {np.mean((zeros | ones) != 0):.0%} of the weights, once")
