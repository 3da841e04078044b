"""An int8 convolution whose weights have some bits stuck at 0 or 1, under a flag. Callers do not change."""

import numpy as np

import falchion as fl


def stuck_bits(w, zeros, ones, enabled):
    return fl.where(enabled, (w & ~zeros) | ones, w)


rng = np.random.default_rng(0)
x, w, zeros = (rng.integers(-128, 128, s, np.int8) for s in [(2, 9, 7, 16), (24, 3, 3, 16), (24, 3, 3, 16)])

plan = fl.Conv2dFprop(element=np.int8, element_C=np.int32, element_D=np.int32)
plan.prologue_B = stuck_bits
plan.bind(zeros=zeros, ones=fl.State(like="B", fill=0b100), enabled=1)
y = plan.run(x, w, padding=(1, 1)).D
np.testing.assert_array_equal(y, fl.conv2d(x, (w & ~zeros) | plan.bound["ones"], padding=1, device="cpu"))

plan.bind(enabled=0)  # A run-time value: nothing is compiled.
np.testing.assert_array_equal(plan.run(x, w, padding=(1, 1)).D, fl.conv2d(x, w, padding=1, device="cpu"))
print("the masks apply while the flag is set, and only then")
