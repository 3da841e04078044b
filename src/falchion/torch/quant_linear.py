"""`QuantLinear`, a layer with quantised weights, and `quantize_`, which puts it into a model."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from falchion.arrays.encoded import Encoded, as_bytes, packed
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.core.quantisation import Format, format_of
from falchion.ops.composite import split_operands
from falchion.ops.scaled import Scaled, scaled
from falchion.torch import checkpoints
from falchion.torch.activations import check_activation, forward_recipe
from falchion.torch.checks import check_device, check_linear_shapes
from falchion.torch.fake import Invocation
from falchion.torch.functional import linear
from falchion.torch.modules import Linear, has_hooks
from falchion.torch.quantisation_ops import QUANTIZE
from falchion.torch.registry import is_watched
from falchion.torch.sites import CallSite

# Of the state dict. Its `format` is this, a position in KINDS, the block's extents and the inputs' count.
VERSION = 1
KINDS = ("int4", "uint4", "e2m1", "int8", "uint8", "e4m3", "e5m2")
_BYTE_TYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_NO_TENSOR = (
    "a QuantLinear's weight, which is not a tensor; expected weight.dequantize(), or a layer that "
    "quantize_(..., skip=...) has kept"
)


class QuantisedWeight(Scaled):
    """What other code finds in place of a weight tensor. It has a device and a type, and is read-only."""

    @property
    def device(self) -> Any:
        return self.scales.device

    @property
    def dtype(self) -> Any:
        return self.scales.dtype if self.scales.is_floating_point() else torch.bfloat16

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        """This also keeps PyTorch's transformer layers from the path on which they read weights directly."""
        raise ArgumentTypeError(f"a PyTorch function was given {_NO_TENSOR}")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} was asked of {_NO_TENSOR}")


def _weight(values: Tensor, scales: Tensor, zeros: Any, kind: str, block: tuple[int, ...]) -> Scaled:
    dtype = _BYTE_TYPES.get(kind)
    return QuantisedWeight(
        packed(values, kind, 1) if dtype is None else values.view(dtype), scales, block, zeros
    )


def _is_plain_inference(x: Tensor, *others: Any) -> bool:
    if is_watched((x, *others)) or not isinstance(x, Tensor) or x.is_meta or x.itemsize == 1:
        return False
    wants_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(x, *others)
    return not (wants_gradient or torch._C._is_any_autocast_enabled())


@CallSite
def _inference(x: Tensor, values: Tensor, bias: Any, scales: Tensor, zeros: Any, *how: Any) -> Invocation:
    """What `linear` would call, in a fraction of its host time, which bounds eager decoding."""
    kind, block, activation = how
    weight = _weight(values, scales, zeros, kind, block)
    check_device(x, values, ("x", "weight"))
    check_linear_shapes(x.shape, weight, bias)
    operands = [x, weight.mT]
    args = split_operands(operands, {} if bias is None else {"bias": bias})
    return Invocation(
        "matmul", *operands, epilogue=forward_recipe(bias is not None, activation, False), args=args
    )


class QuantLinear(nn.Linear):
    """`x @ weight.T + bias` for a scaled operand of (outputs, inputs). Gradients reach x, but not the weight.

    It derives from `nn.Linear` so that adapters, such as PEFT's, find it. Column i of the weight meets
    `x[..., order[i]]`, or zero where that is past the end.
    """

    qweight: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def __init__(
        self,
        weight: Scaled,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        order: Tensor | None = None,
        in_features: int | None = None,
    ) -> None:
        nn.Module.__init__(self)
        check_activation(activation)
        self.kind, values = _stored(weight)
        self.out_features, self.in_features = weight.shape[0], in_features or weight.shape[1]
        self.block, self.activation = weight.block, activation
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != (self.out_features,)):
            raise ArgumentError(
                f"bias is {getattr(bias, 'shape', type(bias))}; expected {(self.out_features,)}"
            )
        # The values are kept as bytes, which `.to(dtype)` leaves alone.
        parts = {"qweight": values, "scales": as_bytes(weight.scales), "zeros": weight.zeros, "order": order}
        for name, x in parts.items():
            self.register_buffer(name, None if x is None else x.detach().contiguous())
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone(), False))

    @classmethod
    def from_linear(cls, layer: nn.Linear, dtype: Any = "int4", group: int | None = 128) -> "QuantLinear":
        """Rounds to nearest, as `fl.quantize` does, with a scale for each `group` inputs, or for all."""
        if not isinstance(layer, nn.Linear) or isinstance(layer, QuantLinear):
            raise ArgumentTypeError(f"layer is a {type(layer).__name__}; expected a torch.nn.Linear")
        _check_no_hooks("layer", layer)
        weight, order, form = layer.weight.detach(), None, _checked_format(dtype, group)
        if layer.in_features % form.packing:
            weight = functional.pad(weight, (0, 1))
            order = torch.arange(weight.shape[1], device=weight.device)
        block = 1, weight.shape[1] if group in (None, -1) else group
        values, scales, *zeros = QUANTIZE(weight, form.name, block)  # The operator also takes meta tensors.
        return cls(
            scaled(packed(values, form.name, 1) if form.packing == 2 else values, scales, block, *zeros),
            layer.bias,
            activation=layer.activation if isinstance(layer, Linear) else None,
            order=order,
            in_features=layer.in_features,
        )

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        checkpoint_format: str = "gptq",
    ) -> "QuantLinear":
        """From a 4-bit GPTQ layer. `checkpoint_format` is as its config says: "gptq" or "gptq_v2"."""
        checkpoints.check_tensors(qweight, qzeros, scales)
        if (version := str(checkpoint_format).lower()) not in ("gptq", "gptq_v2"):
            raise ArgumentError(f'checkpoint_format is {checkpoint_format!r}; expected "gptq" or "gptq_v2"')
        if qweight.shape[1] != scales.shape[1]:
            raise ArgumentError(
                f"qweight has shape {tuple(qweight.shape)}; expected GPTQ's (inputs / 8, {scales.shape[1]})"
            )
        values, groups = checkpoints.nibbles(qweight.T), len(scales)
        zeros = checkpoints.nibbles(qzeros) + (version == "gptq") & 15  # The first format stores one less.
        if g_idx is None:
            order, group = None, checkpoints.implied_group(values.shape[1], groups)
        else:
            order, group = checkpoints.sorted_by_group(g_idx, values.shape[1], groups)
        return cls._from_nibbles(values, scales, zeros, group, bias, order)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> "QuantLinear":
        """From a 4-bit AWQ layer of the usual version, "gemm"."""
        checkpoints.check_tensors(qweight, qzeros, scales)
        if qweight.shape[1] != qzeros.shape[1] or len(qweight) % math.lcm(2, len(scales)):
            raise ArgumentError(
                f"qweight has shape {tuple(qweight.shape)}; expected AWQ's (inputs, {qzeros.shape[1]}), "
                f"with an even number of inputs in {len(scales)} equal groups"
            )
        values, zeros = map(checkpoints.awq_nibbles, (qweight, qzeros))
        return cls._from_nibbles(values.T, scales, zeros, len(qweight) // len(scales), bias)

    @classmethod
    def _from_nibbles(
        cls, values: Tensor, scales: Tensor, zeros: Tensor, group: int, bias: Any, order: Any = None
    ) -> "QuantLinear":
        inputs, order = values.shape[1], None if order is None else order.to(values.device)
        values = _in_order(values, order)
        pairs = packed(values[:, 0::2] | values[:, 1::2] << 4, "uint4", 1)
        return cls(
            scaled(pairs, scales.T.clone(), (1, group), zeros.T), bias, order=order, in_features=inputs
        )

    @property
    def weight(self) -> Scaled:  # type: ignore[override]
        """The scaled operand, with its columns in `order`."""
        return _weight(self.qweight, self.scales, self.zeros, self.kind, self.block)

    def forward(self, input: Tensor) -> Any:
        if (order := self.order) is not None and input.shape[-1:] != (self.in_features,):
            raise ArgumentError(f"x has shape {tuple(input.shape)}; expected (..., {self.in_features})")
        x, bias, scales = _in_order(input, order), self.bias, self.scales
        if is_dynamo_compiling() or not _is_plain_inference(x, bias, scales):
            return linear(x, self.weight, bias, self.activation)
        return _inference(
            (x, self.qweight, bias, scales, self.zeros), self.kind, self.block, self.activation
        )[0]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """fp8's scales keep their type, since most are too small for f16."""
        dtype = self.scales.dtype if self.kind in ("e4m3", "e5m2") else None
        self.scales = self.scales.view(torch.uint8) if dtype else self.scales
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self.scales = self.scales.view(dtype) if dtype else self.scales

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dtype={self.kind}, block={self.block}, activation={self.activation}"

    def _format(self) -> list[int]:
        return [VERSION, KINDS.index(self.kind), *self.block, self.in_features]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}format"] = torch.tensor(self._format(), device=self.qweight.device)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        """Bytes of another format would load without complaint, so the format is checked first."""
        found = state.pop(f"{prefix}format", None)
        if f"{prefix}qweight" in state:
            stored = None if found is None else found.tolist()
            if stored != self._format():
                raise ArgumentError(
                    f"{prefix}format is {stored}; expected {self._format()}: version {VERSION}, "
                    f"{self.kind!r} in {KINDS}, the block {self.block} and the number of inputs"
                )
            order = state.get(f"{prefix}order")  # Only the checkpoint knows whether its inputs are reordered.
            self.order = None if order is None else torch.empty_like(order, device=self.qweight.device)
        super()._load_from_state_dict(state, prefix, *others)


def _stored(weight: Any) -> tuple[str, Tensor]:
    """Its kind, and its values as bytes."""
    if not isinstance(weight, Scaled) or not isinstance(weight.scales, Tensor) or len(weight.shape) != 2:
        raise ArgumentTypeError(
            f"weight is {weight!r:.80}; expected a matrix from fl.scaled or fl.quantize, made of tensors"
        )
    values = weight.values
    if isinstance(values, Encoded):
        note, values = values.note, values.array
        if not note.nibbles or note.axes[0] % 2 == note.is_transposed:
            raise ArgumentError("weight is not packed along its inputs; expected fl.packed(..., axis=1)")
        return note.nibbles, (values.T if note.is_transposed else values).view(torch.uint8)
    for kind, dtype in _BYTE_TYPES.items():
        if values.dtype is dtype:
            return kind, values.view(torch.uint8)
    raise ArgumentTypeError(f"weight.values has type {values.dtype}; expected fp8, int8, uint8 or fl.packed")


def _in_order(x: Tensor, order: Tensor | None) -> Tensor:
    if order is None:
        return x
    return (x if len(order) == x.shape[-1] else functional.pad(x, (0, 1))).index_select(-1, order)


def _checked_format(dtype: Any, group: Any) -> Format:
    form = format_of(dtype)
    if group not in (None, -1) and (type(group) is not int or group < 1 or group % form.packing):
        raise ArgumentError(f"group is {group!r}; expected a positive multiple of {form.packing}, or None")
    if group is not None and group > MAX_EXTENT:
        raise ArgumentError(f"group is {group}; expected at most {MAX_EXTENT}, or None")
    return form


def _check_no_hooks(name: str, layer: nn.Module) -> None:
    if has_hooks(layer):
        raise ArgumentError(
            f"{name} has a hook or a patched forward, which its replacement would lack; "
            "expected it to be removed first, or the layer to be skipped"
        )


def quantize_(
    model: nn.Module, dtype: Any = "int4", group: int | None = 128, *, skip: str | Sequence[str] = ()
) -> nn.Module:
    """Replaces the model's `nn.Linear` and `fl.torch.Linear` layers by `QuantLinear`, and returns it.

    It keeps LoRA adapters, those whose weight is tied to another kind of module, such as an embedding, and
    those whose name, or the end of it, matches a pattern in `skip`, such as "lm_head" or "layers.0.*".
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise ArgumentTypeError(
            f"model is a {type(model).__name__}; expected a module that holds layers, or use from_linear"
        )
    _checked_format(dtype, group)
    modules, kinds = dict(model.named_modules(remove_duplicate=False)), (nn.Linear, Linear)
    tied = {
        id(x) for module in model.modules() if type(module) not in kinds for x in module.parameters(False)
    }
    names = [name for name, x in modules.items() if type(x) in kinds and id(x.weight) not in tied]
    names = [name for name in names if ".lora_" not in f".{name}"]
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matches := [x for x in modules if fnmatchcase(x, pattern) or fnmatchcase(x, f"*.{pattern}")]):
            raise ArgumentError(f"skip has {pattern!r}; expected a pattern that matches a module's name")
        names = [name for name in names if not any(f"{name}.".startswith(f"{x}.") for x in matches)]
    for name in names:
        _check_no_hooks(name, modules[name])
    if not names:
        logging.getLogger("falchion").warning(
            "quantize_ found no nn.Linear to replace in %s", type(model).__name__
        )
    del modules  # Each layer's memory is freed as it is replaced.
    uses, made = Counter(id(model.get_submodule(name)) for name in names), dict[nn.Module, QuantLinear]()
    for name in names:
        if isinstance(layer := model.get_submodule(name), QuantLinear):  # Its parent is shared.
            continue
        quantised = made.get(layer) or QuantLinear.from_linear(layer, dtype, group).train(layer.training)  # type: ignore[arg-type]
        if uses[id(layer)] > 1:
            made[layer] = quantised
        model.set_submodule(name, quantised)
    return model
