"""The transposed convolution of `fl.torch`: a dgrad whose result's shape follows from its operands'."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from falchion.core.config import Config
from falchion.core.convolution import CHANNELS_LAST, Convolution
from falchion.core.errors import ArgumentError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import Tensor
from falchion.ops.conv import GEOMETRY, Conv2dRules, Pair, Shape, read_pair
from falchion.ops.dispatch import dispatch
from falchion.ops.operator import Sizes
from falchion.ops.prologues import hooks

KEYWORDS = (*GEOMETRY, "output_padding")


class ConvTranspose2dRules(Conv2dRules):
    """Its shapes are PyTorch's: x is NCHW, and w is (channels, filters in a group, height, width)."""

    def __init__(
        self, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, extra: Any
    ) -> None:
        if layout != "NCHW":
            raise ArgumentError(f"layout is {layout!r}; expected 'NCHW'")
        self._cropped, self._extra = read_pair(padding, "padding", 0), read_pair(extra, "output_padding", 0)
        # The convolution that it is the gradient of. Output padding first takes back what was cropped.
        sides = [(self._cropped[i], max(0, self._cropped[i] - self._extra[i])) for i in (0, 1)]
        super().__init__("fprop", layout, None, stride, sides, dilation, groups)
        if any(self._extra[i] >= max(self._stride[i], self._dilation[i]) for i in (0, 1)):
            raise ArgumentError(f"output_padding is {extra!r}; expected less than the stride or the dilation")
        self.name, self._key = "conv_transpose2d", (*self._key, self._extra)

    @property
    def keywords(self) -> dict[str, Any]:
        return self._keywords(self._cropped) | {"output_padding": self._extra}

    def _keywords(self, padding: Any) -> dict[str, Any]:
        return dict(zip(GEOMETRY, (self._stride, padding, self._dilation, self._groups, "NCHW"), strict=True))

    def result_shape(self, *shapes: Sizes) -> Sizes:
        x, w = shapes
        spans = [(x[2 + i] - 1) * self._stride[i] + (w[2 + i] - 1) * self._dilation[i] + 1 for i in (0, 1)]
        return x[0], w[1] * self._groups, *[spans[i] - 2 * self._cropped[i] + self._extra[i] for i in (0, 1)]

    def describe(self, *operands: Tensor) -> tuple[Convolution, Shape]:
        x, w = operands

        def require(condition: bool, expected: str) -> None:
            if not condition:
                raise ArgumentError(
                    f"x has shape {x.shape} and weight has shape {w.shape}; expected {expected}"
                )

        require(
            len(x.shape) == len(w.shape) == 4,
            "an image or a batch of them, and (channels, filters, height, width)",
        )
        require(x.shape[1] == w.shape[0], f"{w.shape[0]} channels in x, not {x.shape[1]}")
        require(x.shape[1] % self._groups == 0, f"a multiple of groups={self._groups} channels")
        require(min(x.shape[2:] + w.shape[2:]) > 0, "a height and width of at least 1")
        shape = tuple(self.result_shape(x.shape, w.shape))
        require(min(shape[2:]) > 0, f"a padding that leaves some of the result, not {self._cropped}")
        padded = max(shape[2 + i] + 2 * self._cropped[i] for i in (0, 1))
        require(padded <= MAX_EXTENT // 2, f"an uncropped side of at most {MAX_EXTENT // 2}, not {padded}")
        pixels = shape[0] * shape[2] * shape[3]
        require(pixels <= MAX_EXTENT, f"a result of at most {MAX_EXTENT} pixels, not {pixels}")
        reached = (*shape[:2], *[shape[2 + i] - self._unreached(i) for i in (0, 1)])
        windows, _ = self.geometry({"x": reached, "w": w.shape})
        last = x.permuted(CHANNELS_LAST), w.permuted(CHANNELS_LAST)
        result = tuple(shape[axis] for axis in CHANNELS_LAST)
        return Convolution("dgrad", last, windows, self._groups, result, True), shape

    def _unreached(self, axis: int) -> int:
        """The last rows or columns, which no tap reaches, if a convolution would find a position in them."""
        count = self._extra[axis] - self._cropped[axis]
        return count if count >= self._stride[axis] else 0

    def flops(self, *shapes: Sizes) -> Any:
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])

    def gradient(self, run: Callable[..., Any], side: int, dy: Any, other: Any, shape: Sizes) -> Any:
        if self._unreached(0) or self._unreached(1):
            dy = dy[:, :, : dy.shape[2] - self._unreached(0), : dy.shape[3] - self._unreached(1)]
        if side:
            return run("conv2d_wgrad", other, dy, shape, **self._keywords(self._padding))
        return run("conv2d", dy, other, **self._keywords(self._padding))


def conv_transpose2d(
    x: Any,
    w: Any,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NCHW",
    output_padding: Pair = 0,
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
    """`torch.nn.functional.conv_transpose2d`, with the keywords of `conv2d`."""
    operation = ConvTranspose2dRules(stride, padding, dilation, groups, layout, output_padding)
    functions = hooks(epilogue, prologue_a, prologue_b)
    return dispatch(operation, [x, w], out, out_dtype, functions, args, precision, config, device, stream)
