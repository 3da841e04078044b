"""Puts a call's launches in order: copies in, each GEMM and its reductions, copies out."""

import math
from collections.abc import Sequence
from functools import lru_cache

from falchion.codegen.copies import copy_launch, fold_rows, pad_rows, repack
from falchion.codegen.direct import direct_kernel, direct_launches
from falchion.codegen.families import Simt, kernel_for
from falchion.codegen.gather import sum_rows_launch
from falchion.codegen.gemm import gemm_launches
from falchion.codegen.kernel import Kernel
from falchion.codegen.lists import merged, side_by_side
from falchion.codegen.operands import why_channels_copied
from falchion.codegen.program import Launch, Program
from falchion.codegen.prologue import prologue_launch
from falchion.codegen.reductions import reduction
from falchion.core.blocked import stored
from falchion.core.config import DIRECT, Config
from falchion.core.dtypes import DType
from falchion.core.errors import ConfigError
from falchion.core.gathered import Gathered
from falchion.core.problem import Copy, Problem
from falchion.core.prologue import Prologue
from falchion.core.target import Target
from falchion.core.tensor import Tensor, Workspace
from falchion.lowering import Lowered, LoweredList
from falchion.lowering.convolution import SIDE_BY_SIDE
from falchion.lowering.gemm import Gemm
from falchion.lowering.matmul import FoldRows, Helper, PadRows, prologue_pass
from falchion.lowering.traits import Rows

# From this many elements on, an elementwise pass has warps enough to give each a wide chunk.
LARGE_PASS = 2**21


def generate(lowered: Lowered | LoweredList, config: Config) -> Program:
    if isinstance(lowered, Lowered):
        if config.family == DIRECT and lowered.alternative:
            return _Sequence(lowered.alternative, config).direct_program()
        if config.family == DIRECT and lowered.main().sums_rows:
            return _Sequence(lowered, config).row_sums_program()
        return _Sequence(lowered.for_swap(config.swap), config).program(lowered.main(config.swap))
    # CTAs start in order, so the longest K goes first.
    members = sorted(zip(lowered.gemms(config.swap), *lowered.problem, strict=True), key=lambda x: -x[0].k)
    programs = [
        _Sequence(Lowered(problem, lowered.target, [gemm], problem.scratch_bytes), config).program(gemm)
        for gemm, problem, _ in members
    ]
    return merged(programs, [scalars for *_, scalars in members])


def prologue_program(prologue: Prologue, target: Target) -> Program:
    """For a prologue whose result is the call's."""
    sequence = _Sequence(Lowered(Problem.of_prologue(prologue), target, [], 0), Config())
    return Program(tuple(sequence.prologue_launches(prologue)), 0, "", ())


@lru_cache(maxsize=256)
def _plain_config(m: int, n: int, k: int, split_k: int | None) -> Config:
    return Config(family=Simt.family, tile=(m, n, k), cluster=(1, 1), split_k=split_k)


class _Sequence:
    def __init__(self, lowered: Lowered, config: Config) -> None:
        self._lowered, self._config = lowered, config
        self._workspace = Workspace(lowered.workspace_bytes)
        self._notes = list(lowered.notes)
        # By operand, the prologues that run as kernels of their own.
        self._passes = dict(zip(lowered.problem.operation.names, lowered.problem.prologues, strict=True))
        self._copies: dict[tuple[Tensor, DType], Tensor] = {}  # An operand that GEMMs share is copied once.

    def program(self, main: Gemm) -> Program:
        """`main` is the first GEMM, swapped if the config says so."""
        lowered = self._lowered
        kernel = kernel_for(main.traits, self._config, lowered.target)
        absorbed = self._passes.pop(main.a.name) if kernel.runs_prologue else None
        if absorbed and absorbed.result.span[1] == self._workspace.used:  # Its result is never stored.
            self._workspace.used = absorbed.result.span[0]

        launches = self._before()
        first = self._gemm(main, kernel)
        gemms, source = list(first.launches), first.source
        if others := [self._gemm(*self._with_kernel(gemm)) for gemm in lowered.gemms[1:]]:
            # Parameters that a CTA must look up take registers.
            gemms, source = side_by_side([first, *others], 1 if kernel.is_crowded else SIDE_BY_SIDE)
        return self._finished(launches + gemms, source)

    def direct_program(self) -> Program:
        direct, config = self._lowered.direct, self._config
        assert direct and config.tile and config.stages and config.split_k
        kernel = direct_kernel(direct, config.tile, config.stages, self._lowered.target)
        launches, images = self._before(), []
        for name, image in direct.images.items():
            why = why_channels_copied(Rows.of(image, image.strides[-2]))
            images.append(self._copy(name, image, image.dtype, why, launches) if why else image)
        if isinstance(direct.result, Gemm):
            assert kernel.epilogue
            outputs, reductions = self._outputs(direct.result, kernel.epilogue)
        else:
            outputs, reductions = [direct.result], []
        own = direct_launches(direct, kernel, config.split_k, images, outputs, self._workspace)
        return self._finished(launches + own + reductions, own[0].source)

    def row_sums_program(self) -> Program:
        own = sum_rows_launch(self._lowered.main())
        return self._finished([*self._before(), own], own.source)

    def _before(self) -> list[Launch]:
        lowered, problem = self._lowered, self._lowered.problem
        launches = self._helpers(problem.copies_before)
        self._notes += [
            f"a gathered operand of shape {x.shape} is copied: it has a prologue"
            if isinstance(x, Gathered)
            else f"an epilogue array of shape {x.shape} is copied: its strides cannot follow a reshape"
            for x, _ in problem.copies_before + problem.copies_after
        ]
        for name, prologue in self._passes.items():
            if prologue:
                launches += self.prologue_launches(prologue)
                self._notes.append(f"{name} is copied: its prologue runs as a pass of its own")
        return launches + self._helpers(lowered.before)

    def prologue_launches(self, prologue: Prologue) -> list[Launch]:
        gemm, kernel = self._with_kernel(prologue_pass(self._lowered.problem, prologue))
        own = prologue_launch(gemm, kernel)
        return [own] if own else list(self._gemm(gemm, kernel).launches)

    def _finished(self, launches: list[Launch], source: str) -> Program:
        launches = launches + self._helpers([*self._lowered.after, *self._lowered.problem.copies_after])
        return Program(tuple(launches), self._workspace.used, source, tuple(dict.fromkeys(self._notes)))

    def _helpers(self, helpers: Sequence[Helper]) -> list[Launch]:
        launches: list[Launch] = []
        for helper in helpers:
            if isinstance(helper, Copy):
                launches += [copy_launch(*helper)] if helper.source.elements else []
            elif isinstance(helper, PadRows):
                launches.append(pad_rows(helper))
            elif isinstance(helper, FoldRows):
                launches.append(fold_rows(helper))
            else:
                launches += self._gemm(*self._with_kernel(helper)).launches
        return launches

    def _with_kernel(self, gemm: Gemm) -> tuple[Gemm, Kernel]:
        """For all but the main GEMM: a plain simt kernel if K is 0, or if the config cannot serve."""
        config, target = self._config, self._lowered.target
        if gemm.k:
            try:
                oriented = gemm.oriented(config.swap)
                return oriented, kernel_for(oriented.traits, config, target)
            except ConfigError:
                pass
        is_large = gemm.n > 32 and math.prod(gemm.sizes[:3]) >= LARGE_PASS
        sides = (64, 64) if gemm.k else (16, 64 if is_large else 16)
        if gemm.epilogue.graph.has_short_reduction:
            sides = sides[0], max(sides[1], gemm.epilogue.graph.pitch)
        depth, split_k = Simt.step_depth(gemm.traits, target, 32), config.split_k if gemm.k else 1
        return gemm, kernel_for(gemm.traits, _plain_config(*sides, depth, split_k), target)

    def _outputs(self, gemm: Gemm, kernel: Kernel) -> tuple[list[Tensor], list[Launch]]:
        """Where the epilogue stores, and the launches that complete its reductions."""
        outputs, reductions = list(gemm.epilogue.outputs), []
        for i, result in enumerate(gemm.epilogue.graph.results):
            if result.reduction and outputs[i].elements:
                outputs[i], launches = reduction(gemm, i, kernel.chunk_columns, self._workspace)
                reductions += launches
        return outputs, reductions

    def _gemm(self, gemm: Gemm, kernel: Kernel) -> Program:
        launches: list[Launch] = []
        (outputs, reductions), source = self._outputs(gemm, kernel), ""
        if gemm.m and gemm.n and all(gemm.batch):
            operands = [self._readable(gemm, kernel, side, launches) for side in (0, 1)]
            launches += gemm_launches(gemm, kernel, operands, outputs, self._workspace)
            source = launches[-1].source
        return Program((*launches, *reductions), self._workspace.used, source, ())

    def _readable(self, gemm: Gemm, kernel: Kernel, side: int, launches: list[Launch]) -> Tensor:
        """The operand with its contiguous axis last, or a staging copy of it."""
        operand, placement = gemm.operands[side], kernel.operands[side]
        tensor = operand.tensor
        if kernel.transform and gemm.transform and not side:
            tensor = stored(gemm.transform.source)
        if placement.mn_major and not operand.patches:
            tensor = tensor.transposed()
        if not (placement.why_copied and gemm.k):
            return tensor
        return self._copy(operand.name, tensor, placement.dtype, placement.why_copied, launches)

    def _copy(self, name: str, tensor: Tensor, dtype: DType, why: str, launches: list[Launch]) -> Tensor:
        key = tensor, dtype
        if key not in self._copies:
            self._copies[key], launch = repack(*key, self._workspace)
            launches.append(launch)
            self._notes.append(f"{name} is copied: {why}")
        return self._copies[key]
