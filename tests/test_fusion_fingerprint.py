"""An unchanged epilogue is not traced again, and a changed one is never served stale."""

import functools
import math
import types

import numpy as np
import pytest
import torch

import falchion as fl
from falchion import fusion
from falchion.fusion import fingerprint

A, B = np.ones((2, 1), np.float32), np.ones((1, 2), np.float32)


def run(epilogue):
    """The epilogue's value for an accumulator of 1."""
    return fl.matmul(A, B, epilogue=epilogue, device="cpu")[0, 0]


# Each defines f(x) as x * 2. The change makes it x * 3. The flag says whether f can have a fingerprint.
CHANGES = {
    "global": ("s = 2\nf = lambda x: x * s", "s = 3", True),
    "closure": ("f = (lambda s: lambda x: x * s)(2)", "f.__closure__[0].cell_contents = 3", True),
    "default": ("f = lambda x, s=2: x * s", "f.__defaults__ = (3,)", True),
    "keyword default": ("f = lambda x, *, s=2: x * s", "f.__kwdefaults__['s'] = 3", True),
    "code": ("f = lambda x: x * 2", "f.__code__ = (lambda x: x * 3).__code__", True),
    "helper": ("g = lambda x: x * 2\nf = lambda x: g(x)", "g = lambda x: x * 3", True),
    "helper's global": ("s = 2\ng = lambda x: x * s\nf = lambda x: g(x)", "s = 3", True),
    "nested function": ("s = 2\nf = lambda x: (lambda: x * s)()", "s = 3", True),
    "generator": ("s = 2\nf = lambda x: sum(x * s for _ in range(1))", "s = 3", True),
    "recursion": ("s = 2\nf = lambda x, n=1: f(x, n - 1) if n else x * s", "s = 3", True),
    "shadowed builtin": ("f = lambda x: x * abs(2)", "abs = lambda _: 3", True),
    "module": ("m = types.ModuleType('m'); m.s = 2\nf = lambda x: x * m.s", "m.s = 3", True),
    "attribute": ("o = NS(inner=NS(s=2))\nf = lambda x: x * o.inner.s", "o.inner.s = 3", True),
    "function attribute": ("g = lambda: 0; g.s = 2\nf = lambda x, h=g: x * h.s", "g.s = 3", True),
    "class attribute": ("class C: s = 2\nf = lambda x: x * C.s", "C.s = 3", True),
    "tuple": ("t = (1, (2,))\nf = lambda x: x * t[1][0]", "t = (1, (3,))", True),
    "partial": ("f = functools.partial(lambda x, s: x * s, s=2)", "f.keywords['s'] = 3", True),
    "wraps": ("s = 2\nf = functools.wraps(fl.relu)(lambda x: x * s)", "s = 3", True),
    "NumPy scalar": ("s = np.float16(2)\nf = lambda x: x * s", "s = np.float16(3)", True),
    "inherited attribute": ("class C: s = 2\no = C()\nf = lambda x: x * o.s", "C.s = 3", False),
    "aliased module": ("m = types.ModuleType('m'); m.s = 2\nf = lambda x: x * [m][0].s", "m.s = 3", False),
    "list": ("t = [2]\nf = lambda x: x * t[0]", "t[0] = 3", False),
    "list in a tuple": ("t = ([2],)\nf = lambda x: x * t[0][0]", "t[0][0] = 3", False),
    "dict": ("d = {'s': 2}\nf = lambda x: x * d.get('s')", "d['s'] = 3", False),
    "array element": ("t = np.array([2.0])\nf = lambda x: x * t[0]", "t[0] = 3", False),
    "tensor item": ("t = torch.tensor(2.0)\nf = lambda x: x * t.item()", "t += 1", False),
    "globals()": ("s = 2\nf = lambda x: x * globals()['s']", "s = 3", False),
    "__globals__": ("s = 2\ng = lambda: 0\nf = lambda x: x * [g][0].__globals__['s']", "s = 3", False),
    "method": ("class C:\n def f(self, x): return x * self.s\no = C(); o.s = 2; f = o.f", "o.s = 3", False),
    "property": ("s = 2\nclass C: p = property(lambda _: s)\no = C()\nf = lambda x: x * o.p", "s = 3", False),
    "counter": ("s = 1\ndef f(x):\n global s; s += 1; return x * s", "", False),
    "import": ("types.s = 2\ndef f(x):\n import types; return x * types.s", "types.s = 3", False),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen(case, monkeypatch):
    definition, change, has_fingerprint = CHANGES[case]
    monkeypatch.setattr(types, "s", None, raising=False)
    scope = {"fl": fl, "np": np, "torch": torch, "types": types, "functools": functools}
    scope["NS"] = types.SimpleNamespace
    exec(definition, scope)
    assert (fingerprint(scope["f"]) is not None) == has_fingerprint
    assert run(scope["f"]) == 2
    exec(change, scope)
    assert run(scope["f"]) == 3


def test_equal_numbers_of_different_kinds_differ():
    numbers = [1, 1.0, True, np.float32(1), np.int32(1), 0, 0.0, -0.0, False, None, (1,), (1.0,)]
    assert len({fingerprint(lambda x, c=number: x * c) for number in numbers}) == len(numbers)
    literals = ["1", "1.0", "True", "0.0", "-0.0"]
    assert len({fingerprint(eval(f"lambda x: x * {literal}")) for literal in literals}) == len(literals)


def test_the_types_of_jax_have_fingerprints():
    jnp = pytest.importorskip("jax.numpy")
    prints = [fingerprint(lambda x, t=t: x.astype(t)) for t in (jnp.bfloat16, jnp.bfloat16, jnp.float16)]
    assert None not in prints and prints[0] == prints[1] != prints[2]


def test_an_inline_lambda_is_traced_once(monkeypatch):
    traces, trace = [], fusion.trace
    monkeypatch.setattr(fusion, "trace", lambda *args: traces.append(args) or trace(*args))
    layer = torch.nn.Module()
    for scale in [2.5, 2.5, 2.5, 4.5, 2.5]:
        layer.scale = scale
        result = run(lambda x: fl.relu(x * layer.scale / math.sqrt(np.float32(4))).astype(torch.float16))
        assert result == scale / 2
    assert len(traces) == 2
