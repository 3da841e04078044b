"""The README and the pages under docs/ are true: their code runs, and what they list or quote exists."""

import ast
import functools
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import falchion as fl
from falchion.ops.quantisation import Quantize
from falchion.tuner import bundle

ROOT = Path(__file__).parent.parent
PAGES = {path.relative_to(ROOT).as_posix(): path for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# The one way to keep a block from running on the cpu, which its reader sees too.
NEEDS = re.compile(r"# (Needs .*)")


def text_of(page):
    return PAGES[page].read_text("utf-8")


def prose_of(page):
    return FENCE.sub("", text_of(page))


def blocks_of(page):
    """Each Python block, padded so that a traceback has the page's line, and what more it needs."""
    text = text_of(page)
    for fence in FENCE.finditer(text):
        assert fence[1] in ("python", "sh", "json", ""), f"{page} has a {fence[1]} block, which nothing runs"
        if fence[1] == "python":
            needs = NEEDS.match(fence[2])
            yield "\n" * text.count("\n", 0, fence.start(2)) + fence[2], needs and needs[1]


@pytest.fixture
def newcomer(monkeypatch, tmp_path):
    """No GPU, an empty working directory that must stay so, and logging put back afterwards."""
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fl.logger, "handlers", list(fl.logger.handlers))
    level = fl.logger.level
    yield
    fl.logger.setLevel(level)
    assert not list(tmp_path.iterdir())


# What a page's code must leave in every element of these variables.
RESULTS = {
    "docs/export.md": {"d": 2 * 64 + 1, "y": 0},
    "docs/plans.md": {"D": 0.5 * 64 + 1, "row_sums": 33 * 256},
}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_manual_runs(page, newcomer, monkeypatch):
    if "torch.cuda.is_available()" in text_of(page):  # The cpu device refuses GPU tensors.
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    scope = {}
    for source, needs in blocks_of(page):
        code = compile(source, PAGES[page], "exec")
        if not needs:
            exec(code, scope)
    for name, expected in RESULTS.get(page, {}).items():
        assert (scope[name] == expected).all(), name


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [pytest.param(source, id=page) for page in sorted(PAGES) for source, needs in blocks_of(page) if needs],
)
def test_a_block_that_needs_a_gpu_runs(source, tmp_path):
    """In a process of its own, since it may set an allocator, which the GEMM after it then uses."""
    for package in re.findall(r"^import (\w+)$", source, re.MULTILINE):
        pytest.importorskip(package)
    script = f"""import falchion as fl, numpy as np
{source}
with_workspace = fl.Config(split_k=2)
assert (fl.matmul(np.ones((8, 64)), np.ones((64, 8)), device="cuda", config=with_workspace) == 64).all()"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)


def shell_blocks_of(page):
    return [fence[2] for fence in FENCE.finditer(text_of(page)) if fence[1] == "sh"]


def commands_of(page):
    return re.findall(r"^falchion ([^#\n]*)", "".join(shell_blocks_of(page)), re.MULTILINE)


@pytest.mark.parametrize("page", sorted(filter(commands_of, PAGES)))
def test_the_commands_run(page, tmp_path):
    """The GPU is hidden, so those that need one check their arguments and then say that they lack it."""
    (workload,) = [block for block in shell_blocks_of("docs/tuning.md") if block.startswith("# MxNxK")]
    (tmp_path / "model.txt").write_text(workload)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "FALCHION_CACHE_DIR": str(tmp_path / "cache")}
    for command in commands_of(page):
        quickly = " --configs 1" if command.startswith("cache build") else ""
        line = f"{shlex.quote(sys.executable)} -m falchion {command}{quickly}"
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        if command.startswith(("bench", "tune", "doctor")):
            assert done.returncode == 1 and "driver" in done.stdout + done.stderr, command
            assert "Traceback" not in done.stderr
        else:
            assert done.returncode == 0, done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        path = (PAGES[page].parent / name if name else PAGES[page]).resolve()
        assert path.exists(), name
        assert not anchor or anchor in anchors_of(path.relative_to(ROOT.resolve()).as_posix()), anchor


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", text_of("README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(PAGES.keys() - {"README.md"})


def first_cells(text):
    """What the rows of tables start with, if it is in backticks."""
    return re.findall(r"^\| `(.*?)`", text, re.MULTILINE)


@pytest.mark.parametrize(
    "name", ["falchion", "falchion.torch", "falchion.jax", "falchion.emit", "falchion.compat"]
)
def test_the_reference_has_every_public_name_and_no_other(name):
    if name in ("falchion.torch", "falchion.jax"):
        pytest.importorskip(name.removeprefix("falchion."))
    module = importlib.import_module(name)
    section = text_of("docs/reference.md").split(f"\n## `{name}`\n")[1].split("\n## ")[0]
    entries = [re.findall(r"\w+", cell) for cell in first_cells(section)]
    assert sorted(entry[0] for entry in entries) == sorted(module.__all__)
    for public, *parameters in entries:
        if parameters:
            assert (
                list(inspect.signature(getattr(module, public)).parameters)[: len(parameters)] == parameters
            )


def pattern_of(quote):
    return re.compile(".*".join(map(re.escape, quote.split("…"))))


@functools.cache
def strings_in_the_source():
    """With … for each value in an f-string."""

    def spelt(node):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        return "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)

    trees = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "src").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [spelt(x) for x in nodes if isinstance(x, ast.Constant | ast.JoinedStr) and x not in docstrings]


def test_troubleshooting_quotes_real_messages():
    quotes = first_cells(text_of("docs/troubleshooting.md"))
    assert quotes
    assert [
        quote for quote in quotes if not any(map(pattern_of(quote).search, strings_in_the_source()))
    ] == []


PACKAGE = ROOT / "src" / "falchion"


def paths_named(name):
    bases = [ROOT, PACKAGE, PACKAGE / "kernels", PACKAGE / "kernels" / "mainloop"]
    return [path for base in bases for path in base.glob(name.rstrip("/"))]


@functools.cache
def words_in(path):
    """Those of a source file or folder, leaving out comments and docstrings."""
    if path.is_dir():
        return set().union(*(words_in(x) for x in path.rglob("*") if x.suffix in (".py", ".cuh")))
    return set(re.findall(r"\w+", re.sub(r'(?s:""".*?""")|(#|//) .*', "", path.read_text("utf-8"))))


def test_the_architecture_names_what_exists():
    prose = prose_of("docs/architecture.md")
    quoted = {x for x in re.findall(r"`(.*?)`", prose) if " " not in x}
    paths = {x for x in quoted if "/" in x or x.endswith((".py", ".cuh"))}
    assert paths and [x for x in paths if not paths_named(x)] == []

    # A helper kernel is named after its function, with this prefix.
    names = {word.removeprefix("falchion_") for x in quoted - paths for word in re.findall(r"\w+", x)}
    known = {word.removeprefix("falchion_") for word in words_in(PACKAGE)}
    assert names - known - {"fl"} == set()

    placed = [(name, path) for name, path in re.findall(r"`(\w+)`\s+in\s+`(\S+)`", prose) if path in paths]
    assert placed and [x for x in placed if not any(x[0] in words_in(p) for p in paths_named(x[1]))] == []

    trees = [ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    for owner, member in re.findall(r"`([A-Z]\w+)\.(\w+)`", prose):
        bodies = [ast.unparse(node) for node in classes if node.name == owner]
        assert re.search(rf"(def |self\.|^    ){member}\b", "\n".join(bodies), re.MULTILINE), (owner, member)


def ones(*shape, dtype=np.float16):
    """Of any size, in no memory."""
    return np.broadcast_to(dtype(1), shape)


def matmul(a=(8, 8), b=(8, 8), **keywords):
    fl.explain(fl.matmul, ones(*a), ones(*b), device="emulator", **keywords)


def convolution(x, w, **keywords):
    fl.explain(fl.conv2d, ones(*x), ones(*w), device="emulator", **keywords)


def operations(count):
    return lambda x: functools.reduce(lambda y, _: y * y, range(count - 1), x)  # x is one.


def arguments(count):
    matmul(epilogue=lambda x, **given: sum(given.values(), x), args={f"x{i}": 1.0 for i in range(count)})


def reads(count):
    def epilogue(x, **vectors):
        views = [view for v in vectors.values() for view in (v[:, None], v[None, :])]
        return sum(views[:count], x)

    matmul(epilogue=epilogue, args={f"v{i}": ones(8) for i in range(17)})


def blocks(count):
    """The sm80 family has a block for each tile."""
    tiles = [(count // 4096 - 1, 4096), (count % 4096 + 4096, 1)]
    a, b = [ones(64 * down, 8) for down, _ in tiles], [ones(8, 64 * across) for _, across in tiles]
    config = fl.Config(family="sm80", tile=(64, 64, 32), split_k=1, stream_k=False)
    fl.explain(fl.grouped_matmul, a, b, device="emulator", config=config)


def groups(count):
    offsets = ones(count, dtype=np.int32)
    fl.explain(fl.grouped_matmul, ones(8, 8), ones(count, 8, 8), offsets=offsets, device="emulator")


def bound(count):
    plan, a = fl.Gemm(element=np.float16), np.ones((8, 8), np.float16)
    plan.bind(**{f"x{i}": a for i in range(count)})
    plan.run(a, a)


def gemm_list(count):
    if count > 10_000:  # Preparing the longest list would take seconds.
        fl.grouped_matmul([ones(8, 8)] * count, [ones(8, 8)] * count)
    else:
        with pytest.raises(fl.ArgumentError, match=f"b has 0 entries; expected {count}"):
            fl.grouped_matmul([ones(8, 8)] * count, [])


def bundle_of(size):
    """Its directory claims that size, and it has no manifest."""
    with zipfile.ZipFile("bundle.zip", "w") as archive:
        archive.writestr("member", b"")
        archive.getinfo("member").file_size = size
    try:
        bundle.import_from(Path("bundle.zip"))
    except fl.ArgumentError as error:
        if "a part is missing" not in str(error):
            raise
    finally:
        Path("bundle.zip").unlink()


def gathered_from(count):
    x = np.broadcast_to(np.ones(8, np.float16), (count, 8))
    fl.explain(fl.matmul, fl.gathered(x, [0, 1]), np.ones((8, 8), np.float16))


def meta(*shape):
    return pytest.importorskip("torch").empty(shape, device="meta")


def moe(experts=1, choices=1):
    weights = meta(1, choices)
    fl.torch.moe(meta(1, 8), meta(experts, 16, 8), meta(experts, 8, 8), weights.long(), weights)


def loss(tokens=1, classes=8):
    x, weight, target = meta(tokens, 8), meta(classes, 8), meta(tokens).long()
    fl.torch.linear_cross_entropy(x, weight, target)


def transposed(x, **keywords):
    x, weight = meta(*x), meta(8, 8, 1, 1)
    fl.torch.conv_transpose2d(x, weight, **keywords)


def conv1d(length):
    x, weight = meta(1, 8, length - 1), meta(8, 8, 1)
    fl.torch.conv1d(x, weight, padding=(1, 0))


def quantised_layer(group):
    layer = pytest.importorskip("torch").nn.Linear(8, 8, device="meta")
    fl.torch.QuantLinear.from_linear(layer, "int8", group)


def quantised(shape, block):
    """`fl.explain` does not take `fl.quantize`, whose result would be allocated."""
    fl.explain(Quantize("int8", block), ones(*shape), device="emulator")


NUMBERS = {"2³¹ − 4096": 2**31 - 4096, "2³⁰ − 2048": 2**30 - 2048, "2 GiB": 2**31}  # noqa: RUF001
# By the words that its row of docs/limits.md starts with: a call of a given size.
LIMITS = {
    "Operations": lambda count: matmul(epilogue=operations(count)),
    "The same in a prologue": lambda count: matmul(prologue_b=operations(count)),
    "Arguments": arguments,
    "Access patterns": reads,
    "Results": lambda count: matmul(epilogue=lambda x: tuple(x + i for i in range(count))),
    "Columns": lambda count: matmul(b=(8, count), epilogue=lambda x: x - fl.max(x, -1, True)),
    "Positions": lambda count: matmul(
        a=(-(-count // 4096), 4096, 8), epilogue=lambda x: fl.argmax(fl.reshape(x, (-1, 8)), 0)
    ),
    "Values": bound,
    "GEMMs": gemm_list,
    "Groups": groups,
    "Rows of the matrix": gathered_from,
    "Gathered rows": lambda count: fl.explain(
        fl.matmul, fl.gathered(ones(8, 8), ones(count, dtype=np.int32)), ones(8, 8), device="emulator"
    ),
    "Experts": lambda count: moe(experts=count),
    "Tokens times choices": lambda count: moe(choices=count),
    "Tokens in": lambda count: loss(tokens=count),
    "Its vocabulary": lambda count: loss(classes=count),
    "A block's side": lambda count: fl.scaled(ones(8, 8, dtype=np.int8), ones(8, 1), (1, count)),
    "The size of": lambda count: fl.blocked(ones(8, 1), count, 1),
    "The `group`": quantised_layer,
    "Rows, and columns": lambda count: quantised((count, 8), (128, 128)),
    "Blocks": lambda count: quantised((-(-count // 4096), 4096), (1, 1)),
    "M, N and K": lambda count: matmul(a=(count, 8)),
    "Tiles": lambda count: matmul(a=(count, 8, 8), b=(count, 8, 8)),
    "CTAs": blocks,
    "Elements": lambda count: matmul(a=(-(-count // 4096), 4096, 8), epilogue=lambda x: fl.sum(x, axis=-1)),
    "Pixels": lambda count: convolution((count, 1, 1, 8), (8, 1, 1, 8)),
    "16-byte vectors": lambda count: convolution((-(-count // 4), 1, 2, 4), (8, 1, 3, 4), padding=(0, 1)),
    "A filter's taps": lambda count: convolution((1, 1, 1, count), (8, 1, 1, count)),
    "An image's": lambda count: convolution((1, count, 1, 8), (8, 1, 1, 8)),
    "The padded length": conv1d,
    "A side of": lambda count: transposed((1, 8, 2, 1), stride=(count - 1, 1)),
    "That result's pixels": lambda count: transposed(
        (-(-count // 4096), 8, 1, 1), dilation=64, output_padding=63
    ),
    "An [imported bundle]": bundle_of,
}


@pytest.mark.parametrize("start", LIMITS)
def test_a_stated_limit_is_reached_and_not_passed(start, newcomer):
    rows = re.findall(r"^\| (.*) \| (.*) \| `(.*)` \|$", text_of("docs/limits.md"), re.MULTILINE)
    assert len(rows) == len(LIMITS)
    ((most, quote),) = [row[1:] for row in rows if row[0].startswith(start)]
    most, before = NUMBERS.get(most) or int(most.replace(",", "")), fl.stats()
    LIMITS[start](most)
    with pytest.raises(fl.ArgumentError, match=pattern_of(quote)):
        LIMITS[start](most + 1)
    assert fl.stats() == before


def test_too_many_rows_are_refused_before_a_result_is_allocated(newcomer):
    """After a small call, from which one with more rows may be derived."""

    def operand(rows):
        return fl.scaled(ones(rows, 8, dtype=np.int8), ones(rows, 1), (1, 8))

    for call in (
        lambda rows: fl.quantize(ones(rows, 8), "int8", (1, 8)),
        lambda rows: operand(rows).dequantize(),
    ):
        call(8)
        with pytest.raises(fl.ArgumentError, match="expected at most 2147479552 rows and columns"):
            call(2**50)
