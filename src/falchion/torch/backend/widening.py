"""Computes a spelled-out activation, such as `x * sigmoid(1.702 * x)`, in f32, before autograd.

In 16 bits, its derivative would round at nearly every step, which makes a long epilogue longer.
"""

import operator
from itertools import pairwise

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from falchion.torch.backend.nodes import traced

_FUNCTIONS = {"tanh", "sigmoid", "erf", torch.tanh, torch.sigmoid, torch.erf}
_ARITHMETIC = {"pow", torch.pow, *[getattr(operator, x) for x in "add sub mul truediv neg pow".split()]}


def widen_activations(root: GraphModule) -> None:
    for module in root.modules():  # Checkpointed regions are graphs of their own.
        if isinstance(module, GraphModule):
            for x in list(module.graph.nodes):
                if _is_trained_in_16_bits(x) and _is_activation(x, steps := _steps_from(x)):
                    _widen(x, steps)
                    module.recompile()


def _is_trained_in_16_bits(node: Node) -> bool:
    x = traced(node)
    return type(x) is FakeTensor and x.itemsize == 2 and x.requires_grad


def _steps_from(x: Node) -> list[Node]:
    """The smooth operations whose only inputs are x, numbers and each other."""
    found, waiting = {x}, list(x.users)
    while waiting:
        step = waiting.pop()
        is_smooth = (step.target in _FUNCTIONS or step.target in _ARITHMETIC) and not step.kwargs
        if is_smooth and found.issuperset(step.all_input_nodes) and _is_trained_in_16_bits(step):
            waiting += [] if step in found else step.users
            found.add(step)
    return sorted(found - {x})


def _is_activation(x: Node, steps: list[Node]) -> bool:
    """Whether x gates itself, and nothing else reads a step or could update x between two."""
    is_closed = all(a.next is b and a.users.keys() <= set(steps) for a, b in pairwise(steps))
    return is_closed and len(x.users.keys() & steps) > 1 and any(y.target in _FUNCTIONS for y in steps)


def _widen(x: Node, steps: list[Node]) -> None:
    graph, last = x.graph, steps[-1]
    with graph.inserting_before(steps[0]):
        wide = graph.call_method("float", (x,))
    with graph.inserting_after(last):
        narrow = graph.call_method("to", (last, traced(x).dtype))
    last.replace_all_uses_with(narrow, lambda user: user is not narrow)
    wide.meta, narrow.meta = dict(x.meta), dict(last.meta)
    for step in (wide, *steps):
        step.meta["example_value"] = traced(step).float()
    for step in steps:
        step.replace_input_with(x, wide)
