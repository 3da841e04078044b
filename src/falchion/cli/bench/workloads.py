"""The rows to measure, and the least time that a GPU could take over each."""

import math
import random
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from falchion.core.errors import ArgumentError
from falchion.core.target import Target

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TYPES = ("bf16", "f16", "e4m3", "int8", "tf32", "f32", "f64")
MODELS = ("models.head", "models.mlp", "models.resnet50", "models.emit")
LAYOUTS = ("rc", "rr", "cr", "cc")
# Dense operations that one multiprocessor does in a clock, in the order of TYPES, where the GPU has
# instructions for the type. GeForce cards have half the rate for floats on tensor cores.
_OPERATIONS_PER_CLOCK = {
    70: (None, 1024, None, 512, None, 128, 64),
    75: (None, 1024, None, 2048, None, 128, 4),
    80: (2048, 2048, None, 4096, 1024, 128, 128),
    86: (1024, 1024, None, 2048, 512, 256, 4),
    89: (1024, 1024, 2048, 2048, 512, 256, 4),
    90: (4096, 4096, 8192, 8192, 2048, 256, 256),
    100: (8192, 8192, 16384, 16384, 4096, 256, 128),
    120: (1024, 1024, 2048, 2048, 512, 256, 4),
}


@dataclass(frozen=True)
class Row:
    shape: tuple[int, ...]  # (m, n, k), (batch, m, n, k), or a convolution's as in workloads.toml
    layout: str = "rc"
    type: str = "bf16"
    epilogue: str | None = None
    suite: str = "shapes"
    conv: str | None = None  # "fprop", "dgrad" or "wgrad"

    @property
    def output_side(self) -> int:
        _, side, _, _, taps, stride, padding = self.shape
        return (side + 2 * padding - taps) // stride + 1

    @property
    def operations(self) -> int:
        if self.conv:
            batch, _, channels, filters, taps = self.shape[:5]
            return 2 * batch * channels * filters * (self.output_side * taps) ** 2
        return 2 * math.prod(self.shape[self.suite == "grouped" :])

    def __str__(self) -> str:
        if self.conv:
            return "{} h{} c{} k{} r{} s{}".format("fused" if self.epilogue else self.conv, *self.shape[1:6])
        words = ["x".join(map(str, self.shape)), self.layout, self.type, self.epilogue]
        return " ".join(filter(None, words))


def suites() -> dict[str, list[Row]]:
    tables = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text(encoding="utf-8"))
    layers = tables.pop("conv")
    products = {
        suite: [
            Row(tuple(shape), layout, element, epilogue, suite)
            for element in table["types"]
            for *shape, layout in table["rows"]
            for epilogue in table.get("epilogues", [None])
        ]
        for suite, table in tables.items()
    }
    kinds = {kind: (kind, None) for kind in ("fprop", "dgrad", "wgrad")} | {
        "fused": ("fprop", "bias_residual_relu")
    }
    masked = [Row(tuple(shape), "nhwc", "f16", None, "prologue.masks", "fprop") for shape in layers["rows"]]
    decode = [row for row in products["gemm.small"] if row.shape[0] <= 64]
    for suite in ("prologue.int8", "prologue.int4"):
        products[suite] = [replace(row, suite=suite) for row in decode]
    return (
        products
        | {"prologue.masks": masked}
        | _random_suites()
        | {
            f"conv.{name}": [
                Row(tuple(shape), "nhwc", element, epilogue, f"conv.{name}", kind)
                for element in layers["types"]
                for shape in layers["rows"]
            ]
            for name, (kind, epilogue) in kinds.items()
        }
    )


def _random_suites() -> dict[str, list[Row]]:
    """Problems that nothing was fitted to. A third of the products each have sides in 1s, 8s and 64s."""
    generator = random.Random(0)

    def size(least: int, most: int, unit: int = 1) -> int:
        return unit * math.ceil(least * math.pow(most / least, generator.random()) / unit)

    products, layers = [], []
    for unit in ([1, 8, 64] * 14)[:40]:
        shape = tuple(size(least, 8192, unit) for least in (16, 256, 256))
        products.append(Row(shape, generator.choice(LAYOUTS[:3]), suite="random.gemm"))
    for kind in (["fprop", "dgrad", "wgrad"] * 7)[:20]:
        taps, stride = generator.choice([1, 3, 3, 5]), generator.choice([1, 1, 2])
        shape = (size(8, 128), size(7, 96), size(16, 512, 8), size(16, 512, 8), taps, stride, taps // 2)
        layers.append(Row(shape, "nhwc", "f16", None, "random.conv", kind))
    return {"random.gemm": products, "random.conv": layers}


def select(
    names: Sequence[str], layout: str | None = None, type: str | None = None, epilogue: str | None = None
) -> list[Row]:
    """The rows of suites ("gemm" is every "gemm.*") and of shapes such as "512x256x64".

    The other arguments describe the shapes, and narrow the suites.
    """
    known, rows = suites(), []
    for name in names:
        if re.fullmatch(r"[1-9][0-9]{0,9}(x[1-9][0-9]{0,9}){2,3}", name):
            rows.append(Row(tuple(map(int, name.split("x"))), layout or "rc", type or "bf16", epilogue))
            if epilogue and (len(rows[-1].shape) > 3 or rows[-1].type not in ("bf16", "f16")):
                raise ArgumentError(f"cannot measure {rows[-1]}; epilogues take MxNxK in bf16 or f16")
            continue
        members = [row for suite in known if name in (suite, suite.split(".")[0]) for row in known[suite]]
        if not members:
            raise ArgumentError(
                f"{name!r} is no suite or shape; expected gemm, conv, {', '.join(known)}, "
                f"models, {', '.join(MODELS)}, host, tuning, MxNxK or BxMxNxK"
            )
        wanted = [
            row
            for row in members
            if layout in (None, row.layout) and type in (None, row.type) and epilogue in (None, row.epilogue)
        ]
        if not wanted:
            raise ArgumentError(f"no row of {name} has that layout, type and epilogue")
        rows += wanted
    return list(dict.fromkeys(rows))


def hardware_limit(row: Row, traffic_bytes: int, target: Target) -> tuple[float, str] | None:
    """The least microseconds possible at the GPU's top clock, and "compute" or "memory" for what binds."""
    rates = _OPERATIONS_PER_CLOCK.get(target.capability)
    rate = rates[TYPES.index(row.type)] if rates else None
    if rate is None:
        return None
    compute = row.operations / (rate * target.multiprocessors * target.clock_hz)
    return max((1e6 * compute, "compute"), (1e6 * traffic_bytes / target.memory_bytes_per_second, "memory"))
