"""The `run` of an exported module."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.prologue import check_identifier
from falchion.emit.format import COMMON_INPUTS
from falchion.emit.reading import make_plan, parse
from falchion.fusion.dynamo import in_dynamo, untraced
from falchion.plans.base import OperationBase
from falchion.plans.bindings import State
from falchion.plans.conv import Conv2d
from falchion.plans.tensors import layout_of

_DEFAULTS = {"alpha": 1, "beta": 0}


def load(text: str) -> Callable[..., Any]:
    """The function that the text of an `operation.json` describes. Exported packages call this."""
    try:
        return _Exported(parse(text)).function()
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"the exported operation cannot be used: {reason}") from error


class _Exported:
    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content
        plan = self._plan = make_plan(content)
        # Bound arrays live on one GPU, so each GPU gets a plan.
        self._has_arrays = any(isinstance(value, State) for value in plan.bound.values())
        self._plans: dict[object, OperationBase] = {}
        self._inputs = plan.epilogue_visitor.inputs if plan.epilogue_visitor else None
        own = self._inputs or ()
        recipes: list[Any] = [plan.prologue_A, plan.prologue_B]
        unbound = [name for recipe in recipes if recipe for name in recipe.names if name not in own]
        self._bound = list(dict.fromkeys([*plan.bound, *unbound]))
        for name in self._bound:
            check_identifier(name, "a prologue's parameter")
        self._extra = [*self._bound, *(name for name in self._inputs or () if name not in COMMON_INPUTS)]
        self._required = [name for name in dict.fromkeys(self._extra) if name not in plan.bound]

    def function(self) -> Callable[..., Any]:
        run: Callable[..., Any] = getattr(self, self._plan._kind)
        if clashes := [name for name in self._extra if name in inspect.signature(run).parameters]:
            raise ArgumentError(f"run has parameters named {clashes} already; expected other names for these")
        return run

    def gemm(self, A: Any, B: Any, C: Any = None, alpha: Any = 1, beta: Any = 0, **named: Any) -> Any:
        """The result, newly allocated. `named` is the epilogue's and the prologues' further inputs."""
        return self._run(A, B, C, alpha, beta, named)

    grouped = gemm

    def fprop(
        self,
        A: Any,
        B: Any,
        C: Any = None,
        stride: Any = (1, 1),
        padding: Any = (1, 1),
        dilation: Any = (1, 1),
        alpha: Any = 1,
        beta: Any = 0,
        split_k_mode: Any = "serial",
        split_k_slices: int = 1,
        **named: Any,
    ) -> Any:
        """The convolution of the input A with the weight B."""
        geometry = None, stride, padding, dilation, (split_k_mode, split_k_slices)
        return self._run(A, B, C, alpha, beta, named, geometry)

    def dgrad(
        self,
        input_size: Any,
        A: Any,
        B: Any,
        C: Any = None,
        stride: Any = (1, 1),
        padding: Any = (1, 1),
        dilation: Any = (1, 1),
        alpha: Any = 1,
        beta: Any = 0,
        split_k_mode: Any = "serial",
        split_k_slices: int = 1,
        **named: Any,
    ) -> Any:
        """The input's gradient. A is the output's gradient, and B the weight."""
        geometry = input_size, stride, padding, dilation, (split_k_mode, split_k_slices)
        return self._run(A, B, C, alpha, beta, named, geometry)

    def wgrad(
        self,
        weight_size: Any,
        A: Any,
        B: Any,
        C: Any = None,
        stride: Any = (1, 1),
        padding: Any = (1, 1),
        dilation: Any = (1, 1),
        alpha: Any = 1,
        beta: Any = 0,
        split_k_mode: Any = "serial",
        split_k_slices: int = 1,
        **named: Any,
    ) -> Any:
        """The weight's gradient. A is the output's gradient, and B the input."""
        geometry = weight_size, stride, padding, dilation, (split_k_mode, split_k_slices)
        return self._run(A, B, C, alpha, beta, named, geometry)

    def _run(
        self, A: Any, B: Any, C: Any, alpha: Any, beta: Any, named: dict[str, Any], geometry: Any = None
    ) -> Any:
        if in_dynamo():
            return untraced(self._run)(A, B, C, alpha, beta, named, geometry)
        bound = None
        if named or self._required:
            self._check(named)
            named = {name: x.item() if isinstance(x, np.generic) else x for name, x in named.items()}
            bound = {name: named[name] for name in self._bound if name in named}
        visitor_args = None if self._inputs is None else self._visitor_args(C, alpha, beta, named)
        plan = self._plan_for(A, B) if self._has_arrays else self._plan
        runner = plan._runner_for(A, B, *geometry) if isinstance(plan, Conv2d) else plan._runner
        inputs = plan._inputs(A, B, C, None, alpha, beta, visitor_args, None)
        outputs = runner.run(inputs._replace(named=bound) if bound else inputs)._outputs
        return outputs[0] if type(outputs) is tuple and len(outputs) == 1 else outputs

    def _check(self, named: dict[str, Any]) -> None:
        for name in named:
            if name not in self._extra:
                raise ArgumentTypeError(f"run got {name!r}; expected its further names among {self._extra}")
        for name in (*self._required, *named):
            if named.get(name) is None:
                raise ArgumentTypeError(f"{name} is missing; expected run to be given its value by name")

    def _visitor_args(self, C: Any, alpha: Any, beta: Any, named: dict[str, Any]) -> dict[str, Any]:
        given, inputs = {"C": C, "alpha": alpha, "beta": beta}, self._inputs or ()
        for name, value in given.items():
            is_default = value is None or (isinstance(value, int | float) and value == _DEFAULTS.get(name))
            if name not in inputs and not is_default:
                raise ArgumentError(f"{name} was given, but the epilogue takes only {list(inputs)}")
        return {
            name: value for name, value in (given | named).items() if name in inputs and value is not None
        }

    def _plan_for(self, A: Any, B: Any) -> OperationBase:
        gpus = tuple(
            layout_of(x, name)[1].gpu
            for name, given in (("A", A), ("B", B))
            for x in (given[:1] if isinstance(given, list | tuple) else [given])
        )
        return self._plans.get(gpus) or self._plans.setdefault(gpus, make_plan(self._content))
