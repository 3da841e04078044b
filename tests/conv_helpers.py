"""Random convolution layers, with their results from PyTorch in f64."""

import numpy as np
import pytest
from helpers import BF16, E4M3, Strided, assert_close, is_integer, place, random_array

import falchion as fl

torch = pytest.importorskip("torch")
KINDS = ("fprop", "dgrad", "wgrad")
FUNCTIONS = {"fprop": fl.conv2d, "dgrad": fl.conv2d_dgrad, "wgrad": fl.conv2d_wgrad}
NCHW_MEMORY = {"order": (0, 3, 1, 2)}


def reference(x, w, dy, stride=1, padding=((0, 0), (0, 0)), dilation=1, groups=1):
    """y, dx and dw by their kinds, all NHWC. With no dy, only y."""
    x, w = (torch.from_numpy(a.astype(np.float64)).permute(0, 3, 1, 2).requires_grad_() for a in (x, w))
    padding = np.broadcast_to(padding, (2, 2)).tolist()
    padded = torch.nn.functional.pad(x, (*padding[1], *padding[0]))
    results = [torch.nn.functional.conv2d(padded, w, None, stride, 0, dilation, groups)]
    if dy is not None:
        results += torch.autograd.grad(
            results[0], (x, w), torch.from_numpy(dy.astype(np.float64)).permute(0, 3, 1, 2)
        )
    return {kind: r.detach().permute(0, 2, 3, 1).numpy() for kind, r in zip(KINDS, results, strict=False)}


class Layer:
    """Random NHWC arrays, with each exact result and a bound on the error of each of its elements."""

    def __init__(self, x_shape, w_shape, dtype=np.float16, precision=None, seed=0, **geometry):
        self.rng, self.geometry, self.precision = np.random.default_rng(seed), geometry, precision
        x, w = (random_array(self.rng, shape, dtype) for shape in (x_shape, w_shape))
        dy = random_array(self.rng, reference(x, w, None, **geometry)["fprop"].shape, dtype)
        self.operands = {"fprop": (x, w), "dgrad": (dy, w), "wgrad": (dy, x)}
        self.exact = reference(x, w, dy, **geometry)
        terms = reference(*(np.ones(a.shape) for a in (x, w, dy)), **geometry)
        sizes = reference(*(np.abs(a.astype(np.float64)) for a in (x, w, dy)), **geometry)
        # As in helpers.sum_error.
        unit = 0 if is_integer(dtype) else 2.0 ** (-52 if dtype == np.float64 else -23)
        rounding = 2.0**-13 * 12 * (dtype == E4M3) + (2.0**-10 + 2.0**-22) * (precision == "tf32")
        self.error = {kind: (terms[kind] * unit + rounding) * sizes[kind] for kind in KINDS}
        self.out_dtype = np.int32 if is_integer(dtype) else BF16 if dtype == E4M3 else dtype

    def call(self, kind, device, layouts=({}, {}), function=None, **keywords):
        operands = [
            place(a, device, **layout) for a, layout in zip(self.operands[kind], layouts, strict=True)
        ]
        operands += [] if kind == "fprop" else [self.exact[kind].shape]
        keywords |= {"device": device, "precision": self.precision, **self.geometry}
        return (
            function(FUNCTIONS[kind], *operands, **keywords)
            if function
            else FUNCTIONS[kind](*operands, **keywords)
        )

    def check(self, kind, device, layouts=({}, {}, {}), **keywords):
        out = Strided(device, self.exact[kind].shape, self.out_dtype, **layouts[2])
        self.call(kind, device, layouts[:2], out=out.array, **keywords)
        assert_close(out.read(), self.exact[kind], self.error[kind])


def random_layer(seed, dtype, precision=None, channels=(1, 3, 5, 8, 24, 64, 72)):
    rng = np.random.default_rng(seed)
    taps, stride, dilation = (tuple(rng.integers(1, top, 2).tolist()) for top in (5, 4, 3))
    padding = tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
    least = [max(1, (r - 1) * d + 1 - sum(p)) for r, d, p in zip(taps, dilation, padding, strict=True)]
    size = [int(extent + rng.integers(0, 9)) for extent in least]
    groups, (c, k) = int(rng.choice([1, 1, 1, 2, 3])), rng.choice(channels, 2).tolist()
    shapes = (int(rng.integers(1, 4)), *size, groups * c), (groups * k, *taps, c)
    return Layer(
        *shapes, dtype, precision, seed, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def random_layouts(rng):
    choices = [{}, {}, {}, NCHW_MEMORY, {"pad": "aligned"}, {"shift": 1}, {"flip": (1,), "step": 2}]
    return [choices[i] for i in rng.integers(len(choices), size=3)]
