"""A `Gemm`'s arrays that no strides describe: those of 4-bit integers, and interleaved ones."""

from typing import Any

from falchion.arrays.encoded import Encoded, packed
from falchion.core.errors import ArgumentError
from falchion.plans.calls import Settings
from falchion.plans.enums import INTERLEAVED, LayoutType
from falchion.plans.linear_combination import LinearCombination
from falchion.plans.operation import RunResult
from falchion.plans.runner import FunctionCall, Inputs, Runner
from falchion.plans.tensors import Declared, layout_of, order_of

# How many neighbouring columns, or rows, an interleaved layout keeps together.
RUN = 32


class StorageRunner(Runner):
    """Packed bytes are marked as such. An interleaved array is copied by its own framework."""

    def __init__(self, settings: Settings, *others: Any) -> None:
        super().__init__(settings, *others)
        self._strided = Runner(settings, *others)  # A runner calls itself again, with what it was given.
        self._declared = dict(zip("AB", settings.operands, strict=True))
        if isinstance(settings.epilogue, LinearCombination):
            self._declared |= settings.epilogue.declared

    def run(self, inputs: Inputs) -> RunResult:
        result = self._strided.run(self._as_strided(inputs))
        self.latest = self._strided.latest
        if "D" in self._declared and (order := self._declared["D"].order) in INTERLEAVED:
            result.D = result._outputs = _interleaved(result.D, inputs.D, order)
        return result

    def function_call(self, inputs: Inputs) -> FunctionCall:
        return self._strided.function_call(self._as_strided(inputs))

    def _as_strided(self, inputs: Inputs) -> Inputs:
        if inputs.stream is not None and any(x.order in INTERLEAVED for x in self._declared.values()):
            raise ArgumentError(
                "stream was given to a plan with an interleaved layout, whose copies run on the framework's "
                "current stream; expected that stream to be made current instead"
            )
        arrays = {name: getattr(inputs, name) for name in self._declared if inputs.beta or name != "C"}
        for name, x in arrays.items():
            declared = self._declared[name]
            if x is not None and declared.nibbles:
                arrays[name] = _as_packed(x, name, declared)
            elif x is not None and declared.order in INTERLEAVED and len(layout_of(x, name)[1].shape) > 1:
                stored, axes = _runs(x, name, declared.order)
                arrays[name] = None if name == "D" else x.reshape(stored).swapaxes(*axes).reshape(x.shape)
        return inputs._replace(**arrays)


def _interleaved(result: Any, D: Any, order: Any) -> Any:
    """The result was allocated in D's place. It goes to D, if one was given."""
    stored, (one, other) = _runs(result, "D", order)
    stored[one], stored[other] = stored[other], stored[one]
    result = result.reshape(stored).swapaxes(one, other).reshape(result.shape)
    if D is None:
        return result
    if (D.shape, D.dtype) != (result.shape, result.dtype):
        raise ArgumentError(
            f"D has shape {tuple(D.shape)} and type {D.dtype}; "
            f"expected {tuple(result.shape)} and {result.dtype}"
        )
    D[...] = result
    return D


def _runs(x: Any, name: str, order: Any) -> tuple[list[int], tuple[int, int]]:
    """The shape of its memory, and the two axes to exchange to put that in the order of a matrix."""
    layout = layout_of(x, name)[1]
    *batch, rows, columns = layout.shape
    by_columns = order is LayoutType.ColumnMajorInterleaved32
    extent, across = (columns, rows) if by_columns else (rows, columns)
    if extent % RUN or order_of(layout) is LayoutType.ColumnMajor or not hasattr(x, "swapaxes"):
        raise ArgumentError(
            f"{name} is declared {order.name}, and has shape {layout.shape} and byte strides "
            f"{layout.strides}; expected a NumPy, CuPy or torch array in C order, with a multiple of {RUN} "
            f"{'columns' if by_columns else 'rows'}"
        )
    return [*batch, extent // RUN, across, RUN], (-3, -2) if by_columns else (-2, -1)


def _as_packed(x: Any, name: str, declared: Declared) -> Any:
    assert declared.nibbles
    if str(getattr(x, "dtype", "")) == declared.nibbles:  # That of ml_dtypes, with a byte for each element.
        return x.astype(declared.dtype.numpy)
    if isinstance(x, Encoded):
        return x
    order = declared.order or order_of(layout_of(x, name)[1])
    is_column_major = order is LayoutType.ColumnMajor if order else name == "B"
    return packed(x, declared.nibbles, -2 if is_column_major else -1)
