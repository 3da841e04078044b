"""The primitive that runs any call. XLA hands its buffers and its stream to a Python callback."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from falchion.arrays import Layout, dlpack
from falchion.arrays.base import LOW_BITS
from falchion.arrays.encoded import swapped
from falchion.core.dtypes import as_dtype
from falchion.core.tensor import round_up
from falchion.devices import host_device_name
from falchion.ops.arguments import Arguments, read_arguments
from falchion.ops.dispatch import MAX_PREPARED_CALLS, prepared_call
from falchion.ops.operator import Operator

_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Call:
    """All that is constant about a call. Its arrays are the operands, any offsets, and then `names`."""

    operator: Operator
    epilogue: Any = None  # A `Recipe`, or a gradient's `Pretraced`.
    names: tuple[str, ...] = ()
    scalars: tuple[tuple[str, str, Any], ...] = ()  # With their reprs, since 1 == 1.0 and 0.0 == -0.0.
    precision: str | None = None
    # Which operands are read with their last two axes exchanged. XLA would copy them to transpose them.
    transposed: tuple[bool, bool] = (False, False)
    host_device: str = field(default_factory=host_device_name)

    def __repr__(self) -> str:
        return self.operator.name

    def layouts(self, arrays: Sequence[Any], gpu: int | None = None) -> list[Layout]:
        """Of the arrays as the kernel reads them, and of any results that follow."""
        names = [*self.operator.operands, *[f"args[{name!r}]" for name in self.names]]
        names += ["a result"] * (len(arrays) - len(names))
        pairs = zip(arrays, names, strict=True)
        layouts = [Layout.dense(as_dtype(x.dtype, name), x.shape, gpu) for x, name in pairs]
        for side, x in enumerate(layouts[:2]):
            if self.transposed[side]:
                layouts[side] = x._replace(shape=swapped(x.shape), strides=swapped(x.strides))
        return layouts

    def read(self, layouts: Sequence[Layout]) -> Arguments:
        first, last = len(self.operator.operands), len(self.operator.operands) + len(self.names)
        args = dict(zip(self.names, layouts[first:last], strict=True))
        args |= {name: value for name, _, value in self.scalars}
        device = self.host_device if layouts[0].gpu is None else "cuda"
        keywords = {"epilogue": self.epilogue, "args": args, "precision": self.precision, "device": device}
        return read_arguments(
            self.operator, tuple(layouts[:first]), keywords | {"out": tuple(layouts[last:])}
        )

    def __call__(self, *arrays: Any) -> list[Any]:
        return list(CALL.bind(*arrays, call=self))


def like(array: Any, shape: Sequence[int], dtype: Any) -> Any:
    """An abstract value that varies over the same axes of a `shard_map` as `array` does."""
    sharding = array.sharding.update(spec=jax.sharding.PartitionSpec())
    return array.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def _results(*arrays: Any, call: Call) -> list[Any]:
    """Without `jax_enable_x64`, a 64-bit result is stored in 32 bits, as JAX's own are."""
    results = call.read(call.layouts(arrays)).request().results
    return [like(arrays[0], x.shape, jax.dtypes.canonicalize_dtype(x.dtype.numpy)) for x in results]


class _Callback:
    """Keeps the call as it is prepared for each device, and for each misalignment of its buffers."""

    def __init__(self, call: Call, arrays: Sequence[Any]) -> None:
        self._call, self._arrays = call, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        self.prepared = functools.cache(self._prepare)

    def _prepare(self, gpu: int | None, misalignments: tuple[int, ...]) -> tuple[Any, list[Any]]:
        pairs = zip(self._call.layouts(self._arrays, gpu), misalignments, strict=True)
        given = self._call.read([x._replace(misalignment=low) for x, low in pairs])
        return prepared_call(given.signature, given.functions), given.scalars

    def __call__(self, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        *pointers, workspace = [dlpack.address_of(x.__dlpack__()) for x in (*inputs, *outputs)]
        kind, number = outputs[-1].__dlpack_device__()
        gpu, stream = (number, context.stream) if kind == dlpack.CUDA else (None, 0)
        prepared, scalars = self.prepared(gpu, tuple([pointer & LOW_BITS for pointer in pointers]))
        if prepared.workspace_bytes + _WORKSPACE_ALIGNMENT <= outputs[-1].shape[0]:
            prepared.run([*pointers, round_up(workspace, _WORKSPACE_ALIGNMENT)], scalars, stream)
        else:  # It is not the device that the call was lowered for.
            prepared.queue([], pointers, scalars, stream)


def _lowered(platform: str, *arrays: Any, call: Call) -> list[Any]:
    """Compiles the kernels. XLA allocates their workspace as one more result, which a CUDA graph needs."""
    results = _results(*map(jax.typeof, arrays), call=call)
    callback = _Callback(call, [*arrays, *results])
    gpu = jax.local_devices(backend=platform)[0].local_hardware_id if platform == "cuda" else None
    prepared, _ = callback.prepared(gpu, (0,) * (len(arrays) + len(results)))
    workspace = jax.ShapeDtypeStruct((prepared.workspace_bytes + _WORKSPACE_ALIGNMENT,), "uint8")
    return list(
        buffer_callback(callback, [*results, workspace], command_buffer_compatible=True)(*arrays)[:-1]
    )


@functools.lru_cache(maxsize=MAX_PREPARED_CALLS)
def _compiled(call: Call) -> Any:
    return jax.jit(call.__call__)


def _run_eagerly(*arrays: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call)(*arrays)


CALL = Primitive("falchion")
CALL.multiple_results = True
CALL.def_impl(_run_eagerly)
CALL.def_abstract_eval(_results)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(CALL, mlir.lower_fun(functools.partial(_lowered, _platform)), _platform)
