"""The rows to measure, and the least time that a GPU could take over each."""

import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from falchion.cli.spelling import LAYOUTS, TYPES, ranges, sizes
from falchion.core.errors import ArgumentError
from falchion.core.target import Target

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MODELS = ("models.head", "models.mlp", "models.resnet50", "models.emit")
# The suite "moe.forward" is the function `forward` of moe.py here, for each of these shapes.
_MOE = [(8192, 2048, 768, 128, 8), (24576, 1536, 256, 128, 8)]  # Tokens, hidden, inner, experts, choices.
_SERVING = [(1, 4096, 4096), (16, 14336, 4096), (256, 4096, 14336), (2048, 6144, 4096)]  # M, N and K.
LAYERS: dict[str, Sequence[tuple[int, ...]]] = {
    "moe.forward": [*_MOE, (64, 2048, 768, 128, 8)],
    "moe.forward_backward": _MOE,
    # Tokens, hidden size, and the first GEMM's N.
    "training.gated": [(8192, 4096, 14336), (16384, 1024, 2816)],
    "training.fp8": [(8192, 4096, 14336)],
    "training.cross_entropy": [(8192, 4096, 128256), (8192, 2048, 128256)],
    "training.derived": [(16384, 768, 3072), (8192, 4096, 16384)],
    "training.qkv": [(8192, 4096, 6144)],
    "dequantised.int8": _SERVING,
    "dequantised.uint4": _SERVING,
}
# Dense operations per SM per clock, in the order of TYPES, or None if the GPU has no instruction for the
# type. GeForce cards have half the rate for floats on tensor cores.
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
_KINDS = ("fprop", "dgrad", "wgrad")
_CONVOLUTION_SUITES = {
    "prologue.masks": ("fprop", None),
    **{f"conv.{kind}": (kind, None) for kind in _KINDS},
    "conv.fused": ("fprop", "bias_residual_relu"),
}


@dataclass(frozen=True)
class Row:
    shape: tuple[int, ...]  # (m, n, k), (batch, m, n, k), or a convolution's as in workloads.toml
    layout: str = "rc"
    type: str = "bf16"
    epilogue: str | None = None
    suite: str = "shapes"
    conv: str | None = None  # "fprop", "dgrad" or "wgrad"
    groups: int = 1  # Of a convolution's channels.
    axes: int = 2  # Of its images. A 1-D convolution runs on images of one row.

    def in_2d(self, size: int, neutral: int = 1) -> tuple[int, int]:
        return size if self.axes == 2 else neutral, size

    @property
    def output_side(self) -> int:
        _, side, _, _, taps, stride, padding = self.shape
        return (side + 2 * padding - taps) // stride + 1

    @property
    def operations(self) -> int:
        if self.conv:
            batch, _, channels, filters, taps = self.shape[:5]
            return 2 * batch * channels // self.groups * filters * int((self.output_side * taps) ** self.axes)
        return 2 * math.prod(self.shape[self.suite.endswith("grouped") :])

    def __str__(self) -> str:
        if self.conv:
            name = "{} h{} c{} k{} r{} s{}".format("fused" if self.epilogue else self.conv, *self.shape[1:6])
            return f"{name} g{self.groups}" if self.groups > 1 else name
        words = ["x".join(map(str, self.shape)), self.layout, self.type, self.epilogue]
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Model:
    """One phase of an entry of models.toml."""

    library: str
    architecture: str
    config: dict[str, Any]
    batch: int
    size: int
    phase: str  # "train", "lora" or "infer"

    @property
    def trains(self) -> bool:
        return self.phase != "infer"

    @property
    def packages(self) -> list[str]:
        return [self.library, "peft"] if self.phase == "lora" else [self.library]


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def select_models(names: Sequence[str]) -> dict[str, Model]:
    """The whole models' rows that any of `names` selects. First steps are slow, so "models" has none."""
    rows = {}
    for name, table in _read("models.toml").items():
        phases, first_step = table.pop("phases"), table.pop("first_step", None)
        for phase in phases:
            if {"models", "models.whole", f"models.{name}", f"models.{name}.{phase}"} & {*names}:
                rows[f"models.{name}.{phase}"] = Model(**table, phase=phase)
        if first_step and {"models.first_step", f"models.first_step.{name}"} & {*names}:
            rows[f"models.first_step.{name}"] = Model(**table, phase=first_step)
    return rows


def suites(seed: int = 0) -> dict[str, list[Row]]:
    tables = _read("workloads.toml")
    layers = [tuple(shape) for shape in tables.pop("conv")["rows"]]
    other_layers = tables.pop("layers")
    known = {
        suite: [
            Row(tuple(shape), layout, element, epilogue, suite)
            for element in table["types"]
            for *shape, layout in table["rows"]
            for epilogue in table.get("epilogues", [None])
        ]
        for suite, table in tables.items()
    }
    for suite in ("prologue.int8", "prologue.int4"):
        known[suite] = [replace(row, suite=suite) for row in known["gemm.small"] if row.shape[0] <= 64]
    for suite, (kind, epilogue) in _CONVOLUTION_SUITES.items():
        known[suite] = [Row(shape, "nhwc", "f16", epilogue, suite, kind) for shape in layers]
    for suite, table in other_layers.items():
        known[suite] = [
            Row(tuple(shape[:7]), table["layout"], table["type"], None, suite, kind, *shape[7:])
            for shape in table["rows"]
            for kind in table.get("kinds", _KINDS)
        ]
    return known | _random_suites(seed)


def select_layers(names: Sequence[str]) -> list[tuple[str, tuple[int, ...]]]:
    """Each row's suite and shape."""
    return [(x, shape) for x in LAYERS if {x, x.split(".")[0]} & {*names} for shape in LAYERS[x]]


def choices() -> str:
    """All that the command can measure."""
    models = ["models", *MODELS, "models.whole", *select_models(["models"]), "models.first_step"]
    return ", ".join(
        ["gemm", "conv", *suites(), *LAYERS, *models, "host", "tuning", "jax", "MxNxK or BxMxNxK"]
    )


def _random_suites(seed: int) -> dict[str, list[Row]]:
    """Problems that nothing was fitted to. GEMM sides are multiples of 1, 8 and 64 in turn."""
    generator = random.Random(seed)

    def size(least: int, most: int, unit: int = 1) -> int:
        return unit * math.ceil(least * math.pow(most / least, generator.random()) / unit)

    gemms, layers = [], []
    for unit in ([1, 8, 64] * 14)[:40]:
        shape = tuple(size(least, 8192, unit) for least in (16, 256, 256))
        gemms.append(Row(shape, generator.choice(LAYOUTS[:3]), suite="random.gemm"))
    for kind in (_KINDS * 7)[:20]:
        taps, stride = generator.choice([1, 3, 3, 5]), generator.choice([1, 1, 2])
        shape = (size(8, 128), size(7, 96), size(16, 512, 8), size(16, 512, 8), taps, stride, taps // 2)
        layers.append(Row(shape, "nhwc", "f16", None, "random.conv", kind))
    return {"random.gemm": gemms, "random.conv": layers}


def select(names: Sequence[str], seed: int = 0, **options: Any) -> list[Row]:
    """The rows of suites ("gemm" is every "gemm.*") and of shapes such as "512x256x64".

    `options` are fields of `Row`. They describe the shapes, and narrow the suites.
    """
    known, rows, given = suites(seed), [], {name: value for name, value in options.items() if value}
    for name in names:
        if len(ranges(name)) in (3, 4):
            rows.append(Row(sizes(name), **given))
            if rows[-1].epilogue and (len(rows[-1].shape) > 3 or rows[-1].type not in ("bf16", "f16")):
                raise ArgumentError(f"cannot measure {rows[-1]}; epilogues take MxNxK in bf16 or f16")
            continue
        members = [row for suite in known if name in (suite, suite.split(".")[0]) for row in known[suite]]
        if not members:
            raise ArgumentError(f"{name!r} is no suite or shape; expected {choices()}")
        wanted = [row for row in members if row == replace(row, **given)]
        if not wanted:
            raise ArgumentError(f"no row of {name} has that layout, type and epilogue")
        rows += wanted
    return list(dict.fromkeys(rows))


def hardware_limit(row: Row, traffic_bytes: int, target: Target) -> tuple[float, str] | None:
    """The roofline's microseconds at the GPU's top clock, and whether it is "compute" or "memory" bound."""
    rates = _OPERATIONS_PER_CLOCK.get(target.capability)
    rate = rates[TYPES.index(row.type)] if rates else None
    if rate is None:
        return None
    compute = row.operations / (rate * target.sm_count * target.clock_hz)
    return max((1e6 * compute, "compute"), (1e6 * traffic_bytes / target.memory_bytes_per_second, "memory"))
