"""Makes Inductor's generated code launch a prepared call, with no dispatcher and no signature between."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V

from falchion.arrays.base import LOW_BITS
from falchion.devices.cuda.context import LEGACY_STREAM
from falchion.ops.dispatch import find_call
from falchion.torch.registry import define
from falchion.torch.stored_calls import SCHEMA, run_fused, site_of

# `FUSED` under another name, so that only graphs whose cache key covers our source refer to this module.
DIRECT = define(f"direct{SCHEMA}", run_fused)
_address = torch.Tensor.data_ptr


class GraphCall:
    """Stands in generated code for the calls that have the same text, types and layouts.

    The graph fixes all but the addresses, and the sizes of the tensors at the positions `dynamic`.
    """

    def __init__(self, call: str, bools: int, ints: int, dynamic: Sequence[int], has_setting: bool) -> None:
        self._site, self._counts = site_of(call), (bools, ints)
        self._dynamic, self._has_setting = dynamic, has_setting

    def __call__(self, tensors: list[Any], scalars: list[Any], shape: tuple[int, ...]) -> list[Any]:
        pointers = [*map(_address, tensors)]
        # A gradient of lazy zeros has no address.
        key: tuple[Any, ...] = (self, shape, *[p & LOW_BITS if p else None for p in pointers])
        for position in self._dynamic:
            key += tensors[position].shape, tensors[position].stride()
        if self._has_setting:
            key += (self._site.setting(tensors[0]),)
        if call := find_call(key):
            results: list[Any] = []
            stream = call.current_stream(call.gpu) if call.current_stream else LEGACY_STREAM
            call.queue(results, pointers, scalars, stream)
            return results
        return self._site.prepare(key, pointers, tensors, (shape, *self._counts), scalars)


class _DirectKernel(ir.FallbackKernel):
    def codegen(self, wrapper: Any) -> None:
        tensors, bools, ints, floats, shape, call = self.unflatten_args(self.inputs, self.constant_args)[0]
        layouts = [(x.get_device(), x.get_dtype(), x.get_size(), x.get_stride()) for x in tensors]
        dynamic = [
            i for i, x in enumerate(layouts) if any(getattr(s, "free_symbols", 0) for s in (*x[2], *x[3]))
        ]
        has_setting = layouts[0][0].type != "cuda" or layouts[0][1] is torch.float32
        definition = f"GraphCall({call!r}, {len(bools)}, {len(ints)}, {dynamic}, {has_setting})"
        name = f"falchion_{hashlib.sha256(f'{definition}{layouts}'.encode()).hexdigest()[:12]}"
        if f"{name} = " not in wrapper.header.getvalue():
            wrapper.header.writelines([f"from {__name__} import GraphCall", f"{name} = {definition}"])

        def listed(values: Sequence[Any]) -> str:
            return "".join(f"{wrapper.val_to_arg_str(value)}, " for value in values)

        references = ", ".join(x.codegen_reference() for x in tensors)
        self.python_kernel_name = name
        self._arguments = [f"[{references}]", f"[{listed([*bools, *ints, *floats])}]", f"({listed(shape)})"]
        super().codegen(wrapper)

    def codegen_args(self) -> list[str]:
        return self._arguments


@register_lowering(DIRECT, type_promotion_kind=None)
def _lower(*args: Any, **keywords: Any) -> Any:
    if V.graph.cpp_wrapper or getattr(config, "fx_wrapper", False):  # These have no Python to put it in.
        return fallback_handler(DIRECT, add_to_fallback_set=False)(*args, **keywords)
    return [ir.TensorBox.create(result) for result in _DirectKernel.create(DIRECT, *args, **keywords)]  # type: ignore[attr-defined]
