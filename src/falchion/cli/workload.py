"""Problems as users type them: on the command line, or one per line of a workload file."""

import argparse
import codecs
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from falchion import ops
from falchion.arrays import Layout
from falchion.cli.spelling import LAYOUTS, TYPES, Range, ranges, sizes, type_name
from falchion.core.dtypes import DType, as_dtype
from falchion.core.errors import ArgumentError, Error
from falchion.core.problem import Problem, ProblemList
from falchion.ops import conv
from falchion.ops.definitions import DEFINITIONS
from falchion.tuner.buckets import buckets

_SHAPES = "MxNxK, BxMxNxK, or NxHxWxC with --filters"
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class Job(NamedTuple):
    """A call, with layouts in place of its arrays."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    keywords: dict[str, Any]
    vary: dict[str, Range] | None

    def problems(self) -> list[Problem | ProblemList]:
        explanation = ops.explain(self.function, *self.operands, **self.keywords, device="cpu")
        return buckets(explanation.problem, self.vary)


class _LineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(message)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"{_SHAPES}; one size may be a range, as in 1..4096x4096x4096. Or a file with one on each line"
    parser.add_argument("what", nargs="+", metavar="SHAPE|FILE", help=summary)
    _add_options(parser.add_argument_group("to describe the shapes, and as defaults for a file's lines"))


def _add_options(group: Any) -> None:
    group.add_argument("--type", type=type_name, choices=TYPES, default="bf16", help="(bf16)")
    group.add_argument("--out-type", type=type_name, metavar="TYPE", help="(the function's default)")
    group.add_argument("--layout", type=str.lower, choices=LAYOUTS, help="of a GEMM's A and B (rc)")
    group.add_argument("--filters", metavar="KxRxS", help="make it a convolution, with channels last")
    group.add_argument("--kind", type=str.lower, choices=list(conv.NAMES), default="fprop", help="(fprop)")
    for name, default in _GEOMETRY.items():
        group.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"({default})")


def read_jobs(options: argparse.Namespace) -> list[Job]:
    """Checks them all, so that a mistake in the last line is found before the first is tuned."""
    jobs = []
    for word in options.what:
        jobs += [_job(word, options)] if ranges(word) else _read_file(Path(word), options)
    return jobs


def _read_file(path: Path, defaults: argparse.Namespace) -> list[Job]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}; expected a workload file, or {_SHAPES}") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    parser, jobs = _LineParser(add_help=False), []
    parser.add_argument("shape", nargs="+")
    _add_options(parser)
    for number, line in enumerate(data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()):
        if words := line.partition("#")[0].split():
            try:
                options = parser.parse_args(words, argparse.Namespace(**vars(defaults) | {"layout": None}))
                if not options.filters:  # The command's --layout is a default for GEMMs only.
                    options.layout = options.layout or defaults.layout
                jobs.append(_job(" ".join(options.shape), options))
            except Error as error:
                raise ArgumentError(f"{path}, line {number + 1} ({' '.join(words)!r}): {error}") from error
    if not jobs:
        raise ArgumentError(f"{path} has no problem in it; expected a shape and its options on each line")
    return jobs


def _job(shape: str, options: argparse.Namespace) -> Job:
    is_tf32 = options.type == "tf32"
    dtype = as_dtype("f32" if is_tf32 else options.type, "--type")
    out_dtype = options.out_type and as_dtype(options.out_type, "--out-type").name
    job = (_convolution if options.filters else _gemm)(shape, options, dtype)
    job.keywords.update(out_dtype=out_dtype, precision="tf32" if is_tf32 else None)
    job.problems()  # For its checks.
    return job


def _gemm(shape: str, options: argparse.Namespace, dtype: DType) -> Job:
    (*batch, m, n, k), vary = _read_shape(shape, _SHAPES, "m n k", "_ m n k")
    if options.kind != "fprop" or _geometry(options) != _GEOMETRY:
        raise ArgumentError(f"{shape} has the options of a convolution; expected --filters KxRxS too")
    layout = options.layout or "rc"
    a, b = _matrix(dtype, batch, m, k, layout[0]), _matrix(dtype, batch, k, n, layout[1])
    return Job(ops.matmul, (a, b), {}, vary)


def _convolution(shape: str, options: argparse.Namespace, dtype: DType) -> Job:
    x_shape, vary = _read_shape(shape, "NxHxWxC", "batch _ _ _")
    filters, geometry = sizes(options.filters), _geometry(options)
    if len(filters) != 3:
        raise ArgumentError(f"--filters is {options.filters!r}; expected KxRxS")
    if options.layout:
        raise ArgumentError(f"--layout {options.layout} is for GEMMs; convolutions here are channels-last")
    rules = conv.rules("fprop", (), None, *geometry.values(), "NHWC")
    if x_shape[3] % options.groups or filters[0] % options.groups:
        raise ArgumentError(
            f"--groups is {options.groups}; expected a divisor of both the {x_shape[3]} channels "
            f"and the {filters[0]} filters"
        )
    shapes = rules.geometry({"x": x_shape, "w": (*filters, x_shape[3] // options.groups)})[1]
    given = {name: Layout.dense(dtype, shapes[name[-1]]) for name in ("x", "w", "dy")}
    definition = DEFINITIONS[conv.NAMES[options.kind]]
    operands = tuple(given.get(name) or shapes[name.removesuffix("_shape")] for name in definition.operands)
    return Job(definition.function, operands, geometry, vary)


def _geometry(options: argparse.Namespace) -> dict[str, int]:
    return {name: getattr(options, name) for name in _GEOMETRY}


def _read_shape(shape: str, expected: str, *forms: str) -> tuple[tuple[int, ...], dict[str, Range] | None]:
    """Its largest sizes, and `vary`. Each form names the axes, with _ for one that cannot vary."""
    found = ranges(shape)
    axes = next((form.split() for form in forms if len(form.split()) == len(found)), None)
    if not axes:
        raise ArgumentError(f"{shape!r} is not {expected}")
    vary = {axis: (low, high) for axis, (low, high) in zip(axes, found, strict=True) if low != high}
    if len(vary) > 1 or "_" in vary or any(low > high for low, high in found):
        raise ArgumentError(f"{shape} has a bad range; expected one, LOW..HIGH, of M, N, K or the images")
    return tuple(high for _, high in found), vary or None


def _matrix(dtype: DType, batch: list[int], rows: int, columns: int, order: str) -> Layout:
    layout = Layout.dense(dtype, (*batch, rows, columns))
    by_columns = (*layout.strides[:-2], dtype.size, rows * dtype.size)
    return layout if order == "r" else layout._replace(strides=by_columns)
