"""What each operator answers for itself. PyTorch, the plans, `explain` and the commands ask it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from falchion.core.problem import Operation
from falchion.core.tensor import Tensor

# A framework's shape, whose sizes may be symbolic.
Sizes = Sequence[Any]


class Operator:
    """A public function with its own keywords bound. It is part of a call's signature, and so hashable."""

    name = ""  # The function's, as stored programs spell it. A list of GEMMs has no stored form.
    operands: tuple[str, ...] = ("a", "b")
    shape: tuple[int, ...] = ()  # The result's, where the operands do not determine it.

    @property
    def keywords(self) -> Mapping[str, Any]:
        """Those that give this operator again."""
        return {}

    def describe(self, *operands: Tensor) -> tuple[Operation, tuple[int, ...]]:
        """Checks the operands. Returns what is computed, and the accumulator's shape as the user sees it."""
        raise NotImplementedError

    def result_shape(self, *shapes: Sizes) -> Sizes:
        """The accumulator's shape for operands that `describe` accepts, without fixing a symbolic size."""
        raise NotImplementedError

    def flops(self, *shapes: Sizes) -> Any:
        raise NotImplementedError

    def gradient(self, run: Callable[..., Any], side: int, dy: Any, other: Any, shape: Sizes) -> Any:
        """That of operand number `side`, which has this shape, from the result's and the other operand.

        `run(name, a, b, *shape, **keywords)` calls an operator in the framework, with the same offsets if
        there are any. Arrays need only what NumPy, PyTorch and JAX share.
        """
        raise NotImplementedError
