"""A layer imports only those below it, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "falchion"
# From the bottom up. Those on one line know nothing of each other.
LAYERS = [
    ["core"],
    ["fusion", "lowering"],
    ["codegen"],
    ["devices"],
    ["arrays", "tuner"],
    ["ops"],
    ["jax", "plans", "torch"],
    ["emit", "epilogue", "op", "swizzle"],
    ["__init__"],
    ["cli", "compat"],
    ["__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_layers(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, layer, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                if package == "falchion":
                    yield layer if layer in HEIGHTS else "__init__"


def test_every_form_of_import_is_seen():
    source = "import falchion as fl, os\nfrom falchion import ops, matmul\ndef f(): import falchion.cli.demo"
    assert list(imported_layers(source)) == ["__init__", "ops", "__init__", "cli"]


@pytest.mark.parametrize("layer", HEIGHTS)
def test_a_layer_imports_only_those_below_it(layer):
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        above = {x for x in imported_layers(path.read_text("utf-8")) if HEIGHTS[x] >= HEIGHTS[layer]}
        assert above <= {layer}, f"{path} imports {above}"


def test_every_module_is_in_a_layer():
    assert {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")} == set(
        HEIGHTS
    )


def imported_modules(path):
    """`from a import b` gives both a and a.b, since b may be a module."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_no_test_module_is_imported():
    """What tests share belongs in helpers.py, or in another module that is not a test."""
    tests = Path(__file__).parent
    names = {path.stem for path in tests.glob("test_*.py")}
    assert [
        (path.name, x) for path in tests.rglob("*.py") for x in imported_modules(path) if x in names
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    """A package's `__init__` is left out, since it gathers the names of its own modules."""
    paths = {".".join(x.relative_to(PACKAGE.parent).with_suffix("").parts): x for x in PACKAGE.rglob("*.py")}
    graphlib.TopologicalSorter({name: set(imported_modules(path)) for name, path in paths.items()}).prepare()
