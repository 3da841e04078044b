"""Runs hand-written kernels on the emulator."""

import numpy as np

from falchion.codegen.headers import PACKAGED
from falchion.codegen.params import ParameterBlock, Pointer, Scalar
from falchion.codegen.program import Launch, Program
from falchion.core.dtypes import I32, as_dtype
from falchion.core.tensor import Tensor
from falchion.devices.emulator import EmulatorDevice

HEADERS = sorted((PACKAGED / "hw").glob("*.cuh"))
PRELUDE = "".join(f'#include "hw/{path.name}"\n' for path in HEADERS) + "using namespace hw;\n"
WORKSPACE_BYTES = 256


class Call:
    """Gathers a test kernel's arrays and scalars, and runs it."""

    def __init__(self):
        self.arrays, self.scalars = [], []

    def tensor(self, array):
        self.arrays.append(array)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(len(self.arrays) - 1, as_dtype(array.dtype, "array"), array.shape, strides)

    def bytes_of(self, array, writable=False):
        """Untyped, so that one compiled kernel serves every type."""
        return Pointer(self.tensor(array.reshape(-1).view(np.uint8)), writable)

    def scalar(self, value):
        self.scalars.append(value)
        return Scalar(I32, len(self.scalars) - 1)

    def run(self, body, members, name="test", capability=90, blocks=1, threads=32, **launch):
        params = ParameterBlock(members)
        source = f"{PRELUDE}{params.declaration}\n{body}"
        program = Program((Launch(name, source, params, blocks, threads, **launch),), WORKSPACE_BYTES, "", ())
        arrays = [*self.arrays, np.zeros(WORKSPACE_BYTES, np.uint8)]
        EmulatorDevice(capability).load(program)([array.ctypes.data for array in arrays], self.scalars, 0)
