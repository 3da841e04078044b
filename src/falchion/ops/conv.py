"""`conv2d`, its two gradients, and their operator."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from falchion.core.config import Config
from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST, OPERAND_NAMES, Convolution, Window
from falchion.core.errors import ArgumentError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import Tensor, ceil_div, round_up
from falchion.fusion.dynamo import in_dynamo, is_imported
from falchion.fusion.shaping import integers
from falchion.ops.dispatch import dispatch
from falchion.ops.operator import Operator, Sizes
from falchion.ops.prologues import hooks

Pair = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Shape = tuple[int, ...]

NAMES = {"fprop": "conv2d", "dgrad": "conv2d_dgrad", "wgrad": "conv2d_wgrad"}
RESULTS = {"fprop": "y", "dgrad": "x", "wgrad": "w"}
GEOMETRY = ("stride", "padding", "dilation", "groups", "layout")


class Conv2dRules(Operator):
    """`rules` keeps one for each geometry, since making one is slow."""

    def __init__(
        self, kind: str, layout: Any, shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
    ) -> None:
        if not isinstance(layout, str) or layout not in ("NHWC", "NCHW"):
            raise ArgumentError(f"layout is {layout!r}; expected 'NHWC' or 'NCHW'")
        self.kind, self.layout = kind, layout
        self.name, self.operands, self._result = NAMES[kind], OPERAND_NAMES[kind], RESULTS[kind]
        self.shape = () if kind == "fprop" else integers(shape, f"{self._result}_shape")
        self._stride, self._dilation = read_pair(stride, "stride", 1), read_pair(dilation, "dilation", 1)
        self._padding = _read_padding(padding)
        counts = integers(groups, "groups")
        if len(counts) != 1 or counts[0] < 1:
            raise ArgumentError(f"groups is {groups!r}; expected a positive integer")
        self._groups = counts[0]
        self._key: Any = kind, layout, self.shape, self._stride, self._dilation, self._padding, self._groups

    def __eq__(self, other: object) -> bool:
        """torch.compile makes its own, which must still find the prepared call."""
        return isinstance(other, Conv2dRules) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def keywords(self) -> dict[str, Any]:
        values = self._stride, self._padding or "same", self._dilation, self._groups, self.layout
        return dict(zip(GEOMETRY, values, strict=True))

    def describe(self, *operands: Tensor) -> tuple[Convolution, Shape]:
        given = {name: tensor.shape for name, tensor in zip(self.operands, operands, strict=True)}
        given |= {} if self.kind == "fprop" else {self._result: self.shape}
        windows, shapes = self.geometry(given)
        first = self.layout == "NCHW"
        a, b = (tensor.permuted(CHANNELS_LAST) if first else tensor for tensor in operands)
        convolution = Convolution(self.kind, (a, b), windows, self._groups, shapes[self._result], first)
        return convolution, convolution.shape

    def result_shape(self, *shapes: Sizes) -> Sizes:
        """A gradient's shape is given after its operands'."""
        if self.kind != "fprop":
            return shapes[2]
        x, w = (
            [shape[axis] for axis in CHANNELS_LAST] if self.layout == "NCHW" else shape for shape in shapes
        )
        return self.ordered(
            (x[0], *[self._positions(axis, x[1 + axis], w[1 + axis]) for axis in (0, 1)], w[0])
        )

    def _positions(self, axis: int, extent: int, taps: int) -> int:
        if self._padding:
            extent += sum(self._padding[axis]) - (taps - 1) * self._dilation[axis]
        return (extent - 1) // self._stride[axis] + 1

    def flops(self, *shapes: Sizes) -> Any:
        y = self.result_shape(*shapes) if self.kind == "fprop" else shapes[0]
        return 2 * math.prod(y) * math.prod(shapes[2 if self.kind == "wgrad" else 1][1:])

    def gradient(self, run: Callable[..., Any], side: int, dy: Any, other: Any, shape: Sizes) -> Any:
        assert self.kind == "fprop"
        return run(NAMES["wgrad" if side else "dgrad"], dy, other, shape, **self.keywords)

    def ordered(self, shape: Shape) -> Shape:
        """A channels-last shape as the user writes it."""
        return tuple(shape[axis] for axis in CHANNELS_FIRST) if self.layout == "NCHW" else shape

    def geometry(self, given: Mapping[str, Shape]) -> tuple[tuple[Window, Window], dict[str, Shape]]:
        """Checks the shapes of x, w and maybe dy. Returns the windows, and x, w and y with channels last."""

        def require(condition: bool, expected: str) -> None:
            if not condition:
                shapes = ", ".join(f"{name} has shape {shape}" for name, shape in given.items())
                order = f"{self.layout} and {'KCRS' if self.layout == 'NCHW' else 'KRSC'}"
                raise ArgumentError(f"{shapes}, read as {order}; expected {expected}")

        require(all(len(shape) == 4 and min(shape) >= 0 for shape in given.values()), "four axes each")
        order = CHANNELS_LAST if self.layout == "NCHW" else range(4)
        x, w = (tuple(given[name][axis] for axis in order) for name in "xw")
        in_groups = f" ({self._groups} groups of {w[3]})" if self._groups > 1 else ""
        require(x[3] == w[3] * self._groups, f"{w[3] * self._groups} channels in x{in_groups}, not {x[3]}")
        require(w[0] % self._groups == 0, f"a multiple of groups={self._groups} filters, not {w[0]}")
        require(min(x[1:3] + w[1:3]) > 0, "a height and width of at least 1")
        windows = []
        for axis, name in enumerate(("height", "width")):
            extent, taps = x[1 + axis], w[1 + axis]
            stride, dilation = self._stride[axis], self._dilation[axis]
            reach = (taps - 1) * dilation + 1
            if self._padding is None:
                total = max(0, (ceil_div(extent, stride) - 1) * stride + reach - extent)
                before, padded = total // 2, extent + total
            else:
                before, padded = self._padding[axis][0], extent + sum(self._padding[axis])
            require(
                reach <= padded,
                f"an output that is not empty, but the filter spans {reach} of a padded {name} of {padded}",
            )
            require(padded <= MAX_EXTENT // 2, f"a padded {name} of at most {MAX_EXTENT // 2}")
            positions = self._positions(axis, extent, taps)
            windows.append(Window(positions, taps, -before, min(stride, padded), min(dilation, padded)))
        y = (x[0], windows[0].positions, windows[1].positions, w[0])
        require(given.get("dy", self.ordered(y)) == self.ordered(y), f"dy to have shape {self.ordered(y)}")
        sizes = math.prod(x[:3]), math.prod(y[:3]), w[1] * w[2] * round_up(max(x[3], w[0]), 256)
        require(max(sizes) <= MAX_EXTENT, f"at most {MAX_EXTENT} pixels, and elements in a filter")
        return (windows[0], windows[1]), {"x": x, "w": w, "y": y}


def read_pair(given: Any, name: str, least: int) -> Shape:
    values = integers(given, name)
    if len(values) not in (1, 2) or min(values) < least:
        raise ArgumentError(f"{name} is {given!r}; expected one integer or two, of at least {least}")
    return values[0], values[-1]


def _read_padding(given: Any) -> tuple[Shape, ...] | None:
    """Before and after each axis, or None for "same"."""
    if isinstance(given, str) and given in ("same", "valid"):
        return None if given == "same" else ((0, 0), (0, 0))
    axes = given if isinstance(given, (tuple, list)) else [given]
    if isinstance(given, str) or len(axes) not in (1, 2):
        raise ArgumentError(
            f"padding is {given!r}; expected 'same', 'valid', an integer, (height, width) "
            "or ((top, bottom), (left, right))"
        )
    return read_pair(axes[0], "padding", 0), read_pair(axes[-1], "padding", 0)


@functools.lru_cache(maxsize=4096, typed=True)
def _cached_rules(*arguments: Any) -> Conv2dRules:
    if not _is_plain(arguments):
        raise TypeError  # A torch tensor has a hash, but keeps it when its value changes.
    return Conv2dRules(*arguments)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, Integral | str | None)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if _is_plain(value) else operator.index(value)


def default_layout(operands: Sequence[Any]) -> str:
    if not is_imported("torch"):
        return "NHWC"
    import torch

    is_torch = [isinstance(operand, torch.Tensor) for operand in operands]
    if any(is_torch) and not all(is_torch):
        raise ArgumentError(
            "one operand is a torch tensor, whose shapes are NCHW by default, and the other is not; "
            "expected layout='NCHW' or layout='NHWC' to settle it"
        )
    return "NCHW" if any(is_torch) else "NHWC"


def rules(kind: str, operands: Sequence[Any], *geometry: Any) -> Conv2dRules:
    """`geometry` is the result's shape, stride, padding, dilation, groups and layout."""
    arguments = kind, default_layout(operands) if geometry[-1] is None else geometry[-1], *geometry[:-1]
    if in_dynamo():  # It would skip the cache anyway, with a warning.
        return Conv2dRules(*arguments)
    try:
        return _cached_rules(*arguments)
    except TypeError:
        Conv2dRules(*arguments)  # This says what is wrong, unless it is only a list or a 0-d array.
        return _cached_rules(*_plain(arguments))


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    prologue_a: Callable[..., Any] | None = None,
    prologue_b: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    precision: str | None = None,
    config: Config | None = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """`epilogue(y, **args)`, where y is the cross-correlation of the images x with the filters w.

    stride, dilation  an integer, or (height, width)
    padding           likewise, or ((top, bottom), (left, right)), "same" or "valid"
    groups            how many parts the channels and the filters are divided into
    layout            the order of the shapes: "NCHW" (and KCRS), the default for torch tensors, or "NHWC"
                      (and KRSC), the default for all others. The order in memory comes from the strides.

    The other keywords are those of `matmul`: `prologue_a` transforms x, and `prologue_b` w.
    """
    operation = rules("fprop", (x, w), None, stride, padding, dilation, groups, layout)
    functions = hooks(epilogue, prologue_a, prologue_b)
    return dispatch(operation, [x, w], out, out_dtype, functions, args, precision, config, device, stream)


def conv2d_dgrad(
    dy: Any,
    w: Any,
    x_shape: Sequence[int],
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    prologue_a: Callable[..., Any] | None = None,
    prologue_b: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    precision: str | None = None,
    config: Config | None = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """The gradient of `conv2d(x, w)` with respect to x, given that of its result. Keywords are as there."""
    operation = rules("dgrad", (dy, w), x_shape, stride, padding, dilation, groups, layout)
    functions = hooks(epilogue, prologue_a, prologue_b)
    return dispatch(operation, [dy, w], out, out_dtype, functions, args, precision, config, device, stream)


def conv2d_wgrad(
    dy: Any,
    x: Any,
    w_shape: Sequence[int],
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    prologue_a: Callable[..., Any] | None = None,
    prologue_b: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    precision: str | None = None,
    config: Config | None = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """The gradient of `conv2d(x, w)` with respect to w, given that of its result. Keywords are as there."""
    operation = rules("wgrad", (dy, x), w_shape, stride, padding, dilation, groups, layout)
    functions = hooks(epilogue, prologue_a, prologue_b)
    return dispatch(operation, [dy, x], out, out_dtype, functions, args, precision, config, device, stream)
