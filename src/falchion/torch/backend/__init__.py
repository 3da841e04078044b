"""`torch.compile(model, backend="falchion")`: Inductor, with GEMMs and their epilogues taken out."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch

from falchion.core.errors import ArgumentError
from falchion.torch.backend.options import Options
from falchion.torch.backend.report import fusion_report

__all__ = ["compile_graph", "fusion_report"]


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's, but for the options that start with `falchion.`."""
    # Importing Inductor takes a second, which those who only use the operators are spared.
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx

    from falchion.torch.backend.inlining import inline_operators
    from falchion.torch.backend.losses import join_losses
    from falchion.torch.backend.offload import takes_untimed
    from falchion.torch.backend.rewrite import FuseEpilogues, RewriteJoint
    from falchion.torch.backend.widening import widen_activations

    given = {name.replace("-", "_"): setting for name, setting in (options or {}).items()}
    ours = Options.taken_from(given)
    settings = {
        # It pads operands for cuBLAS's sake, and times cuBLAS to decide.
        "shape_padding": ours.offload == "never",
        **list_mode_options(mode or "default"),
        **given,
        "post_grad_custom_pre_pass": FuseEpilogues(ours),
    }
    if ours.offload != "never":
        # It pastes a call's text into C++ unescaped, and misreads a list of one result.
        if settings.get("cpp_wrapper", config.cpp_wrapper):
            raise ArgumentError(
                "Inductor's cpp_wrapper cannot call Falchion's kernels; expected it to be off"
            )
        inline_operators(graph)
        settings.setdefault("joint_custom_pre_pass", config.joint_custom_pre_pass or RewriteJoint(ours))
    decompositions = None
    if ours.batch_invariant:
        # Under this tuning, Inductor's patterns make some GEMMs into sums by its own table, not ours.
        settings["coordinate_descent_tuning"] = False
        with config.patch(settings):
            decompositions = _KeepingGemms()
    wrapped = join_losses(graph, partial(takes_untimed, ours))
    if ours.offload != "never" and not settings.get(
        "emulate_precision_casts", config.emulate_precision_casts
    ):
        widen_activations(graph)
    return wrapped(compile_fx(graph, example_inputs, config_patches=settings, decompositions=decompositions))


class _KeepingGemms(dict[Any, Any]):
    """Inductor's decompositions, without those that make a GEMM of one row a multiplication and a sum."""

    def __init__(self) -> None:
        from torch._inductor.decomposition import select_decomp_table

        gemms = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default
        super().__init__({op: rule for op, rule in select_decomp_table().items() if op not in gemms})

    def __reduce__(self) -> tuple[Any, ...]:
        """PyTorch pickles it into a cache key, and would skip the cache for rules that cannot be pickled."""
        return _KeepingGemms, ()


# PyTorch registers an entry point itself, and refuses a name that it has already.
if "falchion" not in entry_points(group="torch_dynamo_backends").names:
    torch._dynamo.register_backend(compile_graph, name="falchion")
