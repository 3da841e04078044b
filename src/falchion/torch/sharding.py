"""DTensor's rules for the operators.

Each axis of each tensor has a label, as in einsum, and the work can be split along a label. Inputs that lack
it are then replicated, and results that lack it are partial sums.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from falchion.torch.conv_ops import CONV2D, CONV2D_BACKWARD, CONV2D_FORWARD
from falchion.torch.gradients import ACTIVATION_BACKWARD
from falchion.torch.linear_ops import LINEAR, LINEAR_BACKWARD, LINEAR_FORWARD, MLP
from falchion.torch.matmul_ops import GROUPED_MATMUL, MATMUL
from falchion.torch.registry import Shortcut

Labels = Sequence[Hashable] | None  # None for a tensor that is absent.


def _rule(shortcut: Shortcut) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    operator = shortcut.operator

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        register_sharding(operator)(function)
        # DTensor would otherwise cache a choice by the tensors alone, and reuse it for any activation.
        known = DTensor._op_dispatcher.sharding_propagator.op_to_schema_info
        known[operator] = RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)
        return function

    return register


def _splits(
    along: Sequence[Hashable], inputs: Sequence[Labels], results: Sequence[Labels], bias: Labels = None
) -> list[Any]:
    """`bias` follows the inputs. It is added to the first result, so it is a partial sum when that is."""

    def place(labels: Labels, label: Hashable, otherwise: Any) -> Any:
        if labels is None:
            return None
        return Shard(list(labels).index(label)) if label in labels else otherwise

    choices = []
    for label in ("no split", *along):
        outputs = [place(x, label, Replicate() if label == "no split" else Partial()) for x in results]
        added = place(bias, label, Partial() if outputs[0] == Partial() else Replicate())
        choices.append((outputs, [*[place(x, label, Replicate()) for x in inputs], added]))
    return choices


def _given(present: Any, labels: Labels) -> Labels:
    return None if present is None or present is False else labels


@_rule(LINEAR_FORWARD)
def _linear_forward(x: Any, weight: Any, bias: Any, with_slope: bool, activation: str | None) -> list[Any]:
    rows = range(x.ndim - 1)
    along, results = (*rows, *("n" if activation else "nk")), [(*rows, "n"), _given(with_slope, (*rows, "n"))]
    return _splits(along, [(*rows, "k"), ("n", "k")], results, _given(bias, ("n",)))


@_rule(LINEAR)
def _linear(x: Any, weight: Any, bias: Any, activation: str | None) -> list[Any]:
    return [(results[:1], inputs) for results, inputs in _linear_forward(x, weight, bias, False, activation)]


@_rule(LINEAR_BACKWARD)
def _linear_backward(dz: Any, x: Any, weight: Any, slope: Any, with_sum: bool) -> list[Any]:
    rows = range(dz.ndim - 1)
    inputs = [(*rows, "n"), _given(x, (*rows, "k")), _given(weight, ("n", "k")), _given(slope, (*rows, "k"))]
    results = [_given(weight, (*rows, "k")), _given(x, ("n", "k")), _given(with_sum, ("k",))]
    return _splits((*rows, "n", "k"), inputs, results)


@_rule(ACTIVATION_BACKWARD)
def _activation_backward(dy: Any, slope: Any, with_sum: bool) -> list[Any]:
    axes = range(dy.ndim)
    return _splits(axes, [axes, _given(slope, axes)], [_given(slope, axes), _given(with_sum, axes[-1:])])


@_rule(MLP)
def _mlp(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, activation: str | None) -> list[Any]:
    rows = range(x.ndim - 1)
    inputs = [(*rows, "k"), ("h", "k"), _given(b1, ("h",)), ("n", "h")]
    return _splits((*rows, "h", "n"), inputs, [(*rows, "n")], _given(b2, ("n",)))


_X, _WEIGHT, _Y = ("n", "c", None, None), ("k", "c", None, None), ("n", "k", None, None)


@_rule(CONV2D_FORWARD)
def _conv2d_forward(x: Any, weight: Any, bias: Any, with_slope: bool, activation: Any, *geometry: Any) -> Any:
    along = "n" if geometry[-1] > 1 else "nk" if activation else "nkc"
    return _splits(along, [_X, _WEIGHT], [_Y, _given(with_slope, _Y)], _given(bias, ("k",)))


@_rule(CONV2D)
def _conv2d(x: Any, weight: Any, bias: Any, *others: Any) -> list[Any]:
    return [(results[:1], inputs) for results, inputs in _conv2d_forward(x, weight, bias, False, *others)]


@_rule(CONV2D_BACKWARD)
def _conv2d_backward(dz: Any, x: Any, weight: Any, with_dx: bool, with_dweight: bool, *geometry: Any) -> Any:
    results = [_given(with_dx, _X), _given(with_dweight, _WEIGHT)]
    return _splits("n" if geometry[-1] > 1 else "nkc", [_Y, _X, _WEIGHT], results)


@_rule(MATMUL)
def _matmul(a: Any, b: Any) -> list[Any]:
    def batch(x: Any) -> list[int | None]:
        """Counted from the end. An axis that may be broadcast has no label."""
        return [axis if x.shape[axis] > 1 else None for axis in range(-x.ndim, -2)]

    rows, columns = ("m",) * (a.ndim > 1), ("n",) * (b.ndim > 1)
    inputs = [(*batch(a), *rows, "k"), (*batch(b), "k", *columns)]
    along = [label for label in dict.fromkeys(inputs[0] + inputs[1]) if label is not None]
    return _splits(along, inputs, [(*range(-max(a.ndim, b.ndim), -2), *rows, *columns)])


@_rule(GROUPED_MATMUL)
def _grouped_matmul(a: Any, b: Any, offsets: Any) -> list[Any]:
    """The axis that the offsets count along stays whole."""
    if b.ndim == 3:
        return _splits("nk", [("m", "k"), ("g", "k", "n"), ("g",)], [("m", "n")])
    return _splits("mn", [("m", "k"), ("k", "n"), ("g",)], [("g", "m", "n")])
