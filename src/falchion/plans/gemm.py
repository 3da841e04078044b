"""The plan for a GEMM."""

from typing import Any

from falchion.arrays import Layout
from falchion.core.errors import ArgumentError
from falchion.ops.gemm import MATMUL
from falchion.ops.operator import Operator
from falchion.plans.base import OperationBase
from falchion.plans.calls import Settings
from falchion.plans.enums import INTERLEAVED, DataType, LayoutType, Swizzle, optional
from falchion.plans.operation import PlanOperation, RunResult
from falchion.plans.plan import NATURAL, Alignments
from falchion.plans.storage import StorageRunner
from falchion.plans.tensors import declare, layout_of, stand_ins
from falchion.plans.visitor import Visitor
from falchion.tuner.trials import Tuning

# Without arrays, the kernel is chosen for a GEMM that is large enough to fill any GPU.
TYPICAL_EXTENT = 4096


class Gemm(OperationBase):
    """`D = activation(alpha * A @ B + beta * C)`, batched over leading axes.

    A, B, C, D, alpha and beta are `run`'s defaults. Each array's type is that of its `element_*`, else of the
    array given here, else `element`; its layout is found likewise, and D has C's. `cc` is the GPU to build
    for, and `kernel_cc` the newest kernel family to use.
    """

    _kind = "gemm"
    _rules: Operator = MATMUL

    _swizzles = tuple(swizzle for swizzle in Swizzle if "Dgrad" not in swizzle.name)

    def __init__(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        element_accumulator: Any = None,
        element: Any = None,
        layout: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        layout_A: Any = None,
        layout_B: Any = None,
        layout_C: Any = None,
        cc: int | None = None,
        kernel_cc: int | None = None,
    ) -> None:
        common = _read_layout(layout, "layout")
        orders = {"A": layout_A, "B": layout_B, "C": layout_C}
        orders = {name: _read_layout(order, f"layout_{name}") for name, order in orders.items()}
        orders["D"] = orders["C"]
        elements = {"A": element_A, "B": element_B, "C": element_C, "D": element_D}
        declared = declare({"A": A, "B": B, "C": C, "D": D}, elements, element, self._kind == "gemm")
        for name, x in declared.items():
            order = orders[name] or (common if common in INTERLEAVED else x.order or common)
            if order in INTERLEAVED and (self._kind != "gemm" or x.nibbles):
                raise ArgumentError(f"{name} is {order}; expected that in a Gemm only, and not with 4 bits")
            declared[name] = x._replace(order=order)
            if x.nibbles or order in INTERLEAVED:
                self._runner_type = StorageRunner
        super().__init__(
            self._rules,
            declared,
            (A, B, C, D),
            alpha=alpha,
            beta=beta,
            element_accumulator=element_accumulator,
            tf32=all((element if x is None else x) is DataType.tf32 for x in (element_A, element_B)),
            cc=cc,
            kernel_cc=kernel_cc,
        )

    def _adopt(self, settings: Settings) -> None:
        if isinstance(settings.epilogue, Visitor) and self._declared["D"].order in INTERLEAVED:
            raise ArgumentError("layout_C is interleaved; expected no epilogue_visitor with that")
        super()._adopt(settings)

    def _typical_layouts(self, alignments: Alignments, shape: tuple[int, ...] | None) -> dict[str, Layout]:
        arrays = {"A": self.A, "B": self.B, "C": self.C, "D": self.D}
        real = {}
        if (
            self.A is not None
            and self.B is not None
            and shape is None
            and alignments == NATURAL
            and self._runner_type is not StorageRunner
        ):
            real = {
                name: layout_of(x, name)[1]._replace(gpu=None) for name, x in arrays.items() if x is not None
            }
            shape = MATMUL.describe(*(real[name].tensor(0).shape_only() for name in "AB"))[1]
        shape = (TYPICAL_EXTENT, TYPICAL_EXTENT) if shape is None else shape
        shapes = {"A": (*shape[:-1], TYPICAL_EXTENT), "B": (*shape[:-2], TYPICAL_EXTENT, *shape[-1:])}
        return stand_ins(self._declared, shapes | {"D": shape}, alignments, real)

    def construct(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
    ) -> PlanOperation:
        """The kernel for arrays like the declared ones, not compiled. Alignments are in elements."""
        return self._construct(tile_description, (alignment_A, alignment_B, alignment_C))

    def compile(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
        print_module: bool = False,
    ) -> PlanOperation:
        """Compiles what `construct` describes. The plan keeps the tile, and the result as `operation`.

        Prologues are left out, so a plan that has one builds its kernels at the first run.
        """
        return self._compile(tile_description, (alignment_A, alignment_B, alignment_C), print_module)

    def run(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        sync: bool = True,
        print_module: bool = False,
        visitor_args: Any = None,
        stream: Any = None,
    ) -> RunResult:
        """C counts only if beta is not 0, and D is allocated if missing: see the result's `D`.

        With `sync=False` a run on GPU arrays returns once it is queued, and the result's `sync()` waits.
        """
        inputs = self._inputs(A, B, C, D, alpha, beta, visitor_args, stream)
        return self._run(self._current(), inputs, sync, print_module)

    def tune(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        *,
        visitor_args: Any = None,
        **how: Any,
    ) -> Tuning:
        """Tunes what `run` would do, and writes no array. `how` is the options of `falchion.tune`."""
        return self._tune(self._current(), (A, B, C, D, alpha, beta, visitor_args), how)


def _read_layout(value: Any, argument: str) -> LayoutType | None:
    order = optional(LayoutType, value, argument)
    if order is LayoutType.TensorNHWC:
        raise ArgumentError(
            f"{argument} is {order}, which is for convolutions; expected RowMajor or ColumnMajor"
        )
    return order
