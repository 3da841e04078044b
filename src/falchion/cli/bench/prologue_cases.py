"""Rows with a prologue. `inputs` has the weights as the prologue leaves them, for peers and the reference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import falchion as fl
from falchion.cli.bench.cases import MAX_SETS, Case
from falchion.cli.bench.conv_cases import ConvCase
from falchion.cli.bench.timing import Rotating
from falchion.cli.bench.workloads import Row

INT4_BLOCK = 128


def _dequantise(w: Any, scales: Any) -> Any:
    return w * scales


def _stuck_bits(w: Any, zeros: Any, ones: Any, enabled: Any) -> Any:
    bits = w.bitcast("i16")
    return fl.where(enabled, (bits & ~zeros) | ones, bits).bitcast(w.dtype)


class QuantisedCase(Case):
    """int8 weights with a scale for each column, or int4 with one for each block, beside 16-bit cuBLAS."""

    def __init__(self, row: Row, device: str, sets: int | None) -> None:
        self._bits = 4 if row.suite.endswith("int4") else 8
        self._stored: list[tuple[Any, Any]] = []
        weights = math.prod(row.shape[-2:])
        if sets is None:  # It is the narrow weights that must outgrow L2.
            l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            sets = min(1 + math.ceil(16 * l2_bytes / (weights * self._bits)), MAX_SETS)
        super().__init__(row, device, sets)
        self.traffic_bytes -= weights * (16 - self._bits) // 8

    def _new_inputs(self) -> tuple[torch.Tensor, ...]:
        (n, k), limit = self._shape("nk"), 2 ** (self._bits - 1)
        block = INT4_BLOCK if self._bits == 4 else k
        w = torch.randint(
            -limit, limit, (n, k), dtype=torch.int8, device=self.device, generator=self._generator
        )
        scales = torch.rand((n, math.ceil(k / block)), device=self.device, generator=self._generator)
        scales = ((scales + 1) / limit).to(self._type.operand)
        if self._bits == 4:
            packed = fl.packed((w[:, 0::2] & 15 | w[:, 1::2] << 4).T, "int4", 0)
            self._stored.append((packed, fl.blocked(scales.T, block, 0)))
        else:
            self._stored.append((w.T, scales.T))
        return self._random("mk"), (w * scales.repeat_interleave(block, 1)[:, :k]).T

    def _call(self, function: Callable[..., Any], index: int, config: fl.Config | None) -> Any:
        (w, scales), a, (out,) = self._stored[index], self.inputs[index][0], self.outputs[index]
        return function(a, w, prologue_b=_dequantise, args={"scales": scales}, out=out, config=config)


class MaskedCase(ConvCase):
    """Two masks on the weights' fractions, under a flag, beside our own convolution without them."""

    def __init__(self, row: Row, device: str, sets: int | None) -> None:
        self._stored: list[tuple[Any, dict[str, Any]]] = []
        super().__init__(row, device, sets)

    @functools.cached_property
    def peers(self) -> dict[str, Rotating]:
        return {"unmasked": self._with_own_outputs(functools.partial(fl.conv2d, **self._geometry))}

    def _new_inputs(self) -> tuple[torch.Tensor, ...]:
        x, w = super()._new_inputs()
        bits = w.view(torch.int16)
        zeros, ones = (torch.empty_like(bits).random_(128, generator=self._generator) for _ in range(2))
        self._stored.append((w, {"zeros": zeros, "ones": ones, "enabled": True}))
        return x, ((bits & ~zeros) | ones).view(w.dtype)

    def _call(self, function: Callable[..., Any], index: int, config: fl.Config | None) -> Any:
        (w, args), x, (out,) = self._stored[index], self.inputs[index][0], self.outputs[index]
        return function(x, w, prologue_b=_stuck_bits, args=args, out=out, config=config, **self._geometry)
