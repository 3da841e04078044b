"""The operators that stand for `fl.quantize` and `dequantize` in a compiled graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from falchion.arrays.encoded import Encoded, Note, bare
from falchion.core.dtypes import as_dtype
from falchion.fusion.dynamo import constant_to_dynamo
from falchion.ops import quantisation
from falchion.ops.dispatch import run_operator
from falchion.torch.registry import define
from falchion.torch.sites import device_of


def _quantize(x: Tensor, dtype: str, block: Sequence[int]) -> list[Tensor]:
    operator = quantisation.Quantize(dtype, tuple(block))
    return list(run_operator(operator, [x], device_of(x)))


def _fake_quantize(x: Tensor, dtype: str, block: Sequence[int]) -> list[Tensor]:
    operator = quantisation.Quantize(dtype, tuple(block))
    forms = operator.results(x.shape, as_dtype(x.dtype, "x"))
    results = [x.new_empty(shape, dtype=_torch_type(kind)) for shape, kind in forms]
    if operator.has_scales_by_column:
        results[1] = results[1].new_empty(results[1].mT.shape).mT
    return results


def _noted(
    values: Tensor, nibbles: str | None, axis: int, is_transposed: bool, block: Sequence[int]
) -> tuple[Encoded, Note]:
    own = Note((2,), (axis,), nibbles, is_transposed) if nibbles else Note(is_transposed=is_transposed)
    return Encoded(values, own), Note(tuple(block), (-2, -1))


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype, *how: Any) -> Any:
    operand, note = _noted(values, *how)
    args = {
        f"a.{name}": Encoded(x, note) for name, x in (("scales", scales), ("zeros", zeros)) if x is not None
    }
    return run_operator(quantisation.DEQUANTIZE, [operand], device_of(values), dtype=dtype, args=args)


def _fake_dequantize(values: Tensor, scales: Tensor, zeros: Any, dtype: torch.dtype, *how: Any) -> Tensor:
    return values.new_empty(_noted(values, *how)[0].shape, dtype=dtype)


QUANTIZE = define("quantize(Tensor x, str dtype, int[] block) -> Tensor[]", _quantize, fake=_fake_quantize)
DEQUANTIZE = define(
    "dequantize(Tensor values, Tensor scales, Tensor? zeros, ScalarType dtype, str? nibbles, int axis, "
    "bool is_transposed, int[] block) -> Tensor",
    _dequantize,
    fake=_fake_dequantize,
)


@constant_to_dynamo
def _torch_type(dtype: Any) -> Any:
    return getattr(torch, as_dtype(dtype, "dtype").numpy.name)


def dequantized(values: Any, parts: Mapping[str, Encoded], dtype: Any) -> Any:
    """`parts` are as `Scaled.split` gives them."""
    own, note = values.note if isinstance(values, Encoded) else Note(), parts["scales"].note
    scales, zeros = parts["scales"].array, parts["zeros"].array if "zeros" in parts else None
    if note.is_transposed:  # Dequantising in the stored order is faster.
        own = Note(own.sizes, own.axes, own.nibbles, not own.is_transposed)
    how = own.nibbles, own.axes[0] if own.axes else 0, own.is_transposed, note.sizes
    zeros = None if zeros is None else zeros.detach()
    result = DEQUANTIZE(bare(values).detach(), scales.detach(), zeros, _torch_type(dtype), *how)
    return result.mT if note.is_transposed else result
