"""`moe` as an experts implementation of the transformers library, which this module does not import."""

from typing import Any

from torch import Tensor

from falchion.core.errors import ArgumentError
from falchion.torch.experts import moe

# By the name of the module's `act_fn`: a function, or a class from transformers' table of activations.
_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "relu")},
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


def transformers_experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """To register in transformers' `ALL_EXPERTS_FUNCTIONS`. `self` is the module of a layer's experts."""
    function = getattr(self, "act_fn", None)
    activation = getattr(function, "__name__", type(function).__name__)
    unsupported = {
        "no gates": not self.has_gate,
        "biases": self.has_bias,
        "interleaved gates": not getattr(self, "is_concatenated", True),
        "a norm after each expert": getattr(self, "has_post_expert_norm", False),
        "a gating function of its own": self._apply_gate.__name__ != "_default_apply_gate",
        f"the activation {activation}": activation not in _ACTIVATIONS,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ArgumentError(
                f"{type(self).__name__} has {feature}, which fl.torch.moe lacks; expected gated experts "
                "such as Mixtral's, Qwen's or DeepSeek's, or another experts_implementation"
            )
    matrices = [w.mT if self.is_transposed else w for w in (self.gate_up_proj, self.down_proj)]
    y = moe(hidden_states, matrices[0], matrices[1], top_k_index, top_k_weights, _ACTIVATIONS[activation])
    return y.to(hidden_states.dtype)
