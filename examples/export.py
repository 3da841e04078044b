"""Exports a GEMM with a scale and a bias as a package, and imports that as its user would."""

import importlib
import sys
import tempfile

import numpy as np

import falchion as fl


def dequantise(accum, scale, bias):
    D = fl.epilogue.relu(accum * scale + bias)
    return D


rng = np.random.default_rng(0)
x, w = rng.integers(-9, 9, (24, 64), np.int8), rng.integers(-9, 9, (64, 40), np.int8)
scale, bias = 2 ** rng.integers(-3, 0, (24, 1)).astype(np.float32), rng.integers(-9, 9, 40).astype(np.float32)
accum, D = (fl.Tensor(element=element, shape=(24, 40)) for element in (np.int32, np.float32))

plan = fl.Gemm(element_A=np.int8, element_B=np.int8)
plan.epilogue_visitor = fl.epilogue.trace(dequantise, {"accum": accum, "scale": scale, "bias": bias, "D": D})
plan.bind(bias=bias)  # It is stored in the package, and `scale` is left to the caller.

with tempfile.TemporaryDirectory() as folder:
    fl.emit.pytorch(plan.construct(), "int8_layer", plan.cc, sourcedir=folder)
    sys.path.append(folder)  # Or `pip install` the folder.
    int8_layer = importlib.import_module("int8_layer")
    sys.path.remove(folder)

y = int8_layer.run(x, w, scale=scale)
np.testing.assert_array_equal(y, np.maximum((x.astype(np.int32) @ w) * scale + bias, 0))
print(f"int8_layer.run gave {y.dtype} {y.shape}")
