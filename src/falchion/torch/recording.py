"""Turns a call with the user's own epilogue into one of `FUSED`.

torch.compile traces all of this but the functions marked constant. It runs the epilogue as it would any
other code, and so compiles again if a closure, a global or a default changes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from falchion.arrays import Layout
from falchion.arrays.encoded import Encoded, bare
from falchion.core.dtypes import as_dtype
from falchion.core.memo import Memo
from falchion.fusion import fingerprint
from falchion.fusion.dynamo import constant_to_dynamo, in_dynamo
from falchion.fusion.parameters import call_by_name
from falchion.fusion.recipe import Recipe
from falchion.fusion.value import Tape
from falchion.ops import quantisation
from falchion.ops.composite import PARTS, scaling_of
from falchion.ops.dispatch import MAX_PREPARED_CALLS
from falchion.ops.operator import Operator
from falchion.ops.prologues import Hooks
from falchion.torch.activations import activated
from falchion.torch.fake import Invocation
from falchion.torch.fused import FUSED
from falchion.torch.quantisation_ops import QUANTIZE, dequantized
from falchion.torch.stored_calls import call_text, sorted_args

_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_BIAS = "falchion_bias"
# A call's text and whether it has a single result, by all that they depend on.
_texts: Memo[tuple[str, bool]] = Memo(MAX_PREPARED_CALLS)


def call_fused(
    operation: str,
    operands: Sequence[Any],
    epilogue: Any,
    args: Mapping[str, Any],
    keywords: Mapping[str, Any],
    shape: Sequence[int] = (),
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    operator: Any = FUSED,
) -> Any:
    """The bias and the activation come before the epilogue. Any array may be packed or blocked."""
    noted = [*zip("ab", operands, strict=False), *[(f"args.{name}", x) for name, x in args.items()]]
    if notes := tuple([(name, _fixed(tuple(x.note))) for name, x in noted if isinstance(x, Encoded)]):
        operands, args = [bare(x) for x in operands], {name: bare(x) for name, x in args.items()}
        keywords = {**keywords, "notes": notes}
    names, (tensors, *scalars) = sorted_args(args if bias is None else {_BIAS: bias, **args})
    items = tuple(keywords.items())

    # The annotations of these functions are evaluated at each call, and so must be traceable.
    def whole(accum: Any, /, **values: Any) -> Any:
        accum = accum if bias is None else accum + values.pop(_BIAS)
        return call_by_name(epilogue, activated(accum, activation), values)

    def describe(steps: Any, value: str) -> Any:
        given = ((*operands, shape) if shape else operands), [x for kind in (tensors, *scalars) for x in kind]
        return _described(operation, names, _fixed(items), _fixed(steps), value, *_fixed(given))

    def recorded() -> Any:
        tape = Tape(_without_parts(names), describe=describe)
        results, steps = tape.run(whole if callable(epilogue) else epilogue), tape.steps
        text = _text(operation, names, _fixed(items), _fixed(steps), _fixed(results))
        return text, not isinstance(results, tuple), any(step[0] == "expect" for step in steps)

    if in_dynamo():
        text, single, _ = recorded()
    else:
        key = fingerprint(epilogue), activation, operation, names, items
        text, single = _texts.get(key) or _record_and_keep(key, recorded)
    results = operator([*operands, *tensors], *scalars, list(shape), text)
    return results[0] if single else tuple(results)


def _without_parts(names: Sequence[str]) -> tuple[str, ...]:
    """The epilogue is not given the parts of a composite operand."""
    return tuple([name for name in names if name not in PARTS])


def _record_and_keep(key: tuple[Any, ...], recorded: Any) -> tuple[str, bool]:
    text, single, reads_shapes = recorded()
    if key[0] is not None and not reads_shapes:
        _texts.keep(key, (text, single))
    return text, single


def _fixed(x: Any) -> Any:
    """With no symbol left: the compiled graph is tied to the present value of each."""
    if isinstance(x, torch.Tensor):
        return x.dtype, _fixed(tuple(x.shape))
    if isinstance(x, (tuple, list)):
        return tuple([_fixed(item) for item in x])
    return guard_scalar(x) if isinstance(x, _SCALARS) else x


@constant_to_dynamo
def _text(operation: str, names: Any, keywords: Any, steps: Any, results: Any) -> str:
    return call_text(
        operation, names, {**dict(keywords), "epilogue": Recipe.of(_without_parts(names), steps, results)}
    )


@constant_to_dynamo
def _described(
    operation: str, names: Any, keywords: Any, steps: Any, value: str, operands: Any, args: Any
) -> tuple[tuple[int, ...], str]:
    def example(x: Any) -> Any:
        is_tensor = isinstance(x, tuple) and isinstance(x[0], torch.dtype)
        return Layout.dense(as_dtype(x[0], "a tensor"), x[1]) if is_tensor else x

    given: Any = {"args": dict(zip(names, map(example, args), strict=True)), "out_dtype": None}
    given = {**dict(keywords), **given, "epilogue": Recipe.of(_without_parts(names), steps, "%0")}
    term = Invocation(operation, *map(example, operands), **given).request().trace.terms[value]
    return term.shape, term.dtype.name


def plain_call(
    operator: Operator, operands: Any, out_dtype: Any, epilogue: Any, args: Any, precision: Any, device: Any
) -> Any:
    """A call such as `fl.matmul` as a node of the graph that is being compiled, or None if it cannot be."""
    args = {} if args is None else args
    if isinstance(epilogue, Hooks) or not isinstance(args, dict):
        return None
    if not all(isinstance(bare(x), torch.Tensor) for x in operands):
        return None
    if not all(
        type(name) is str and isinstance(bare(x), (torch.Tensor, *_SCALARS)) for name, x in args.items()
    ):
        return None
    if isinstance(operator, quantisation.Quantize):
        return QUANTIZE(operands[0].detach(), operator.dtype, operator.block)
    if operator is quantisation.DEQUANTIZE:
        return dequantized(operands[0], scaling_of(args, "a"), out_dtype)
    if not operator.name:
        return None
    keywords = {"out_dtype": out_dtype, "precision": precision, "device": device and str(device)}
    keywords.update(operator.keywords)
    args = {name: _detached(x) for name, x in args.items()}  # A plain call records no gradients.
    epilogue = (lambda accum: accum) if epilogue is None else epilogue
    return call_fused(
        operator.name, [_detached(x) for x in operands], epilogue, args, keywords, operator.shape
    )


def _detached(x: Any) -> Any:
    if isinstance(x, Encoded):
        return Encoded(x.array.detach(), x.note)
    return x.detach() if isinstance(x, torch.Tensor) else x
