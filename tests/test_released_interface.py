"""Every public name, parameter and command-line flag of the release is still there. More may be added."""

import json
import subprocess
import sys

import pytest
from fixtures import RELEASE

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def breaks(old, new):
    """How a call that fits the parameters `old` may break with `new`. Each is [name, kind, default]."""
    positional = [x for x in new if x[1] in BY_POSITION]
    named = {x[0]: x for x in new if x[1] in BY_NAME}
    matched = []
    for position, (name, kind, default) in enumerate(old):
        if kind in BY_POSITION + BY_NAME:
            places = (positional[position:] or [None])[:1] * (kind in BY_POSITION)
            places += [named.get(name)] * (kind in BY_NAME)
            if None in places or places[0] != places[-1]:
                yield f"{name} has moved or gone"
            elif default not in ("required", places[0][2]):
                yield f"the default of {name} was {default} and is {places[0][2]}"
            matched += places
    added = [x for x in new if x not in matched and not x[1].startswith("VAR")]
    lost = {x[1] for x in old if x[1].startswith("VAR")} - {x[1] for x in new}
    if lost and not added:  # *args and **keywords may be spelled out instead.
        yield f"{' and '.join(sorted(lost))} has gone"
    if not lost:
        yield from (
            f"{name} is new and has no default" for name, _, default in added if default == "required"
        )


def test_no_name_or_parameter_is_removed_reordered_or_given_another_default():
    pytest.importorskip("torch")
    released = json.loads((RELEASE / "interface.json").read_text())
    # In its own process, since it installs the stand-ins for `cutlass`.
    today = json.loads(subprocess.check_output([sys.executable, RELEASE.with_name("interface.py")]))
    found = [f"{name} has gone" for name in released if name not in today]
    for name, parameters in released.items():
        if name in today and parameters is not None:
            reasons = ["it cannot be called"] if today[name] is None else breaks(parameters, today[name])
            found += [f"{name}: {reason}" for reason in reasons]
    assert not found, "\n".join(found)


A, B = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
C, REST = ["c", "KEYWORD_ONLY", "2"], ["rest", "VAR_KEYWORD", "required"]
NEW = ["new", "POSITIONAL_OR_KEYWORD", "None"]


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ([A, B, C, REST], True),
        ([A, B, NEW, C, REST], True),
        ([[*A[:2], "None"], B, ["c", "POSITIONAL_OR_KEYWORD", "2"], REST], True),
        ([A, B, NEW, C], True),
        ([A, B, C], False),
        ([A, B, REST], False),
        ([B, A, C, REST], False),
        ([A, NEW, B, C, REST], False),
        ([A, ["renamed", *B[1:]], C, REST], False),
        ([A, [*B[:2], "0"], C, REST], False),
        ([A, ["b", "KEYWORD_ONLY", "1"], C, REST], False),
        ([["a", "POSITIONAL_ONLY", "required"], B, C, REST], False),
        ([A, B, C, ["new", "KEYWORD_ONLY", "required"], REST], False),
    ],
)
def test_only_additions_are_compatible(new, is_compatible):
    assert (not list(breaks([A, B, C, REST], new))) == is_compatible


def test_the_modules_take_the_arguments_of_pytorchs_in_order():
    """The release passed them on as *args, so the listing does not have them."""
    torch = pytest.importorskip("torch")
    from falchion.torch import Conv2d, Linear

    linear = Linear(3, 5, False, "meta", torch.float64)
    conv = Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, False, "zeros", "meta", torch.float64)
    assert (conv.stride, conv.padding, conv.dilation) == ((2, 1), (1, 0), (1, 2))
    for module, shape in [(linear, (5, 3)), (conv, (6, 2, 3, 2))]:
        assert module.bias is None and module.weight.is_meta
        assert (module.weight.shape, module.weight.dtype) == (shape, torch.float64)
