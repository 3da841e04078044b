"""A grouped product's row, with its rows dealt unevenly to the groups, beside `torch._grouped_mm`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import falchion as fl
from falchion.cli.bench.cases import Case
from falchion.cli.bench.timing import Rotating


def _loop(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    ranges = itertools.pairwise([0, *map(int, ends.tolist())])
    return torch.cat([a[begin:end] @ matrix for (begin, end), matrix in zip(ranges, b, strict=True)])


class GroupedCase(Case):
    @functools.cached_property
    def peers(self) -> dict[str, Rotating]:
        return {"_grouped_mm": self._peer(lambda a, b, ends: torch._grouped_mm(a, b, offs=ends))}

    def _reference(self, exact: bool = False) -> Callable[..., Any]:
        return _loop

    @property
    def _function(self) -> Callable[..., Any]:
        return fl.grouped_matmul

    def _call(self, function: Callable[..., Any], index: int, config: fl.Config | None) -> Any:
        a, b, ends = self.inputs[index]
        return function(a, b, offsets=ends, out=self.outputs[index][0], config=config)

    def _shape(self, axes: str) -> tuple[int, ...]:
        """Only the weights have a matrix for each group."""
        return super()._shape(axes)["m" in axes :]

    def _new_inputs(self) -> tuple[Tensor, ...]:
        groups, m = self.row.shape[:2]
        shares = (0.25 + torch.rand(groups, device=self.device, generator=self._generator)).cumsum(0)
        return *super()._new_inputs(), (shares / shares[-1] * m).round().int()
