"""Batch invariance: with `Config(split_k=1, stream_k=False)`, a row's bits do not depend on M.

All of a family's kernels then add up K in the same order, whatever their tile, cluster and schedule. This
file has the few choices that still change a rounding, which the ranking must not let M decide.
"""

from collections.abc import Sequence

from falchion.codegen.kernel import Kernel
from falchion.codegen.staging import choose_chunk_columns
from falchion.core.config import Config
from falchion.fusion.operations import REDUCERS
from falchion.lowering.traits import Access, Traits


def is_invariant(wanted: Config) -> bool:
    return wanted.split_k == 1 and wanted.stream_k is False


def _has_row_sums(traits: Traits, swap: bool | None = False) -> bool:
    """Those are added up chunk by chunk."""
    m, n = (-1, -2) if swap else (-2, -1)
    sums = [x.axes for x in traits.epilogue.results if x.reduction and not REDUCERS[x.reduction].selects]
    return traits.epilogue.has_short_reduction or any(n in axes and m not in axes for axes in sums)


def depends_on_swap(traits: Traits, swap: bool | None = False) -> bool:
    """3xTF32 would add its two small terms in the other order."""
    return traits.precision == "3xtf32" or _has_row_sums(traits, swap)


def rounding_of(kernel: Kernel) -> tuple[object, ...]:
    """Kernels with whole tiles that agree in this give the same bits."""
    traits, swap = kernel.traits, kernel.config.swap
    return (
        kernel.family,
        swap and depends_on_swap(traits, swap),
        _has_row_sums(traits) and kernel.chunk_columns,
    )


def rounding_alike(kernels: Sequence[Kernel]) -> Sequence[Kernel]:
    """Of kernels with the same traits, those with one rounding, which is the same for every M."""
    if not kernels or not _has_row_sums(traits := kernels[0].traits):
        return kernels
    # An array's alignment can change with M, so the width is one that would do if all were staged.
    staged = (
        x._replace(access=Access.READ_STAGED) for x in traits.arrays if x.access is not Access.WRITE_REDUCED
    )
    most, widths = choose_chunk_columns(tuple(staged), 64, 256), [kernel.chunk_columns for kernel in kernels]
    width = max((x for x in widths if x <= most), default=min(widths))
    return [kernel for kernel in kernels if kernel.chunk_columns == width]
