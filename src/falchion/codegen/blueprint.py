"""Everything that follows from a config: threads, operand forms, shared memory. Refuses what cannot run."""

import math

from falchion.codegen import families
from falchion.codegen.operands import Operand, place_image, place_in_order, place_operand
from falchion.codegen.ports import (
    CHUNK_ROWS,
    Buffers,
    Port,
    Staging,
    Way,
    choose_chunk_columns,
    find_ports,
    lay_out_staging,
)
from falchion.codegen.transform import transform_of
from falchion.core.blocked import stored
from falchion.core.config import Config
from falchion.core.convolution import Patches
from falchion.core.dtypes import FP8, DType
from falchion.core.errors import ConfigError
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.core.tensor import Tensor, round_up

MAX_STAGES = 32
# A transform is slow to empty them, and asking for more at the start only delays the first.
TRANSFORM_STAGES = 5
MAX_CLUSTER_BLOCKS = 8
# Under split-K one warp stores each chunk while nothing else runs, so narrow ones are done sooner.
FINISH_COLUMNS = 32
# What a Hopper convolution with both whole and cut tiles keeps alive through its epilogue.
STREAM_K_REGISTERS = 24
# With this many, such as exp or erf, an unrolled epilogue outgrows the instruction cache. Rolling a shorter
# one costs about 5%.
FEWEST_ROLLED_FUNCTIONS = 2


class Blueprint:
    """`problem` is as the kernel sees it: simplified, and swapped if the config says so.

    `config.stages` may be None, for as many as pay. Its other fields must be set.
    """

    def __init__(self, problem: Problem, config: Config, target: Target) -> None:
        assert config.family and config.tile and config.cluster and config.split_k
        self.problem, self.config, self.target = problem, config, target
        self.family, self.tile, self.cluster = config.family, config.tile, config.cluster
        self.split_k, self.pingpong = config.split_k, config.schedule == "pingpong"
        self.is_sm90 = self.family == "sm90"
        self._check_options()

        type_a, type_b = families.multiplied_types(self.family, problem)
        self.promotes = type_a in FP8 and problem.precision != "fast_fp8"
        self.transform = None if self.pingpong else transform_of(problem, self.family, self.tile)
        self.threads = self._divide_tile(type_a)
        self.a_packing = 2 if self.transform and self.transform.nibbles else 1  # Values in a stored element.
        self.a = self._place(problem.a, type_a, 0)
        self.b = self._place(problem.b.transposed(), type_b, 1)
        # What a step takes of each of the tile's rows, and of its columns.
        a_size = self.a.tensor.dtype.size if self.transform else type_a.size
        self.step_bytes = self.tile[2] * a_size // self.a_packing, self.tile[2] * type_b.size
        self.stage_bytes = sum(round_up(self.tile[side] * self.step_bytes[side], 1024) for side in (0, 1))

        ports = find_ports(problem)
        self.chunk_columns = self._widest_chunk(ports)
        self.ports: tuple[Port, ...] = tuple(port.fitted(self.chunk_columns) for port in ports)
        # Under split-K only the finishing kernel stores, and nothing there would hide TMA's latency.
        self.stores_with_tma = self.is_sm90 and self.has_whole_tiles and not any(map(problem.gaps, (0, 1)))
        self.stages = config.stages or self._most_useful_stages()
        self.buffers = self._most_buffers()
        self.shared_bytes = self._bytes_needed(self.stages, self.buffers)
        self._check_shared_memory()

    @property
    def runs_prologue(self) -> bool:
        """Whether the mainloop runs A's prologue, which then needs no pass of its own."""
        return bool(self.transform) and self.problem.a.dtype is self.a.dtype

    @property
    def has_whole_tiles(self) -> bool:
        return self.split_k == 1 and self.problem.k > 0

    @property
    def has_cut_tiles(self) -> bool:
        return bool(self.config.stream_k) or not self.has_whole_tiles

    @property
    def spare_registers(self) -> int:
        return self.threads.registers - self.threads.sum_registers - families.WORKING_REGISTERS

    @property
    def rolls_epilogue(self) -> bool:
        """A very long epilogue loops over its chunks, if there are registers for a copy of one."""
        functions = sum(node.is_function and not node.halved for node in self.problem.epilogue.nodes)
        return functions >= FEWEST_ROLLED_FUNCTIONS and self.spare_registers >= self.chunk_columns // 2

    @property
    def multiprocessors(self) -> int:
        """Those that this product has to itself."""
        share = 1 if self.is_crowded else self.problem.share
        return max(1, int(share * self.target.multiprocessors))

    @property
    def is_crowded(self) -> bool:
        """Whether the largest sums, beside a gathering loader or a reduction, leave no register spare."""
        if self.is_sm90 or self.threads.sum_registers < 128:
            return False
        return bool(self.problem.patches) or any(result.reduction for result in self.problem.epilogue.results)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def _chunks_to_load(self) -> int:
        """For each warp and tile, of an input that is staged."""
        chunks = self.threads.warp_rows // CHUNK_ROWS * self.threads.warp_columns // self.chunk_columns
        return chunks if any(port.way is Way.READ_STAGED for port in self.ports) else 1

    @property
    def staging(self) -> Staging:
        return lay_out_staging(self.ports, self.chunk_columns, self.buffers)

    @property
    def resident_blocks(self) -> int:
        """On one multiprocessor."""
        return min(self.threads.resident, self.target.shared_bytes // self.shared_bytes)

    def _divide_tile(self, dtype: DType) -> families.Threads:
        problem, transforms = self.problem, bool(self.transform)
        if self.is_sm90:
            return families.sm90_threads(self.tile, dtype, self.pingpong, self.promotes, transforms)
        threads = families.multistage_threads(self.family, self.tile, dtype, problem.precision, transforms)
        # A depthwise kernel's threads keep no slices of operands, and so need half the registers.
        return threads._replace(resident=2 * threads.resident) if problem.is_depthwise else threads

    def _widest_chunk(self, ports: tuple[Port, ...]) -> int:
        problem, gaps = self.problem, self.problem.gaps(1)
        run = math.gcd(self.threads.warp_columns if problem.k else self.tile[1], (gaps and gaps.pitch) or 0)
        if problem.k and not self.has_whole_tiles:
            run = math.gcd(run, FINISH_COLUMNS)
        kept = STREAM_K_REGISTERS if self.is_sm90 and self.config.stream_k and problem.patches else 0
        return choose_chunk_columns(ports, run, self.spare_registers - kept)

    def _bytes_needed(self, stages: int, buffers: Buffers) -> int:
        staging = lay_out_staging(self.ports, self.chunk_columns, buffers).bytes
        staging *= self.threads.multiplying_warps
        if not self.is_sm90:
            sums = self.tile[0] * self.tile[1] * self.problem.accumulator.size * self.problem.is_depthwise
            return max(stages * self.stage_bytes, staging, sums)
        barriers = 16 * stages + 16
        return stages * self.stage_bytes + staging * self.has_whole_tiles + barriers

    def _most_buffers(self) -> Buffers:
        """Whatever the stages leave room for, in the order of what each buffer gains."""
        if not self.stores_with_tma:
            return Buffers()
        most = self._chunks_to_load
        choices = [Buffers(most, 4), *(Buffers(loads, 2) for loads in range(most, 0, -1))]
        limit = self.target.shared_bytes
        return next((x for x in choices if self._bytes_needed(self.stages, x) <= limit), Buffers())

    def _most_useful_stages(self) -> int:
        limit = self.target.shared_bytes
        if self.problem.is_depthwise:
            return 2  # It uses none.
        if not self.is_sm90:
            # A second resident block hides the first one's start and epilogue, which deeper loads cannot.
            blocks = 2 if self.threads.resident > 1 and 6 * self.stage_bytes <= limit else 1
            return max(2, min(4, limit // blocks // self.stage_bytes))
        double, single = (
            (limit - self._bytes_needed(0, Buffers(stores=n))) // (self.stage_bytes + 16) for n in (2, 1)
        )
        most = TRANSFORM_STAGES if self.transform else MAX_STAGES
        return max(2, min(most, double if double >= 4 else single))

    def _may_be_mn_major(self, dtype: DType, side: int) -> bool:
        if not side and self.problem.groups_split("m"):  # A group's first row need not start a vector.
            return False
        row_bytes = self.tile[side] * dtype.size
        if self.is_sm90:
            return dtype.size == 2 and row_bytes % 32 == 0
        # Only ldmatrix transposes for free. Gathering by hand beats a copy only where the tile is small,
        # which is where an operand is hardly reused.
        is_free = self.family == "sm80" and dtype.size == 2
        is_hardly_reused = dtype.size > 1 and self.tile[1 - side] <= 64
        return (is_free or is_hardly_reused) and row_bytes <= 16 * self.threads.total

    def _place(self, tensor: Tensor, dtype: DType, side: int) -> Operand:
        extent, depth, allowed = self.tile[side], self.tile[2], self._may_be_mn_major(dtype, side)
        view = self.problem.views[side]
        if self.transform and not side:
            source = stored(self.transform.source)
            operand = place_operand(source, source.dtype, True)._replace(dtype=dtype)
        elif isinstance(view, Patches):
            families.check_patch_tile(self.family, self.tile, view, extent * dtype.size, self.threads)
            operand = place_image(view.image, dtype, mn_major=bool(view.pitch))
            if view.depthwise and side and not self.problem.patches[0].pitch and view.image.dtype is dtype:
                operand = operand._replace(why_copied=None)  # Weights are gathered through any strides.
        elif self.is_sm90 and self.problem.groups_split("k"):
            if not allowed:
                raise ConfigError(
                    f"tile {self.tile} is not possible: groups that split K take multiples of 16"
                )
            operand = place_in_order(tensor, dtype, mn_major=True)
        elif self.problem.forms:
            operand = place_in_order(tensor, dtype, allowed and self.problem.forms.mn_major[side])
        else:
            operand = place_operand(view.tensor if view else tensor, dtype, allowed)
        rows, sharers = depth if operand.mn_major else extent, self.cluster[1 - side]
        if sharers > 1 and rows % (8 * sharers):
            raise ConfigError(
                f"cluster {self.cluster} cannot share tile {self.tile}: "
                f"{rows} rows do not give each of {sharers} blocks a multiple of 8"
            )
        return operand

    def _check_options(self) -> None:
        why = families.why_unavailable(self.family, self.problem, self.target)
        if why:
            raise ConfigError(f"family {self.family!r} cannot run this problem: {why}")
        if not self.is_sm90 and (self.cluster_size > 1 or self.pingpong):
            raise ConfigError(
                f"only sm90 has clusters and the ping-pong schedule; the family is {self.family!r}"
            )
        if self.cluster_size > MAX_CLUSTER_BLOCKS:
            raise ConfigError(f"cluster is {self.cluster}; expected at most {MAX_CLUSTER_BLOCKS} blocks")
        if self.problem.groups and (self.split_k > 1 or self.config.stream_k):
            raise ConfigError("split_k and stream_k need sizes that the host knows, and so take no offsets")
        if self.split_k > 1 and self.config.stream_k:
            raise ConfigError(f"split_k={self.split_k} and stream_k=True are two ways to cut K; choose one")

    def _check_shared_memory(self) -> None:
        if not 2 <= self.stages <= MAX_STAGES:
            raise ConfigError(f"stages is {self.stages}; expected 2 to {MAX_STAGES}")
        if self.shared_bytes > self.target.shared_bytes:
            raise ConfigError(
                f"tile {self.tile} with {self.stages} stages needs {self.shared_bytes} bytes of shared "
                f"memory, and {self.target.arch} has {self.target.shared_bytes}"
            )
