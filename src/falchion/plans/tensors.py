"""The types and layouts that a plan declares for its arrays, and those of real arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from falchion.arrays import READERS, Kind, Layout, reader_for
from falchion.core import dtypes
from falchion.core.dtypes import DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError, DeviceError
from falchion.core.tensor import VECTOR_BYTES, round_up
from falchion.fusion.shaping import integers
from falchion.ops.request import default_output_type
from falchion.plans.enums import DataType, LayoutType, optional

DATA_TYPES = {
    dtypes.F16: DataType.f16,
    dtypes.BF16: DataType.bf16,
    dtypes.F32: DataType.f32,
    dtypes.F64: DataType.f64,
    dtypes.I8: DataType.s8,
    dtypes.U8: DataType.u8,
    dtypes.I32: DataType.s32,
    dtypes.E4M3: DataType.e4m3,
    dtypes.E5M2: DataType.e5m2,
}
_DTYPES = {public: dtype for dtype, public in DATA_TYPES.items()} | {DataType.tf32: dtypes.F32}
# The type that their values are read as, and their name for `packed`.
_NIBBLES = {DataType.s4: (dtypes.I8, "int4"), DataType.u4: (dtypes.U8, "uint4")}
# What `args` may hold besides arrays.
NOT_ARRAYS = frozenset({type(None), bool, int, float})


def element_type(element: Any, argument: str) -> DType:
    if element is DataType.void:
        raise ArgumentTypeError(f"{argument} is DataType.void; expected a type, as only C can be left out")
    if isinstance(element, DataType) and element in _NIBBLES:
        raise ArgumentTypeError(f"{argument} is {element}, which only a Gemm's A and B can be")
    return _DTYPES[element] if isinstance(element, DataType) else as_dtype(element, argument)


def layout_of(array: Any, name: str, stream: int | None = None) -> tuple[Kind, Layout]:
    try:
        form = (READERS.get(type(array)) or reader_for(type(array)))(array, stream)[1]
    except DeviceError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError, KeyError) as error:
        raise ArgumentTypeError(
            f"{name}, of type {type(array).__name__}, cannot be read: {error}; expected an array"
        ) from error
    return form[0].framework(form), form[0].layout(form, name)


def order_of(layout: Layout) -> LayoutType | None:
    """None where the strides favour neither order, as those of a vector or a broadcast do."""
    if len(layout.shape) < 2 or min(layout.shape[-2:]) < 2 or 0 in layout.strides[-2:]:
        return None
    down, across = map(abs, layout.strides[-2:])
    return LayoutType.ColumnMajor if down < across else LayoutType.RowMajor


class Declared(NamedTuple):
    dtype: DType
    order: LayoutType | None = None  # None if either will do.
    nibbles: str | None = None  # If its bytes hold two values each.

    def stand_in(self, shape: Sequence[int], alignment: Any = None, argument: str = "") -> Layout:
        """A layout whose rows, or columns, are aligned to exactly `alignment` elements."""
        order, padded = list(range(len(shape))), list(shape)
        if self.order is LayoutType.ColumnMajor:
            order[-2:] = order[-2:][::-1]
        if alignment is not None:
            widest = VECTOR_BYTES // self.dtype.size
            if alignment not in [2**power for power in range(widest.bit_length())]:
                raise ArgumentError(
                    f"{argument} is {alignment!r}; "
                    f"expected a power of two up to {widest} for {self.dtype.numpy}"
                )
            padded[order[-1]] = round_up(shape[order[-1]], widest) + int(alignment) % widest
        return Layout.dense(self.dtype, padded, order=order)._replace(shape=tuple(shape))


def stand_ins(
    declared: Mapping[str, Declared],
    shapes: Mapping[str, Sequence[int]],
    alignments: Sequence[Any],
    real: Mapping[str, Layout],
) -> dict[str, Layout]:
    """For each declared array that has no real layout. C has D's shape, and D has C's alignment."""
    given = {name: (x, f"alignment_{name}") for name, x in zip("ABC", alignments, strict=True)}
    return {
        name: real.get(name) or x.stand_in(shapes.get(name, shapes["D"]), *given.get(name, given["C"]))
        for name, x in declared.items()
    }


def declare(
    arrays: Mapping[str, Any], elements: Mapping[str, Any], element: Any, takes_nibbles: bool = False
) -> dict[str, Declared]:
    """A, B, D and, unless it is void, C: from their own element types, the arrays, or the common type."""
    declared: dict[str, Declared] = {}
    for name in "ABDC":
        if name == "C" and elements[name] is DataType.void:
            continue
        given = element if elements[name] is None else elements[name]
        if takes_nibbles and name in "AB" and isinstance(given, DataType) and given in _NIBBLES:
            declared[name] = Declared(_NIBBLES[given][0], None, _NIBBLES[given][1])
            continue
        real = None if arrays[name] is None else layout_of(arrays[name], name)[1]
        if elements[name] is not None:
            dtype = element_type(elements[name], f"element_{name}")
            if real and real.dtype is not dtype:
                raise ArgumentTypeError(
                    f"{name} has type {real.dtype.numpy}; expected {dtype.numpy}, as element_{name} says"
                )
        elif real or not (element is None or (takes_nibbles and element in (DataType.s4, DataType.u4))):
            dtype = real.dtype if real else element_type(element, "element")
        elif name in "AB":
            raise ArgumentError(
                f"the type of {name} is not known; expected {name}, element_{name} or element"
            )
        elif name == "D":
            dtype = default_output_type(declared["A"].dtype, declared["B"].dtype)
        else:
            dtype = declared["D"].dtype
        declared[name] = Declared(dtype, order_of(real) if real else None)
    return declared


class Tensor:
    """Describes an array that need not exist: `tensor`'s type, shape and layout, or those given.

    `stride`, in elements, may take `layout_tag`'s place. `is_constant` is recorded and changes nothing:
    every number is a run-time value.
    """

    element: Any
    shape: tuple[int, ...]
    layout: LayoutType

    def __init__(
        self,
        tensor: Any = None,
        element: Any = None,
        shape: Sequence[int] | None = None,
        layout_tag: Any = None,
        is_constant: bool = False,
        *,
        stride: Sequence[int] | None = None,
    ) -> None:
        if isinstance(layout_tag, tuple | list):  # CUTLASS 4.2 has it in this position.
            layout_tag, stride = None, layout_tag
        if tensor is not None:
            if any(given is not None for given in (element, shape, layout_tag, stride)):
                raise ArgumentError("Tensor was given a tensor and a description; expected one or the other")
            if isinstance(tensor, Tensor):
                element, shape, layout_tag = tensor.element, tensor.shape, tensor.layout
            elif isinstance(tensor, float):
                element, shape = dtypes.F32, ()
            else:
                layout = layout_of(tensor, "tensor")[1]
                element, shape, layout_tag = layout.dtype, layout.shape, order_of(layout)
        if element is None or shape is None:
            raise ArgumentError("Tensor was given too little; expected a tensor, or an element and a shape")
        dtype = element_type(element, "element")
        self.element = DATA_TYPES.get(dtype, dtype.numpy)
        self.shape = integers(shape, "shape")
        if min(self.shape, default=0) < 0:
            raise ArgumentError(f"shape is {shape!r}; expected no negative extent")
        order = optional(LayoutType, layout_tag, "layout_tag")
        if stride is not None:
            if order or len(steps := integers(stride, "stride")) != len(self.shape):
                raise ArgumentError(f"stride is {stride!r}; expected one for each axis, and no layout_tag")
            order = order_of(Layout.dense(dtype, self.shape)._replace(strides=steps))
        self.layout = order or LayoutType.RowMajor
        dense = Declared(dtype, self.layout if len(self.shape) > 1 else None).stand_in(self.shape)
        self.stride = tuple([step // dtype.size for step in dense.strides] if stride is None else stride)
        self.is_constant = is_constant

    def __repr__(self) -> str:
        return f"Tensor(element={self.element}, shape={self.shape}, layout_tag={self.layout})"
