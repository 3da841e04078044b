"""`torch.compile(model, backend="falchion")`: Inductor, with GEMMs and their epilogues taken out."""

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch

from falchion.torch.backend.report import fusion_report

__all__ = ["compile_graph", "fusion_report"]


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's."""
    # Importing Inductor takes a second, which those who only use the operators are spared.
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    from falchion.torch.backend.rewrite import FuseEpilogues

    settings = {
        "shape_padding": False,  # It would pad operands for cuBLAS's sake, and time cuBLAS to decide.
        **list_mode_options(mode or "default"),
        **{name.replace("-", "_"): setting for name, setting in (options or {}).items()},
        "post_grad_custom_pre_pass": FuseEpilogues(),
    }
    return compile_fx(graph, example_inputs, config_patches=settings)


# PyTorch registers an entry point itself, and refuses a name that it has already.
if "falchion" not in entry_points(group="torch_dynamo_backends").names:
    torch._dynamo.register_backend(compile_graph, name="falchion")
