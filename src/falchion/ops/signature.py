"""Reads a call's arguments. Every call does this, so it makes only plain tuples and lists."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from falchion.arrays import READERS, Form, Loan, kind_of, read_many, reader_for
from falchion.core.environment import ENCODED
from falchion.core.errors import ArgumentError, ArgumentTypeError, DeviceError
from falchion.fusion import fingerprint
from falchion.ops.names import Names
from falchion.ops.operator import Operator
from falchion.ops.prologues import Hooks, names_of

device_variable = functools.partial(ENCODED.get, os.environ.encodekey("FALCHION_DEVICE"))
# Stands for the fingerprint of a function that has none.
RETRACE = object()
_NUMBERS = (float, int)
INT64 = range(-(2**63), 2**63)
FEW_ARRAYS = 8  # More than these are quicker to read together.


class Signature(NamedTuple):
    """Everything that a prepared call depends on. `read_call` makes it as a plain tuple."""

    operator: Operator
    out_dtype: Any
    precision: Any
    config: Any
    device: Any
    device_variable: bytes | str | None
    epilogue: object  # Its fingerprint.
    args: tuple[tuple[str, type | None], ...]  # Each name, with its type if it is a scalar's.
    out: tuple[bool, ...]  # Which results have been given an array.
    forms: tuple[Form, ...]  # Of the arrays by slot: the operands, then `args`, then `out`.


def array_names(operator: Operator, args: tuple[Any, ...], out: tuple[bool, ...], names: Names) -> list[str]:
    """What messages call the array in each slot."""
    return [
        *operator.operands,
        *(names.entry(key) for key, scalar_type in args if scalar_type is None),
        *(names.output(index, len(out)) for index, given in enumerate(out) if given),
    ]


def too_large(name: str, value: object) -> ArgumentError:
    return ArgumentError(f"{name} is {value}; expected an integer that fits in int64")


def read_call(
    operator: Operator,
    arrays: list[Any],
    out: Any,
    out_dtype: Any,
    epilogue: Any,
    args: Any,
    precision: Any,
    config: Any,
    device: Any,
    stream: int | None,
    readers: Mapping[type, Any] = READERS,
) -> tuple[tuple[Any, ...], list[int], list[Any], list[Loan]]:
    """Returns the signature, addresses, scalars and loans. Appends the other arrays to the operands."""
    scalars: list[Any] = []
    names = () if args is None else _read_args(args, arrays, scalars, epilogue)
    given: tuple[bool, ...] = ()
    if isinstance(out, tuple):
        present = []
        for array in out:
            present.append(array is not None)
            if array is not None:
                arrays.append(array)
        given = tuple(present)
    elif out is not None:
        given = (True,)
        arrays.append(out)

    pointers: list[int] = []
    forms: list[Form] = []
    loans = []
    if len(arrays) > FEW_ARRAYS:
        pointers, forms = read_many(arrays) or (pointers, forms)
    try:
        for array in () if pointers else arrays:
            read = readers.get(type(array)) or reader_for(type(array))
            pointer, form, loan = read(array, stream)
            pointers.append(pointer)
            forms.append(form)
            if loan is not None:
                loans.append(loan)
    except DeviceError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError, KeyError) as error:
        name = array_names(operator, names, given, names_of(epilogue))[len(pointers)]
        if framework := kind_of(array):
            framework.refuse_tracing(name)  # The likely cause: a tracer's arrays have no memory.
        kind = ArgumentError if isinstance(error, ValueError) else ArgumentTypeError
        raise kind(
            f"{name}, of type {type(array).__name__}, cannot be read: {error}; expected a dense array of "
            "NumPy, PyTorch, CuPy or JAX, or one with DLPack or the CUDA array interface"
        ) from error

    if epilogue is not None:
        epilogue = functions_key(epilogue)
    variable = device_variable()
    signature = operator, out_dtype, precision, config, device, variable, epilogue, names, given, (*forms,)
    return signature, pointers, scalars, loans


def functions_key(functions: Any) -> object:
    """What stands in a signature for an epilogue, or for `Hooks`."""
    key = functions.fingerprint() if type(functions) is Hooks else fingerprint(functions)
    return RETRACE if key is None else key


def _read_args(args: Any, arrays: list[Any], scalars: list[Any], functions: Any) -> tuple[Any, ...]:
    if type(args) is not dict and not isinstance(args, Mapping):
        raise ArgumentTypeError(f"args is of type {type(args).__name__}; expected a dict of names to values")
    names: list[tuple[str, type | None]] = []
    for name, value in args.items():
        if type(value) is float:  # The usual scalar, at a third of the cost.
            scalars.append(value)
            names.append((name, float))
            continue
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, _NUMBERS):
            arrays.append(value)
            names.append((name, None))
            continue
        scalar_type = float if isinstance(value, float) else bool if isinstance(value, bool) else int
        if scalar_type is int and not INT64.start <= value < INT64.stop:
            raise too_large(names_of(functions).entry(name), value)
        scalars.append(value)
        names.append((name, scalar_type))
    return tuple(names)
