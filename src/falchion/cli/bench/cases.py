"""One row as arrays, as calls to Falchion and to its peers, and as an f64 reference."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import falchion as fl
from falchion.cli.bench.epilogues import EPILOGUES
from falchion.cli.bench.timing import Rotating
from falchion.cli.bench.workloads import Row
from falchion.core.errors import ArgumentError, Error

# Inputs of under a few hundred kilobytes cannot outgrow L2 in this many sets.
MAX_SETS = 1024


class WrongResult(Error, RuntimeError):
    """A result differs from the reference by more than rounding explains."""


class _Type(NamedTuple):
    operand: torch.dtype
    result: torch.dtype
    sum_roundoff: float
    product_roundoff: float = 0  # What the tensor cores drop of a product or a short sum.
    precision: str | None = None


_TYPES = {
    "bf16": _Type(torch.bfloat16, torch.bfloat16, 2**-24),
    "f16": _Type(torch.float16, torch.float16, 2**-24),
    "e4m3": _Type(torch.float8_e4m3fn, torch.bfloat16, 2**-24, 2**-8),
    "int8": _Type(torch.int8, torch.int32, 0),
    "tf32": _Type(torch.float32, torch.float32, 2**-24, 2**-9, "tf32"),
    "f32": _Type(torch.float32, torch.float32, 2**-24),
    "f64": _Type(torch.float64, torch.float64, 2**-53),
}
_ACTIVATION_ROUNDOFF = 2**-10  # The hardware's tanh is good to 2**-11.
PEER_ROUNDOFF = 2**-5  # PyTorch rounds partial sums, and the values between its kernels, to 16 bits.


class Case:
    """Holds enough sets of random arrays that none is still in L2 when its turn comes again."""

    def __init__(self, row: Row, device: str, sets: int | None) -> None:
        if row.epilogue and not row.conv and row.epilogue not in EPILOGUES:
            raise ArgumentError(f"the epilogue is {row.epilogue!r}; expected one of {list(EPILOGUES)}")
        self.row, self.device, self._type = row, device, _TYPES[row.type]
        self._epilogue = EPILOGUES.get(row.epilogue or "")
        self._generator = torch.Generator(device).manual_seed(0)
        self.inputs = [self._new_inputs()]  # Each is a, b and the epilogue's arguments.
        input_bytes = sum(array.nbytes for array in self.inputs[0])
        if sets is None:
            l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            sets = min(1 + math.ceil(2 * l2_bytes / input_bytes), MAX_SETS)
        self.inputs += [self._new_inputs() for _ in range(sets - 1)]
        results = self._epilogue.results if self._epilogue else ("mn",)
        self.outputs = [tuple(self._new_output(axes) for axes in results) for _ in range(sets)]
        self.traffic_bytes = input_bytes + sum(array.nbytes for array in self.outputs[0])

    def ours(self, config: fl.Config | None = None) -> Rotating:
        """Every config writes to `outputs`."""
        return self._rotating(lambda index: self._call(self._function, index, config))

    def explain(self, config: fl.Config | None = None) -> Any:
        return self._call(functools.partial(fl.explain, self._function), 0, config)

    def plain(self) -> Rotating:
        """Our product of the same operands with no epilogue, in its default config."""
        outputs = [self._new_output("mn") for _ in self.inputs]
        return self._rotating(lambda index: fl.matmul(*self.inputs[index][:2], out=outputs[index]))

    @functools.cached_property
    def peers(self) -> dict[str, Rotating]:
        """PyTorch's ways, torch.compile aside. One that refuses the row raises when it is called."""
        if self._epilogue:
            ways = {"eager": self._epilogue.eager, "cuBLASLt": self._epilogue.cublaslt}
            return {name: self._peer(way) for name, way in ways.items() if way}
        if self.row.type == "int8":
            return {"_int_mm": self._with_own_outputs(torch._int_mm)}
        if self.row.type == "e4m3":
            one = torch.ones((), device=self.device)
            scaled = functools.partial(
                torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=self._type.result
            )
            return {"_scaled_mm": self._with_own_outputs(scaled)}
        return {
            name: self._with_own_outputs(
                functools.partial(_torch_matmul, name.lower(), self.row.type == "tf32")
            )
            for name in ("cuBLAS", "cuBLASLt")
        }

    def compiled_peer(self) -> Rotating:
        """torch.compile of the eager peer. Its first call takes up to half a minute."""
        reset_compiler()
        mode = "max-autotune-no-cudagraphs"  # Timing puts it in a graph.
        return self._peer(torch.compile(self._reference(), mode=mode, dynamic=False, fullgraph=True))

    def check(self, config: fl.Config | None = None) -> None:
        """Runs `config` once into poisoned outputs. Raises WrongResult unless every element is right."""
        side = self.ours(config)
        poison(self.outputs[0])
        side()
        self.verify(side)

    def verify(self, side: Rotating, is_peer: bool = False) -> None:
        """Raises WrongResult unless the side's latest results are right."""
        inputs = [array.double() for array in self.inputs[side.index]]
        expected = self._reference(exact=True)(*inputs)
        roundoff = _ACTIVATION_ROUNDOFF if self._epilogue else self._type.product_roundoff
        if is_peer and self._type.result.itemsize == 2:
            roundoff = PEER_ROUNDOFF
        # Tensor cores truncate as they add, so the error grows with K and not with its root.
        sum_error = (self._terms + 256) * self._type.sum_roundoff
        for position, pair in enumerate(zip(as_tuple(side.result), as_tuple(expected), strict=True)):
            compare(f"result {position}", *pair, relative=roundoff, of_typical=sum_error + 2 * roundoff)

    @property
    def _function(self) -> Callable[..., Any]:
        return fl.matmul

    @property
    def _terms(self) -> int:
        return self.row.shape[-1]

    def _reference(self, exact: bool = False) -> Callable[..., Any]:
        """What the row computes, in PyTorch. `exact` says that it will be given f64 arrays."""
        return self._epilogue.eager if self._epilogue else torch.matmul

    def _call(self, function: Callable[..., Any], index: int, config: fl.Config | None) -> Any:
        a, b, *arguments = self.inputs[index]
        outputs = self.outputs[index]
        keywords = {"out": outputs if len(outputs) > 1 else outputs[0], "precision": self._type.precision}
        fused = self._epilogue and {
            "epilogue": self._epilogue.ours,
            "args": dict(zip(self._epilogue.arguments, arguments, strict=True)),
        }
        return function(a, b, config=config, **keywords, **(fused or {}))

    def _rotating(self, run: Callable[[int], Any]) -> Rotating:
        return Rotating(run, len(self.inputs))

    def _peer(self, function: Callable[..., Any]) -> Rotating:
        inputs = self.inputs  # Not `self`, which holds the peers: a cycle would keep gigabytes alive.
        return self._rotating(lambda index: function(*inputs[index]))

    def _with_own_outputs(self, function: Callable[..., Any]) -> Rotating:
        inputs, outputs = self.inputs, [self._new_output("mn") for _ in self.inputs]
        return self._rotating(lambda index: function(*inputs[index], out=outputs[index]))

    def _shape(self, axes: str) -> tuple[int, ...]:
        *batch, m, n, k = self.row.shape
        return (*batch, *({"m": m, "n": n, "k": k, "h": n // 2}[axis] for axis in axes))

    def _new_inputs(self) -> tuple[Tensor, ...]:
        a = self._random("mk") if self.row.layout[0] == "r" else self._random("km").mT
        b = self._random("kn") if self.row.layout[1] == "r" else self._random("nk").mT
        if not self._epilogue:
            return a, b
        b /= math.sqrt(self.row.shape[-1])  # Sums near 1, where activations bend and a bias matters.
        return a, b, *map(self._random, self._epilogue.arguments.values())

    def _random(self, axes: str) -> Tensor:
        shape, dtype = self._shape(axes), self._type.operand
        if dtype is torch.int8:
            return torch.randint(-128, 128, shape, dtype=dtype, device=self.device, generator=self._generator)
        drawn = torch.bfloat16 if dtype.itemsize == 1 else dtype
        return torch.randn(shape, dtype=drawn, device=self.device, generator=self._generator).to(dtype)

    def _new_output(self, axes: str) -> Tensor:
        dtype = self._type.result if len(axes) > 1 else torch.float32
        return torch.empty(self._shape(axes), dtype=dtype, device=self.device)


def make_case(row: Row, device: str = "cuda", sets: int | None = None) -> Case:
    from falchion.cli.bench.conv_cases import ConvCase
    from falchion.cli.bench.grouped_cases import GroupedCase
    from falchion.cli.bench.prologue_cases import MaskedCase, QuantisedCase

    if row.suite.startswith("prologue."):
        return (MaskedCase if row.conv else QuantisedCase)(row, device, sets)
    return (ConvCase if row.conv else GroupedCase if row.suite == "grouped" else Case)(row, device, sets)


def reset_compiler() -> None:
    """Modules and partials share one count of compiles, and past its limit silently run uncompiled."""
    torch.compiler.reset()
    # Inductor's cache key tells whether this was ever set, so set it alike in every process.
    torch.set_float32_matmul_precision("highest")


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def poison(outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else torch.iinfo(output.dtype).min)


def _torch_matmul(library: str, tf32: bool, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    precision = torch.get_float32_matmul_precision()
    preferred = torch.backends.cuda.preferred_blas_library()
    try:
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        torch.backends.cuda.preferred_blas_library(library)
        return torch.mm(a, b, out=out) if a.ndim == 2 else torch.bmm(a, b, out=out)
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cuda.preferred_blas_library(preferred)


def compare(name: str, actual: Tensor, expected: Tensor, relative: float, of_typical: float) -> None:
    """An element may be off by a share of its own size, and by a share of the typical element's."""
    if actual.shape != expected.shape:
        raise WrongResult(f"{name} has shape {tuple(actual.shape)}; expected {tuple(expected.shape)}")
    if actual.is_floating_point():
        relative += torch.finfo(actual.dtype).eps / 2
    typical = float(torch.linalg.vector_norm(expected)) / math.sqrt(expected.numel())
    allowed = expected.abs().mul_(relative).add_(of_typical * typical)
    wrong = ~((actual - expected).abs_() <= allowed)  # So that NaN is wrong.
    if wrong.any():
        first = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
        raise WrongResult(
            f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} elements; "
            f"{list(first)} is {float(actual[first]):.6g}, not {float(expected[first]):.6g}"
        )
