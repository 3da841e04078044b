"""Lists what seeded random calls would compile and launch, for compare_programs.py.

It runs on old commits too, so it needs only public names, `Explanation.program` and `emulated_target`.
The arrays are never touched, and so take no memory.
"""

import json
import random
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

import falchion as fl
from falchion.core.target import typical_target
from falchion.devices.emulator import device as emulator

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
# A, B and the precision.
TYPES = [(BF16, BF16, None)] * 8 + [
    ("f2", "f2", None),
    ("f4", "f4", None),
    ("f4", "f4", "tf32"),
    ("f4", "f4", "3xtf32"),
    ("f8", "f8", None),
    ("i1", "i1", None),
    ("u1", "i1", None),
    (E4M3, E4M3, None),
    (E4M3, E5M2, "fast_fp8"),
    (BF16, "i1", None),
    (E4M3, "f2", None),
]
CAPABILITIES = [90] * 12 + [70, 75, 80, 86, 89, 100, 120]
CONFIGS = [{}] * 24 + [
    {"family": "sm80"},
    {"family": "simt"},
    {"split_k": 3},
    {"split_k": 1, "stream_k": False},
    {"stream_k": True},
    {"swap": True},
    {"swap": False, "stages": 3, "band": 2},
    {"schedule": "pingpong"},
    {"cluster": (2, 2)},
    {"tile": (64, 64, 64)},
    {"tile": (128, 40, 32), "cluster": (1, 2)},
]
# Each name in `args` says its shape: a value for each column or row, a full array, or a scalar.
EPILOGUES = [None] * 12 + [
    lambda x, column: fl.gelu(x + column),
    lambda x, column, full: fl.relu(x + column + full),
    lambda x, full, scalar: scalar * x + 0.5 * full,
    lambda x, row, column: (x * row * column).astype("e4m3"),
    lambda x: fl.silu(x[..., 0::2]) * x[..., 1::2],
    lambda x, full: (x + full, fl.sum((x + full) ** 2, -1)),
    lambda x, full: (x * fl.erf(full) * fl.exp(-full), fl.max(x, 0)),
    lambda x: fl.sum(x * 1.0),
    lambda x: fl.where(fl.index(-1) <= fl.index(-2), x, -1),
    lambda x: fl.permute(x, tuple(reversed(range(x.ndim)))),
    lambda x, full: fl.reshape(x + full, (-1,)),
    lambda x, blocks: x * blocks,
    lambda x, row: fl.cuda("x * r", "f32", x=x, r=row),
]
PROLOGUES = [None, lambda w, s: w * s, lambda w, s: (w - s) * s, lambda w, s: fl.where(s > 0, w & 7, w)]


class Calls(random.Random):
    """Each kind of call returns its function, operands and keywords."""

    def extent(self, most=8192):
        size = round(most ** self.random())
        return self.choices([size, -(-size // 8) * 8, -(-size // 128) * 128, 0], [20, 40, 40, 1])[0]

    def array(self, shape, dtype):
        match self.choice(["rows"] * 8 + ["columns"] * 5 + ["padded", "shifted", "strided", "repeated"]):
            case "columns" if len(shape) > 1:
                return np.empty((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)
            case "padded":
                return np.empty((*shape[:-1], shape[-1] + 24), dtype)[..., : shape[-1]]
            case "shifted":
                return np.empty((*shape[:-1], shape[-1] + 1), dtype)[..., 1:]
            case "strided":
                return np.empty((*shape[:-1], 2 * shape[-1]), dtype)[..., ::2]
            case "repeated" if len(shape) > 2:
                return np.broadcast_to(np.empty(shape[1:], dtype), shape)
        return np.empty(shape, dtype)

    def fusion(self, shape):
        epilogue = self.choice(EPILOGUES)
        shapes = {"column": shape[-1:], "row": (*shape[-2:-1], 1), "full": shape}
        args = {}
        for name in epilogue.__code__.co_varnames[1 : epilogue.__code__.co_argcount] if epilogue else ():
            if name == "blocks":
                args[name] = fl.blocked(np.empty((*shape[:-1], -(-shape[-1] // 32)), "f4"), 32, -1)
            else:
                args[name] = self.array(shapes[name], self.choice([BF16, "f4"])) if name in shapes else 1.5
        return {"epilogue": epilogue, "args": args}

    def matmul(self, a, b):
        batch = self.choice([()] * 8 + [(3,), (16,), (2, 5), (2, 1, 3, 2)])
        m, n, k = (self.extent(512 if batch else 8192) for _ in range(3))
        operands = self.array((*batch, m, k), a), self.array((*self.choice([batch, ()]), k, n), b)
        keywords = self.fusion((*batch, m, n))
        if not keywords["epilogue"] and self.random() < 0.4:
            keywords["out"] = self.array((*batch, m, n), self.choice([BF16, "f4", "i1"]))
        return fl.matmul, operands, keywords

    def layer(self, a, b):
        """The sizes at which configs compete most closely."""
        m, n, k = self.randint(1, 4096), *self.choices([768, 1024, 2560, 4096, 11008], k=2)
        return fl.matmul, (np.empty((m, k), a), np.empty((n, k), b).T), self.fusion((m, n))

    def quantised(self, a, b):
        m, n, k = self.extent(600), self.extent(), 128 * self.randint(1, 32)
        bits, block = self.choice([4, 8]), self.choice([32, 128, k])
        w, keywords = self.array((k * bits // 8, n), "i1"), self.fusion((m, n))
        if prologue := self.choice(PROLOGUES):
            keywords["prologue_b"] = prologue
            keywords["args"]["s"] = fl.blocked(self.array((k // block, n), BF16), block, 0)
        w = fl.packed(w, self.choice(["int4", "uint4"]), 0) if bits == 4 else w
        return fl.matmul, (self.array((m, k), BF16), w), keywords | {"precision": None}

    def convolution(self, a, b):
        images, height, width = self.extent(64), self.randint(7, 60), self.randint(7, 60)
        channels, filters = self.choice([1, 3, 8, 20, 32, 64, 96, 256]), self.choice([8, 12, 64, 160, 256])
        groups, taps = self.choice([1] * 6 + [2, 4]), self.choice([(1, 1), (3, 3), (3, 3), (2, 5), (7, 7)])
        if self.random() < 0.15:
            groups, channels, filters = filters, 1, 1
        stride, padding, dilation = self.choice([1, 1, 2, 3]), taps[0] // 2, self.choice([1] * 7 + [2])
        sides = [
            max(1, (extent + 2 * padding - (size - 1) * dilation - 1) // stride + 1)
            for extent, size in zip((height, width), taps, strict=True)
        ]
        x, y = (images, height, width, groups * channels), (images, *sides, groups * filters)
        w = (groups * filters, *taps, channels)
        function, first, second, result = self.choice(
            [(fl.conv2d, x, w, y), (fl.conv2d_dgrad, y, w, x), (fl.conv2d_wgrad, y, x, w)]
        )
        operands = [
            self.array(s, t) if self.random() < 0.2 else np.empty(s, t) for s, t in ((first, a), (second, b))
        ]
        keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if self.random() < 0.1:
            keywords["prologue_a"] = fl.relu
        if self.random() < 0.2:
            operands, result = [x.transpose(0, 3, 1, 2) for x in operands], [result[i] for i in (0, 3, 1, 2)]
            keywords["layout"] = "NCHW"
        return (
            function,
            operands + [result] * (function is not fl.conv2d),
            keywords | self.fusion(tuple(result)),
        )

    def grouped(self, a, b):
        groups, (m, n, k) = self.extent(64) or 1, (self.extent(most) for most in (16384, 2048, 2048))
        shape = self.choice([(groups, k, n), (groups, k, n), (k, n)])
        keywords = self.fusion((m, n)) | {"offsets": np.empty(groups, self.choice(["i4", "i8"]))}
        if self.random() < 0.2:
            keywords["prologue_a"] = lambda x, s: x * s
            keywords["args"]["s"] = np.empty((groups, 1, k), "f4")
        return fl.grouped_matmul, (self.array((m, k), a), self.array(shape, b)), keywords

    def listed(self, a, b):
        sizes = [[self.extent(1024) for _ in range(3)] for _ in range(self.choice([1, 3, 6, 40]))]
        operands = [self.array((m, k), a) for m, _, k in sizes], [self.array((k, n), b) for _, n, k in sizes]
        fused = {
            "epilogue": lambda x, bias, scale: (fl.relu(x * scale + bias), fl.sum(x * 1.0, -1)),
            "args": {"bias": [np.empty(n, "f4") for _, n, _ in sizes], "scale": [0.5] * len(sizes)},
        }
        return fl.grouped_matmul, operands, self.choice([{}, fused, {"prologue_b": fl.abs}])

    def call(self):
        kind = self.choices(
            [self.matmul, self.layer, self.quantised, self.convolution, self.grouped, self.listed],
            [6, 3, 2, 6, 2, 1],
        )[0]
        a, b, precision = self.choice(TYPES)
        function, operands, keywords = kind(a, b)
        device, config = f"emulator:sm{self.choice(CAPABILITIES)}", fl.Config(**self.choice(CONFIGS))
        title = (
            f"{kind.__name__} {function.__name__} {[getattr(x, 'shape', '') for x in operands[:2]]} {device}"
        )
        return (
            title,
            function,
            operands,
            {"precision": precision, "device": device, "config": config} | keywords,
        )


def block_lines(block):
    yield f"bytes {bytes(block.template).hex(' ', -8)}"
    yield from (f"scalar {at} {x.dtype} {x.position}" for at, x in block.scalars)
    for at, x in block.pointers:
        yield f"pointer {at} {x.tensor.slot} {x.tensor.offset} {x.tensor.span} {x.writable}"
    for at, x in block.maps:
        names = (
            "extents byte_strides box swizzle_bytes round_to_tf32 lower_corner upper_corner traversal_strides"
        )
        fields = [getattr(x, name, None) for name in names.split()]
        yield f"map {at} {x.tensor.slot} {x.tensor.offset} {x.tensor.dtype} {fields}"


def call_lines(function, operands, keywords):
    try:
        explained = fl.explain(function, *operands, **keywords)
    except fl.Error as error:
        yield type(error).__name__
        return
    program = explained.program
    yield f"{explained.config}, workspace {program.workspace_bytes}, {len(program.copies)} copies"
    for x in program.launches:
        is_main = x.source == program.source
        yield f"launch {x.name} {x.blocks} {x.threads} {x.shared_bytes} {x.cluster} {is_main}"
        yield from x.source.splitlines()
        yield from block_lines(x.params)
        if x.table:
            yield f"table at {x.table.place.offset}"
            yield from block_lines(x.table.contents)


def listing(count):
    calls = (Calls(seed).call() for seed in range(count))
    return {f"{seed}: {title}": list(call_lines(*call)) for seed, (title, *call) in enumerate(calls)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    emulator.emulated_target = typical_target  # The real card's SMs, and not the emulator's few.
    Path(sys.argv[2]).write_text(json.dumps(listing(int(sys.argv[1]))))
