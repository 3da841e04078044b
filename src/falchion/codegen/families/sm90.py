"""Hopper: a persistent, warp-specialised kernel with TMA loads, clusters and wgmma."""

import math
from itertools import takewhile

from falchion.codegen.cpp import literal
from falchion.codegen.families import sm90_tiles
from falchion.codegen.families.sm90_maps import tma_member
from falchion.codegen.families.wgmma import wgmma_variant
from falchion.codegen.halo import halo_side
from falchion.codegen.headers import find_header, user_folders
from falchion.codegen.kernel import (
    MAX_STAGES,
    STREAM_K_REGISTERS,
    WORKING_REGISTERS,
    Kernel,
    Sides,
    Threads,
    Tile,
    can_transform,
    require,
)
from falchion.codegen.operands import Placement, matrix_members, place_in_order
from falchion.codegen.params import Member
from falchion.codegen.scales import scale_record_bytes, scale_span
from falchion.codegen.staging import CHUNK_ROWS, Buffers
from falchion.core.dtypes import F32, F64, FP8, INT8, DType
from falchion.core.errors import ConfigError
from falchion.core.memo import cached_property
from falchion.core.target import GPC_SMS, MAX_TMA_BATCH_AXES, Target, gpcs_among
from falchion.core.tensor import VECTOR_BYTES, Tensor, ceil_div, round_up
from falchion.lowering.gemm import Gemm
from falchion.lowering.traits import Access, PatchTraits, Traits

MAX_CLUSTER_SIZE = 8
# Dequantising drains stages slowly, so more stages only delay the first MMA.
TRANSFORM_STAGES = 5
# TF32 tiles are transposed in square boxes of this side. The warps that do it need some of each consumer's
# registers.
TRANSPOSED_BOX = 32
TRANSPOSING_REGISTERS = {1: 255, 2: 216, 3: 144}
MAX_TRANSPOSING_ACCUMULATORS = 160
# A consumer's registers beside a producer that uses cp.async, loads block scales or searches as a warp.
BUSY_PRODUCER_REGISTERS = {1: 255, 2: 232, 3: 152, 4: 104}
# The elements of the largest tile whose accumulators always fit in those.
MAX_WORD_TILE = 128 * 256
# Words are loaded through L1, which has what the stages leave of shared memory. More were up to 20% slower.
WORD_STAGES = 4
# Two CTAs with narrow transforms share an SM, so that one's start and epilogue overlap the other's mainloop.
SHARING_REGISTERS = 104
# For the cost model: 16-bit multiply-adds in a clock of one SM,
MULTIPLY_ADDS = 2120.0
# and what promoting fp8 accumulators costs when no other warpgroup multiplies meanwhile.
PROMOTION_PENALTY = 2.04
# Each of a tile's column scales after the third adds this share of the time, up to a limit.
SCALE_COST, MOST_SCALING_PENALTY = 0.04, 1.35
# Of an epilogue's inputs that TMA loads, and of each one's buffers. Their barriers fit beside any stages.
MAX_TMA_INPUTS, MAX_RING = 4, 4
# A team has few registers, and would spill with a longer epilogue or wider chunks.
MAX_TEAM_NODES, TEAM_CHUNK_COLUMNS = 32, 32
_TEAM_HEADERS = ("sm90", "sm90_pipeline")
_WORD_LOADER = "load/unaligned_async.cuh"


class Sm90(Kernel):
    family = "sm90"
    uses_tma = is_persistent = scales_accumulators = True
    COPYING_THREADS = "sm90::copying_threads"
    TILES = sm90_tiles.TILES
    NARROW_TILES = (*((m, n) for m in (256, 192) for n in (64, 32, 16, 8)), (128, 8))
    LARGEST_TRANSFORM_TILES = ((128, 256), (192, 128), (256, 64))

    @classmethod
    def why_unavailable(cls, traits: Traits, target: Target) -> str | None:
        if not target.has_wgmma:
            return f"it needs a Hopper GPU (sm_90), and this is {target.arch}"
        if traits.a.dtype is F64 or traits.precision == "3xtf32":
            return f"it has no {traits.precision or F64} mode"
        if why := super().why_unavailable(traits, target):
            return why
        if traits.batch_rank > MAX_TMA_BATCH_AXES:
            return f"TMA takes {MAX_TMA_BATCH_AXES} batch axes, and {traits.batch_rank} cannot be merged"
        dtype = cls.multiplied_types(traits, target)[0]
        if traits.grouped_axis == "k" and dtype.size != 2:
            return "TMA cannot start inside a vector, so it takes groups that split K only as 16-bit types"
        return next(filter(None, (_beyond_im2col(patches, dtype) for patches in traits.patches)), None)

    @classmethod
    def _multiplies_fp8(cls, traits: Traits, target: Target) -> bool:
        return traits.grouped_axis != "k"

    @classmethod
    def tiles(cls, traits: Traits, target: Target, schedule: str) -> list[Tile]:
        return sm90_tiles.candidates(super().tiles(traits, target, schedule), traits, schedule)

    @classmethod
    def clusters(cls, traits: Traits) -> Sides:
        """TMA takes twice as long on a row across two cache lines. Sharing among four CTAs then pays."""
        fours = [(2, 2)] if traits.patches or traits.grouped_axis else [(2, 2), (4, 1), (1, 4)]
        return [(1, 1), (2, 1), (1, 2), *fours * _straddles_lines(traits)]

    @classmethod
    def split_clusters(cls, traits: Traits, tile: Tile) -> Sides:
        """Small tiles store fewer partial results, and a cluster of them loads no more than a large one."""
        is_matmul = traits.depth and not (traits.patches or traits.grouped_axis or traits.listed)
        if not is_matmul or can_transform(traits) or tile[:2] not in sm90_tiles.SPLIT_TILES:
            return []
        # The cost model overrates clusters of 8 where rows cross cache lines.
        return [(2, 2)] if _straddles_lines(traits) else [(2, 2), (4, 2)]

    @classmethod
    def _suits_channels(cls, patches: PatchTraits, depth: int) -> bool:
        """TMA would read on into the next group."""
        overruns = patches.has_groups and patches.channels % depth
        return super()._suits_channels(patches, depth) and not overruns

    @property
    def is_preferred(self) -> bool:
        shape = self.tile[:2], self.cluster, self.config.schedule, self.config.swap
        if not self.traits.depth:  # An elementwise pass has no mainloop, so one kernel serves most sizes.
            return shape == ((128, 128), (1, 1), "cooperative", False)
        return shape in sm90_tiles.PREFERRED and not (self.traits.patches or self.transform)

    @property
    def promotes(self) -> bool:
        """Whether fp8 partial results are added up in f32 outside the tensor cores, which keep fewer bits."""
        return (
            self.multiplied_types(self.traits, self.target)[0] in FP8 and self.traits.precision != "fast_fp8"
        )

    def _check_options(self) -> None:
        if self.cluster_size > MAX_CLUSTER_SIZE:
            raise ConfigError(f"cluster is {self.cluster}; expected at most {MAX_CLUSTER_SIZE} CTAs")
        super()._check_options()

    def _divide_tile(self, dtype: DType) -> Threads:
        (m, n, k), tile, promotes = self.tile, self.tile, self.promotes
        require(m in (64, 128, 192, 256), tile, "sm90 takes an M of 64, 128, 192 or 256")
        require(n % 8 == 0 and n <= 256, tile, "sm90 takes an N that is a multiple of 8, up to 256")
        suits_int8 = n <= 32 or n % 16 == 0
        require(dtype not in INT8 or suits_int8, tile, "above 32, int8 takes multiples of 16 for N")
        require(k * dtype.size in (32, 64, 128, 256), tile, "sm90 takes 32, 64, 128 or 256 bytes along K")
        require(not promotes or k <= 128, tile, "fp8 accumulators are promoted at least every 128 of K")
        depth = self.traits.scale_depth
        require(depth % k == 0, tile, f"K must divide {depth}, so that a step has one scale for each row")
        # A transform is a long chain of dependent instructions, which only other warps can hide.
        consumers = 2 if self.pingpong or (m == 256 and not self.transform) else m // 64
        consumers *= 1 + self.has_teams
        rows = m // consumers * (1 + self.pingpong)
        needed = (rows // 64 + promotes) * n // 2
        # What setmaxnreg can give, once the producer has kept its own.
        registers = {1: 255, 2: 240, 3: 160, 4: 112}[consumers]
        is_narrow = self.transform and self.traits.grouped_axis and consumers == 2 and n <= 32
        resident = 2 if is_narrow and not self.traits.has_gather else 1
        copies = self.traits.has_gather or self._loads_words(0) or self._loads_words(1)
        if resident > 1:
            registers = SHARING_REGISTERS
        elif self._transposes(0) or self._transposes(1):
            registers = TRANSPOSING_REGISTERS[consumers]
        elif copies or depth or (self.traits.grouped_axis == "n" and consumers == 2):
            registers = BUSY_PRODUCER_REGISTERS[consumers]
        free = registers - WORKING_REGISTERS - 8 * self.traits.has_gather  # Or the fullest tiles would spill.
        require(needed <= free, tile, f"its accumulators need {needed} registers, and {free} are free")
        # ptxas also wants one wgmma to fit in the registers that a thread starts with.
        require(consumers < 3 or n <= 200, tile, "with a cooperative M of 192, N can be at most 200")
        return Threads(128 * (consumers + 1), 4 * consumers, rows // 4, n, needed, registers, resident)

    def _widest_chunk(self, kept_registers: int = 0) -> int:
        own = STREAM_K_REGISTERS * bool(self.config.stream_k and self.traits.patches)
        if self.has_teams:  # Their few arrays stay packed in pairs, and need less than the estimate.
            return min(TEAM_CHUNK_COLUMNS, super()._widest_chunk(-WORKING_REGISTERS))
        return super()._widest_chunk(max(kept_registers, own))

    @cached_property
    def _stage_barrier_bytes(self) -> int:
        barriers = 24 if self.a.is_transposed or self.b.is_transposed else 16
        return barriers + scale_record_bytes(self.traits, self.tile)

    def _bytes_needed(self, stages: int, buffers: Buffers) -> int:
        per_warp = self._has_mailboxes + len(self._ringed_inputs) * buffers.loads
        barriers = self._stage_barrier_bytes * stages + 16 + 8 * self.threads.mma_warps * per_warp
        return stages * self.stage_bytes + self._staging_bytes(buffers) * self.has_whole_tiles + barriers

    def _most_useful_stages(self) -> int:
        """The epilogue's stores are double-buffered if that leaves four stages. TMA's loads come first."""

        def fitting(buffers: Buffers) -> int:
            room = self.target.shared_bytes - self._bytes_needed(0, buffers)
            return room // (self.stage_bytes + self._stage_barrier_bytes)

        wanted = [(Buffers(2, 2), 5), (Buffers(2, 1), 4)] if self._ringed_inputs else []
        enough = (fitting(x) for x, fewest in [*wanted, (Buffers(1, 2), 4)] if fitting(x) >= fewest)
        most = TRANSFORM_STAGES * 128 // self.tile[2] if self.transform else MAX_STAGES
        most = WORD_STAGES if self._has_word_loader else most
        return max(2, min(most, next(enough, fitting(Buffers()))))

    def _most_buffers(self) -> Buffers:
        """Whatever the stages leave room for, in the order of what each buffer gains."""
        if not self.stores_with_tma:
            return Buffers()
        most = self._warp_chunks if any(array.access is Access.READ_STAGED for array in self.arrays) else 1
        most = min(most, MAX_RING) if self._ringed_inputs else most
        choices = [Buffers(most, 4), *(Buffers(loads, 2) for loads in range(most, 0, -1))]
        choices[-1:-1] = [Buffers(2, 1)] if self._ringed_inputs and most > 1 else []
        limit = self.target.shared_bytes
        return next((x for x in choices if self._bytes_needed(self.stages, x) <= limit), Buffers())

    @property
    def _ringed_inputs(self) -> list[int]:
        """A ring follows the chunks of a whole tile, so the reduction kernel of stream-K cannot share it."""
        traits = self.traits
        if not self.stores_with_tma or self.has_split_tiles or traits.listed or traits.epilogue.fold:
            return []
        staged = [i for i, x in enumerate(self.arrays) if x.access is Access.READ_STAGED and x.suits_tma]
        return staged[:MAX_TMA_INPUTS]

    @property
    def stages_whole_inputs(self) -> bool:
        return not self.has_split_tiles and self.buffers.loads >= self._warp_chunks

    @property
    def tma_inputs(self) -> dict[int, str]:
        """Their barriers follow the pipeline's."""
        warps = self.threads.mma_warps
        first = self.stages * (self.stage_bytes + 16) + self.staging.bytes * warps + 16
        size = 8 * warps * self.buffers.loads
        return {at: f"{self._warp_chunks}, {first + i * size}" for i, at in enumerate(self._ringed_inputs)}

    @cached_property
    def has_teams(self) -> bool:
        """Whether two warpgroups share each ping-pong tile.

        A long epilogue then has two warps on each scheduler to hide its latencies, and half the code.
        """
        traits = self.traits
        is_plain = traits.a.is_plain and traits.b.is_plain and not (traits.listed or traits.has_gather)
        fits = self.pingpong and self.tile[:2] == (128, 128) and traits.a.dtype.size == 2 and is_plain
        if not (fits and self.has_long_epilogue) or self.has_split_tiles or traits.grouped_axis:
            return False
        wide = [x for x in traits.arrays if x.access not in (Access.READ_PER_ROW, Access.WRITE_REDUCED)]
        is_simple = len(traits.epilogue.nodes) <= MAX_TEAM_NODES and sum(x.dtype.size for x in wide) <= 6
        # A user's copies of these may be older than teams.
        return is_simple and not any(find_header(f"mainloop/{x}.cuh", user_folders()) for x in _TEAM_HEADERS)

    @property
    def rolls_epilogue(self) -> bool:
        return super().rolls_epilogue and not self.has_teams

    @property
    def stores_with_tma(self) -> bool:
        """Under split-K only the reduction kernel stores, and nothing there would hide TMA's latency.

        Nor can TMA clip at a gap or at a group's last column.
        """
        traits = self.traits
        return self.has_whole_tiles and not (traits.gaps(0) or traits.gaps(1) or traits.grouped_axis == "n")

    @property
    def may_reduce_in_cluster(self) -> bool:
        """Not with multicast, since clusters of four leave SMs unused, nor in a launch of several GEMMs."""
        is_alone = not self.traits.listed and self.traits.sm_share in (None, self.target.sm_count)
        has_chunks = self.traits.depth > 0 and not self.traits.epilogue.fold  # They are dealt out one by one.
        return is_alone and has_chunks and self.cluster_size == 1 and not self.pingpong

    @cached_property
    def _has_mailboxes(self) -> bool:
        return self.may_reduce_in_cluster and not self.has_whole_tiles

    @property
    def _warp_exchange_bytes(self) -> int:
        """A warp's share of the stages, for its staging area and its mailbox."""
        return self.stages * self.stage_bytes // self.threads.mma_warps // 1024 * 1024

    @cached_property
    def most_cluster_slices(self) -> int:
        chunk_bytes = CHUNK_ROWS * self.chunk_columns * self.accumulator.size
        room = (self._warp_exchange_bytes - self.staging.bytes) // chunk_bytes
        fitting = takewhile(lambda n: round_up(self._warp_chunks, n) <= room, range(1, MAX_CLUSTER_SIZE + 1))
        return max(fitting, default=0) if self._has_mailboxes else 0

    @property
    def _warp_chunks(self) -> int:
        strips = self.threads.warp_rows // CHUNK_ROWS
        return strips * self.threads.warp_columns // self.chunk_columns // self.halves

    def _clusters_at_once(self) -> int:
        """One too many would start only when another has ended, and so double a persistent kernel's time."""
        if self.cluster_size <= 2:
            return super()._clusters_at_once()
        return int(gpcs_among(self.sm_count) * (GPC_SMS // self.cluster_size))

    def _may_be_mn_major(self, dtype: DType, side: int) -> bool:
        return (dtype.size == 2 and self.tile[side] % 16 == 0) or self._takes_mn_major_tf32(side)

    @property
    def gathers_a(self) -> bool:
        """Whether the consumers load an MN-major TF32 A into registers."""
        return self._takes_mn_major_tf32(0) and not self.pingpong

    def _transposes(self, side: int) -> bool:
        return self._takes_mn_major_tf32(side) and bool(side or not self.gathers_a)

    def _takes_mn_major_tf32(self, side: int) -> bool:
        """Whether it has such an operand, and makes it K-major itself. Otherwise that takes a copy."""
        x = self.traits.operands[side]
        if x.dtype is not F32 or self.tile[2] != TRANSPOSED_BOX or self.tile[side] % TRANSPOSED_BOX:
            return False
        m, n, _ = self.tile
        strips = m // 64 if self.pingpong else ceil_div(m, 192)
        if strips * n // 2 > MAX_TRANSPOSING_ACCUMULATORS:
            return False
        if x.patches:
            return bool(x.patches.pitch)
        return x.is_hardly_reused and x.mn_major.are_readable and not x.k_major.are_readable

    def _loads_words(self, side: int) -> bool:
        """Only where the producer has the registers, and nothing is multicast. Otherwise it takes a copy."""
        x = self.traits.operands[side]
        if not x.suits_words or self.pingpong or self.cluster[1 - side] > 1:
            return False
        if user_folders() and not find_header(_WORD_LOADER, user_folders()):  # They may be older than it.
            return False
        has_order = x.k_major.are_contiguous or self._may_be_mn_major(x.dtype, side)
        return has_order and self.tile[0] * self.tile[1] <= MAX_WORD_TILE

    def _place(self, dtype: DType, side: int) -> Placement:
        x, tile = self.traits.operands[side], self.tile
        if x.patches and x.patches.pitch:
            require(tile[side] % 16 == 0, tile, "a weight gradient takes multiples of 16 for M and N")
            rule = (
                f"a TF32 weight gradient takes a K of {TRANSPOSED_BOX}, multiples of that for M and N, "
                f"and at most {MAX_TRANSPOSING_ACCUMULATORS} accumulators in a thread"
            )
            require(dtype is not F32 or self._takes_mn_major_tf32(side), tile, rule)
        elif x.patches and x.patches.has_groups:
            channels = x.patches.channels
            require(channels % tile[2] == 0, tile, f"K must divide a group's {channels} channels")
        if self.traits.grouped_axis == "k":
            require(tile[side] % 16 == 0, tile, "groups that split K take multiples of 16")
            placement = place_in_order(x, dtype, mn_major=True)
        elif self._loads_words(side):
            mn_major = not x.k_major.are_contiguous
            placement = Placement(dtype, mn_major, x.mn_major if mn_major else x.k_major, is_in_words=True)
        else:
            placement = super()._place(dtype, side)
        rows, sharers = tile[2] if placement.mn_major else self.loaded_extent(side), self.cluster[1 - side]
        if sharers > 1 and rows % (8 * sharers):
            raise ConfigError(
                f"cluster {self.cluster} cannot share tile {tile}: "
                f"{rows} rows do not give each of {sharers} CTAs a multiple of 8"
            )
        return placement._replace(is_transposed=True) if self._transposes(side) else placement

    def widest_box(self, side: int) -> int:
        """TMA fills a box from one tap, so in wgrad it must divide a tap's columns."""
        patches = self.traits.operands[side].patches
        return math.gcd(128, ((patches and patches.pitch) or 0) * self.operands[side].dtype.size)

    def has_edge_map(self, side: int) -> bool:
        """Not for a group's rows, whose tiles start anywhere, nor in a list, whose table is large."""
        traits = self.traits
        is_plain = traits.operands[side].is_plain and not (
            traits.listed or self.operands[side].needs_cp_async
        )
        return is_plain and side != traits.grouped_side and not self.operands[side].mn_major

    def loader_member(self, gemm: Gemm, side: int, tensor: Tensor) -> Member:
        return (
            matrix_members(tensor)
            if self.operands[side].is_in_words
            else tma_member(gemm, self, side, tensor)
        )

    def has_ragged_rows(self, a: Tensor, b: Tensor) -> bool:
        pairs = zip((a, b), self.operands, strict=True)
        copies = [(x, 4 if how.is_in_words else VECTOR_BYTES) for x, how in pairs if how.needs_cp_async]
        return any(x.shape[-1] * x.dtype.size % size for x, size in copies)

    @property
    def _has_word_loader(self) -> bool:
        return self.a.is_in_words or self.b.is_in_words

    @property
    def _has_copying_producer(self) -> bool:
        return self.a.needs_cp_async or self.b.needs_cp_async

    def constants(self, ragged_rows: bool) -> dict[str, int]:
        halo, scaled = halo_side(self), "ab" * bool(self.traits.scale_depth)
        return {
            **{f"{x}_scale_span": scale_span(self.traits, self.tile, side) for side, x in enumerate(scaled)},
            **({"loads_halves": self.loads_halves} if scaled else {}),
            **({} if halo is None else {f"{'ab'[halo]}_widest_box": 0}),
            **({"k_alignment": 1} if self.traits.grouped_axis else {}),
            **({"ragged_rows": ragged_rows} if self._has_copying_producer else {}),
            "pingpong": self.pingpong,
            "promotes": self.promotes,
            "resident": self.threads.resident,
            "consumers": self.threads.mma_warps // 4,
            "consumer_registers": self.threads.registers,
            **({"warp_exchange_bytes": self._warp_exchange_bytes} if self.most_cluster_slices else {}),
        }

    def _loaders(self, suffix: str) -> tuple[str, str]:
        if halo_side(self) is None:
            return super()._loaders(suffix)
        loaders = (f"TmaBlockLoader<Operand{x.upper()}, decltype(Params::{x})>" for x in "ab")
        return "load/halo_tma.cuh", ", ".join(loaders)

    def mainloop(self, scheduler: str) -> tuple[str, list[str]]:
        (header, loaders), transform = self._loaders("Tma"), ", Transform" if self.transform else ""
        variant = wgmma_variant(self, a_in_registers=bool(self.transform or self.gathers_a))
        includes = [f'#include "{header}"', '#include "hw/wgmma.cuh"', variant]
        before, after = ["static_assert(sm90::takes_teams);"] * self.has_teams, []
        if self.a.is_transposed or self.b.is_transposed:
            sides = ", ".join(literal(x.is_transposed) for x in self.operands)
            includes.append('#include "mainloop/sm90_transpose.cuh"')
            before.append("sm90::initialise_transposed_barriers();")
            after.append(f"sm90::transpose_stages<{scheduler}, {sides}>(p);")
        if self.gathers_a:
            includes.append('#include "mainloop/sm90_gather.cuh"')
            transform = ", sm90::GatheredA"
        if self._has_word_loader:
            includes.append(f'#include "{_WORD_LOADER}"')
        if self._has_copying_producer:
            includes.append('#include "mainloop/sm90_copying.cuh"')
        if self.traits.scale_depth:
            includes.append('#include "mainloop/sm90_scales.cuh"')
            # An operand without scales is given the other's, and reads none.
            names = [
                f"p.{name}_scales"
                for name, x in zip("ab", self.traits.operands, strict=True)
                if x.scale_block
            ]
            after.append(f"sm90::load_scales<{scheduler}>(p, {names[0]}, {names[-1]});")
            transform = ", void, sm90::BlockScales"
        mainloop, epilogue = "sm90", f"{self.epilogue_class}<Fusion, sm90::strips, 64, Config::tile_n>"
        if self.most_cluster_slices:
            mainloop, epilogue = "sm90_split", "sm90::SplitEpilogue<Fusion>"
        run = "run_copying" if self._has_copying_producer else "run"
        return "\n".join([*includes, f'#include "mainloop/{mainloop}.cuh"']), [
            *before,
            f"using Epilogue = {epilogue};",
            f"sm90::{run}<{scheduler}, {loaders}, Epilogue{transform}>(p);",
            *after,
        ]

    @property
    def instruction_shape(self) -> Tile:
        return 64, self.tile[1], 32 // self.a.dtype.size

    @property
    def multiply_adds(self) -> float:
        is_exposed = self.promotes and (self.pingpong or self.threads.mma_warps == 4)
        span = scale_span(self.traits, self.tile, 1)
        scaling = min(MOST_SCALING_PENALTY, 1 + SCALE_COST * max(0, self.tile[1] / span - 3)) if span else 1
        return MULTIPLY_ADDS / (PROMOTION_PENALTY if is_exposed else 1) / scaling * 2 / self.a.dtype.size

    @property
    def feed_bytes(self) -> int:
        m, n, k = self.tile
        transposed = m * self.a.is_transposed + n * self.b.is_transposed  # Each is read and written.
        return (m // 64 * (64 + n) + 2 * transposed) * k * self.a.dtype.size


def _straddles_lines(traits: Traits) -> bool:
    rows = (x.k_major if x.k_major.are_readable else x.mn_major for x in traits.operands if x.is_plain)
    return any(x.are_readable and x.alignment < 128 for x in rows)


def _beyond_im2col(patches: PatchTraits, dtype: DType) -> str | None:
    box = TRANSPOSED_BOX if dtype is F32 else 16
    if patches.pitch and (patches.taps > 1 or dtype is F32) and patches.pitch % box:
        return f"a group's channels are no multiple of {box}, so a TMA box would span two taps"
    if not patches.pitch and patches.has_groups and patches.channels * dtype.size % 32:
        return "a group's channels are no multiple of 32 bytes, so TMA would read into the next group"
    if patches.stride > 8 or patches.reach > 255 or not all(-128 <= x <= 127 for x in patches.corners):
        return "TMA takes strides up to 8, and filters that reach 127 pixels past either edge at most"
    return None
