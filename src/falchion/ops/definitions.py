"""The table of operators, for callers that are given one by its function or its name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from falchion.core.convolution import OPERAND_NAMES
from falchion.ops import conv, grouped
from falchion.ops.composite import split_operands
from falchion.ops.conv_transpose import KEYWORDS, ConvTranspose2dRules, conv_transpose2d
from falchion.ops.gemm import MATMUL, matmul
from falchion.ops.operator import Operator


class Definition(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[str, ...]  # The parameters that a stored program gives by position.
    keywords: tuple[str, ...]  # Those that it has beyond `matmul`'s.
    # From all of a call's arguments, by name, to the operator and its arrays. It may change `out` and `args`.
    bind: Callable[[dict[str, Any]], tuple[Operator, list[Any]]]


def _bind_matmul(given: dict[str, Any]) -> tuple[Operator, list[Any]]:
    arrays = [given["a"], given["b"]]
    given["args"] = split_operands(arrays, given["args"])
    return MATMUL, arrays


def _bind_grouped(given: dict[str, Any]) -> tuple[Operator, list[Any]]:
    own = [given[name] for name in ("a", "b", "offsets", "out", "args")]
    operator, arrays, given["out"], given["args"] = grouped.flattened(*own)
    return operator, arrays


def _bind_convolution(kind: str, given: dict[str, Any]) -> tuple[Operator, list[Any]]:
    arrays, shape = [given[name] for name in OPERAND_NAMES[kind]], given.get(f"{conv.RESULTS[kind]}_shape")
    return conv.rules(kind, arrays, shape, *[given[name] for name in conv.GEOMETRY]), arrays


def _convolution(kind: str, function: Callable[..., Any], *shape: str) -> Definition:
    bind = functools.partial(_bind_convolution, kind)
    return Definition(function, (*OPERAND_NAMES[kind], *shape), conv.GEOMETRY, bind)


def _bind_transposed(given: dict[str, Any]) -> tuple[Operator, list[Any]]:
    return ConvTranspose2dRules(*[given[name] for name in KEYWORDS]), [given["x"], given["w"]]


DEFINITIONS = {
    definition.function.__name__: definition
    for definition in (
        Definition(matmul, ("a", "b"), (), _bind_matmul),
        Definition(grouped.grouped_matmul, ("a", "b", "offsets"), (), _bind_grouped),
        _convolution("fprop", conv.conv2d),
        _convolution("dgrad", conv.conv2d_dgrad, "x_shape"),
        _convolution("wgrad", conv.conv2d_wgrad, "w_shape"),
        Definition(conv_transpose2d, ("x", "w"), KEYWORDS, _bind_transposed),
    )
}
