"""A program for the CUTLASS Python interface, for `python -m falchion.compat` to run."""

import cutlass
import numpy as np
from cutlass.backend.utils.device import device_cc
from cutlass.shape import GemmCoord
from cutlass.utils.profiler import CUDAEventProfiler
from cutlass_library import DataType, LayoutType

size, rng = GemmCoord(96, 160, 64), np.random.default_rng(0)
A, B, C = (rng.integers(-3, 4, (x.row, x.column)).astype(np.float16) for x in (size.mk, size.kn, size.mn))
D = np.empty_like(C)

plan = cutlass.op.Gemm(element=DataType.f16, layout=LayoutType.RowMajor, element_accumulator=DataType.f32)
plan.activation = cutlass.epilogue.relu
plan.run(A, B, C, D, alpha=2, beta=-1)
np.testing.assert_array_equal(D, np.maximum(2 * A @ B - C, 0))

milliseconds = CUDAEventProfiler(plan, 1, 5, A, B, C, D)()
print(f"Right, as planned for sm_{device_cc()}, in {milliseconds:.2f} ms with the copies of host arrays")
