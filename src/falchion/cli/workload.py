"""Problems as users type them: on the command line, or one to a line of a workload file."""

import argparse
import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from falchion import ops
from falchion.arrays import Layout
from falchion.cli.bench.workloads import LAYOUTS, TYPES
from falchion.core.dtypes import DType, as_dtype
from falchion.core.errors import ArgumentError, Error
from falchion.core.problem import Problem
from falchion.ops import conv
from falchion.tuner.buckets import buckets

_SIZE = r"(?:[1-9][0-9]{0,9}\.\.)?[1-9][0-9]{0,9}"
_SHAPE = re.compile(rf"{_SIZE}(?:x{_SIZE})*")
_SHAPES = "MxNxK, BxMxNxK, or NxHxWxC with --filters"
_CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    "fprop": ops.conv2d,
    "dgrad": ops.conv2d_dgrad,
    "wgrad": ops.conv2d_wgrad,
}
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}

Range = tuple[int, int]  # The least and the most.


class Job(NamedTuple):
    """A call, with layouts in the place of its arrays."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    keywords: dict[str, Any]
    vary: dict[str, Range] | None

    def problems(self) -> list[Problem]:
        explanation = ops.explain(self.function, *self.operands, **self.keywords, device="cpu")
        return buckets(explanation.problem, self.vary)


class _LineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(message)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        nargs="+",
        metavar="SHAPE|FILE",
        help=f"{_SHAPES}; one size may be a range, as in 1..4096x4096x4096. A file has a shape and its "
        "options on each line",
    )
    _add_options(parser.add_argument_group("to describe the shapes, and as defaults for a file's lines"))


def _add_options(group: Any) -> None:
    group.add_argument("--type", type=str.lower, choices=TYPES, default="bf16", help="(bf16)")
    group.add_argument("--out-type", type=str.lower, metavar="TYPE", help="(the function's default)")
    group.add_argument("--layout", type=str.lower, choices=LAYOUTS, help="of a product's A and B (rc)")
    group.add_argument("--filters", metavar="KxRxS", help="make it a convolution, with channels last")
    group.add_argument("--kind", type=str.lower, choices=list(_CONVOLUTIONS), default="fprop", help="(fprop)")
    for name, default in _GEOMETRY.items():
        group.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"({default})")


def read_jobs(options: argparse.Namespace) -> list[Job]:
    """Every one is checked, so that a slip in the last line is found before the first is tuned."""
    jobs = []
    for word in options.what:
        is_shape = _SHAPE.fullmatch(_plain(word))
        jobs += [_job(word, options)] if is_shape else _read_file(Path(word), options)
    return jobs


def _read_file(path: Path, defaults: argparse.Namespace) -> list[Job]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}; expected a workload file, or {_SHAPES}") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    parser, jobs = _LineParser(add_help=False), []
    parser.add_argument("shape")
    _add_options(parser)
    for number, line in enumerate(data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()):
        if words := line.partition("#")[0].split():
            try:
                options = parser.parse_args(words, argparse.Namespace(**vars(defaults) | {"layout": None}))
                if not options.filters:  # The command's layout is a default for products alone.
                    options.layout = options.layout or defaults.layout
                jobs.append(_job(options.shape, options))
            except Error as error:
                raise ArgumentError(f"{path}, line {number + 1} ({' '.join(words)!r}): {error}") from error
    if not jobs:
        raise ArgumentError(f"{path} has no problem in it; expected a shape and its options on each line")
    return jobs


def _plain(shape: str) -> str:
    return shape.lower().replace("\N{MULTIPLICATION SIGN}", "x")


def _sizes(shape: str, name: str, *counts: int) -> list[Range]:
    parts = [part.split("..") for part in _plain(shape).split("x")]
    if not _SHAPE.fullmatch(_plain(shape)) or len(parts) not in counts:
        raise ArgumentError(f"{shape!r} is not {name}")
    return [(int(part[0]), int(part[-1])) for part in parts]


def _job(shape: str, options: argparse.Namespace) -> Job:
    is_tf32 = options.type == "tf32"
    dtype = as_dtype("f32" if is_tf32 else options.type, "--type")
    keywords = {"out_dtype": options.out_type, "precision": "tf32" if is_tf32 else None}
    job = (_convolution if options.filters else _product)(shape, options, dtype, keywords)
    job.problems()  # For its checks.
    return job


def _product(shape: str, options: argparse.Namespace, dtype: DType, keywords: dict[str, Any]) -> Job:
    ranges = _sizes(shape, _SHAPES, 3, 4)
    if options.kind != "fprop" or _geometry(options) != _GEOMETRY:
        raise ArgumentError(f"{shape} has the options of a convolution; expected --filters KxRxS too")
    vary = _varied(shape, [None, "m", "n", "k"][-len(ranges) :], ranges)
    *batch, m, n, k = (high for _, high in ranges)
    layout = options.layout or "rc"
    a, b = _matrix(dtype, batch, m, k, layout[0]), _matrix(dtype, batch, k, n, layout[1])
    return Job(ops.matmul, (a, b), keywords, vary)


def _convolution(shape: str, options: argparse.Namespace, dtype: DType, keywords: dict[str, Any]) -> Job:
    ranges, geometry = _sizes(shape, "NxHxWxC", 4), _geometry(options)
    if options.layout:
        raise ArgumentError(
            f"--layout {options.layout} is for products; expected none with --filters, "
            "as a convolution's arrays have their channels last"
        )
    vary = _varied(shape, ["batch", None, None, None], ranges)
    if ".." in options.filters:
        raise ArgumentError(f"--filters {options.filters} has a bad range; expected KxRxS, one size each")
    x_shape = tuple(high for _, high in ranges)
    filters = [high for _, high in _sizes(options.filters, "KxRxS", 3)]
    rules = conv.rules("fprop", (), None, *geometry.values(), "NHWC")
    shapes = rules.geometry({"x": x_shape, "w": (*filters, x_shape[3] // geometry["groups"])})[1]
    x, w, y = (Layout.dense(dtype, shapes[name]) for name in "xwy")
    operands = {"fprop": (x, w), "dgrad": (y, w, x.shape), "wgrad": (y, x, w.shape)}[options.kind]
    return Job(_CONVOLUTIONS[options.kind], operands, keywords | geometry, vary)


def _geometry(options: argparse.Namespace) -> dict[str, int]:
    return {name: getattr(options, name) for name in _GEOMETRY}


def _varied(shape: str, names: list[str | None], ranges: list[Range]) -> dict[str, Range] | None:
    """`names` has None for each size that cannot vary."""
    varied = [(name, ends) for name, ends in zip(names, ranges, strict=True) if ends[0] != ends[1]]
    if not varied:
        return None
    name, (low, high) = varied[0]
    if len(varied) > 1 or name is None or low > high:
        raise ArgumentError(f"{shape} has a bad range; expected one, LOW..HIGH, of M, N, K or the images")
    return {name: (low, high)}


def _matrix(dtype: DType, batch: list[int], rows: int, columns: int, order: str) -> Layout:
    layout = Layout.dense(dtype, (*batch, rows, columns))
    by_columns = (*layout.strides[:-2], dtype.size, rows * dtype.size)
    return layout if order == "r" else layout._replace(strides=by_columns)
