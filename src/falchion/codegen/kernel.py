"""The base of the kernel families: all that follows from a GEMM's traits and a config, but no size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from falchion.codegen.operands import Placement, place_image, place_in_order, place_matrix
from falchion.codegen.params import Member
from falchion.codegen.staging import (
    Buffers,
    choose_chunk_columns,
    fitted,
    lay_out_staging,
    with_less_staging,
)
from falchion.core.config import Config
from falchion.core.dtypes import F16, F32, FP8, HALF, I16, INT8, DType
from falchion.core.errors import ConfigError
from falchion.core.problem import accumulator_type
from falchion.core.target import Target
from falchion.core.tensor import Tensor, round_up
from falchion.lowering.gemm import Gemm
from falchion.lowering.traits import PatchTraits, Traits, TransformTraits

Tile = tuple[int, int, int]
Sides = Sequence[tuple[int, int]]

MAX_STAGES = 32
# A K step is one swizzled row of shared memory.
STEP_BYTES = 128
# What a thread needs beside its accumulators, for addresses and counters.
WORKING_REGISTERS = 32
# What a convolution with stream-K keeps alive through its epilogue.
STREAM_K_REGISTERS = 24
# In split-K's reduction kernel one warp stores each chunk while nothing else runs, so narrow ones end sooner.
REDUCTION_COLUMNS = 32
# With this many long functions, such as exp or erf, an unrolled epilogue outgrows the instruction cache.
# Rolling a shorter one costs about 5%.
FEWEST_ROLLED_FUNCTIONS = 2
# A transform's K step: one swizzled row of int8, and the usual block of scales.
TRANSFORM_DEPTH = 128
# A thread keeps a transform's arguments in registers, which limits how many a step can have.
MAX_TRANSFORM_VALUES = 8


class Threads(NamedTuple):
    """A CTA's threads."""

    total: int
    mma_warps: int
    warp_rows: int  # The part of a tile that an MMA warp holds,
    warp_columns: int
    accumulator_registers: int  # and what that takes of each of its threads' registers.
    registers: int  # How many each thread has in all.
    resident: int  # How many CTAs' registers fit one SM.


def require(condition: bool, tile: Tile, rule: str) -> None:
    if not condition:
        raise ConfigError(f"tile {tile} is not possible: {rule}")


class Kernel(ABC):
    """A subclass is a family. Making one raises ConfigError if the config cannot run.

    `traits` are of the GEMM as the kernel sees it: swapped, if the config says so. `config.stages` may be
    None, for as many as pay. The config's other fields must be set.
    """

    family: ClassVar[str]
    has_tensor_cores: ClassVar[bool] = True
    # From this compute capability on, a newer family replaces it, and it runs only if a config names it.
    replaced_from: ClassVar[float] = math.inf
    uses_tma: ClassVar[bool] = False
    scales_accumulators: ClassVar[bool] = False  # Whether it takes operands with block scales.
    is_persistent: ClassVar[bool] = False  # Whether each CTA stays on its SM and takes tile after tile.
    # The (M, N) of the tiles to consider, for each schedule. A short list means few compiles as sizes vary.
    TILES: ClassVar[Mapping[str, Sides]]
    # Tiles for quantised weights as the rows, and a few tokens as the columns.
    NARROW_TILES: ClassVar[Sides] = ()
    # Larger tiles than these leave no registers for a transform.
    LARGEST_TRANSFORM_TILES: ClassVar[Sides] = ()
    COPYING_THREADS: ClassVar[str] = "Config::threads"  # How many issue cp.async, in C++.

    def __init__(self, traits: Traits, config: Config, target: Target) -> None:
        assert config.tile and config.cluster and config.split_k
        self.traits, self.config, self.target = traits, config, target
        self.accumulator = accumulator_type(traits.a.dtype, traits.b.dtype)
        self.tile, self.cluster, self.cluster_size = config.tile, config.cluster, math.prod(config.cluster)
        self.pingpong = config.schedule == "pingpong"
        # Split-K divides every tile's K among CTAs, and stream-K only that of the last wave's tiles.
        self.has_whole_tiles = config.split_k == 1 and traits.depth > 0
        self.has_split_tiles = bool(config.stream_k) or not self.has_whole_tiles
        if why := self.why_unavailable(traits, target):
            raise ConfigError(f"family {self.family!r} cannot run this problem: {why}")
        self._check_options()

        type_a, type_b = self.multiplied_types(traits, target)
        self.transform = None if self.pingpong else self.transform_of(traits, self.tile)
        self.threads = self._divide_tile(type_a)
        self._check_fold()
        self.spare_registers = self.threads.registers - self.threads.accumulator_registers - WORKING_REGISTERS
        self.a_packing = 2 if self.transform and self.transform.nibbles else 1  # Values in a stored element.
        self.a, self.b = self.operands = self._placement(type_a, 0), self._placement(type_b, 1)
        # What a K step takes of each of the tile's rows, and of its columns.
        a_size = self.transform.source.dtype.size if self.transform else type_a.size
        self.step_bytes = self.tile[2] * a_size // self.a_packing, self.tile[2] * type_b.size
        self.stage_bytes = sum(round_up(self.tile[side] * self.step_bytes[side], 1024) for side in (0, 1))

        self.chunk_columns = self._widest_chunk()
        self.arrays = tuple(fitted(array, self.chunk_columns) for array in traits.arrays)
        self.stages = config.stages or self._most_useful_stages()
        if self._bytes_needed(self.stages, Buffers()) > target.shared_bytes:
            # Stored tuning records may give the stages all the room. Those for NCHW images assume im2col.
            self.chunk_columns = self._widest_chunk(STREAM_K_REGISTERS * bool(config.stream_k))
            self.arrays = tuple(with_less_staging(fitted(x, self.chunk_columns)) for x in traits.arrays)
        self.buffers = self._most_buffers()
        self.staging = lay_out_staging(self.arrays, self.chunk_columns, self.buffers)
        self.shared_bytes = self._bytes_needed(self.stages, self.buffers)
        self._check_shared_memory()
        self.resident_blocks = min(self.threads.resident, target.shared_bytes // self.shared_bytes)
        self.sm_count = target.sm_count if self.is_crowded else traits.sm_share or target.sm_count
        self.wave = max(1, self._clusters_at_once())

    # What the family supports.

    @classmethod
    def why_unavailable(cls, traits: Traits, target: Target) -> str | None:
        if traits.scale_depth and not cls.scales_accumulators:
            return "it cannot put block scales on its accumulators"
        if not cls.has_tensor_cores:
            return None
        if traits.a.dtype is F32 and traits.precision is None:
            return 'tensor cores would round f32 operands; ask for precision="tf32" or "3xtf32"'
        if traits.is_depthwise:
            return "a depthwise convolution has no matrices for tensor cores to multiply"
        if cls.multiplied_types(traits, target)[0] is I16:
            return "tensor cores cannot accumulate 8-bit integers over an image's pixels"
        return None

    @classmethod
    def multiplied_types(cls, traits: Traits, target: Target) -> tuple[DType, DType]:
        """The types that the mainloop reads. An operand of another type is widened first, which is exact."""
        a, b = traits.a.dtype, traits.b.dtype
        if a in HALF or b in HALF:
            return (a, a) if a in HALF else (b, b)
        # No instruction reads 8-bit operands whose K is not contiguous, and an image cannot be transposed.
        over_pixels = traits.reduces_over_pixels and not traits.is_depthwise
        if a in FP8 and (over_pixels or not cls._multiplies_fp8(traits, target)):
            return F16, F16
        return (I16, I16) if over_pixels and a in INT8 else (a, b)

    @classmethod
    def _multiplies_fp8(cls, traits: Traits, target: Target) -> bool:
        return False

    @classmethod
    def transform_of(cls, traits: Traits, tile: Tile) -> TransformTraits | None:
        """The GEMM's transform, if a cooperative kernel with this tile runs it."""
        fits = tile[2] >= 64 and any(tile[0] <= m and tile[1] <= n for m, n in cls.LARGEST_TRANSFORM_TILES)
        return traits.transform if fits and can_transform(traits, tile[2]) else None

    # Its candidates.

    @classmethod
    def tiles(cls, traits: Traits, target: Target, schedule: str) -> list[Tile]:
        sides, depth = cls.TILES.get(schedule, cls.TILES["cooperative"]), cls.step_depth(traits, target)
        if schedule == "pingpong" or not can_transform(traits):
            return [(m, n, depth) for m, n in sides]
        deep = [(m, n, TRANSFORM_DEPTH) for m, n in (*sides, *cls.NARROW_TILES)]
        return [tile if cls.transform_of(traits, tile) else (*tile[:2], depth) for tile in deep]

    @classmethod
    def clusters(cls, traits: Traits) -> Sides:
        return [(1, 1)]

    @classmethod
    def split_clusters(cls, traits: Traits, tile: Tile) -> Sides:
        """Further clusters for a cooperative tile, which are worth ranking only with split-K."""
        return []

    @classmethod
    def step_depth(cls, traits: Traits, target: Target, step_bytes: int = STEP_BYTES) -> int:
        """A K step holds one tap's channels at most, so few channels call for a shorter one."""
        size = cls.multiplied_types(traits, target)[0].size
        if traits.patches and not traits.reduces_over_pixels:
            while step_bytes > 32 and not cls._suits_channels(traits.patches[0], step_bytes // size):
                step_bytes //= 2
        return traits.scale_depth or step_bytes // size

    @classmethod
    def _suits_channels(cls, patches: PatchTraits, depth: int) -> bool:
        return depth < 2 * patches.channels

    @property
    def is_preferred(self) -> bool:
        """Whether it wins near ties, so that sizes which vary need few compiles."""
        return False

    # Its threads and shared memory.

    @abstractmethod
    def _divide_tile(self, dtype: DType) -> Threads: ...

    @abstractmethod
    def _most_useful_stages(self) -> int: ...

    @abstractmethod
    def _bytes_needed(self, stages: int, buffers: Buffers) -> int: ...

    def _most_buffers(self) -> Buffers:
        return Buffers()

    def _staging_bytes(self, buffers: Buffers) -> int:
        return lay_out_staging(self.arrays, self.chunk_columns, buffers).bytes * self.threads.mma_warps

    def _clusters_at_once(self) -> int:
        return self.sm_count * self.resident_blocks // self.cluster_size

    @property
    def is_crowded(self) -> bool:
        """Whether no register is free for stream-K's scheduler, or for finding parameters in a table."""
        return False

    @property
    def may_reduce_in_cluster(self) -> bool:
        """Whether split-K's slices could be a cluster, and need no reduction kernel."""
        return False

    @property
    def most_cluster_slices(self) -> int:
        """How many slices its shared memory could take in that case, or 0."""
        return 0

    @property
    def stores_with_tma(self) -> bool:
        return False

    @property
    def stages_whole_inputs(self) -> bool:
        """Whether all of a tile's chunks of each staged input are in shared memory at once."""
        return False

    @property
    def tma_inputs(self) -> dict[int, str]:
        """The arrays that TMA loads, by position, each with the last arguments of its `TmaInput`."""
        return {}

    @property
    def runs_prologue(self) -> bool:
        """Whether the mainloop runs A's prologue, which then needs no pass of its own."""
        return bool(self.transform) and self.traits.a.dtype is self.a.dtype

    @property
    def rolls_epilogue(self) -> bool:
        """A very long epilogue loops over its chunks, if there are registers for a copy of one."""
        return self.has_long_epilogue and self.spare_registers >= self.chunk_columns // 2

    @property
    def has_long_epilogue(self) -> bool:
        nodes = [node for node in self.traits.epilogue.nodes if node.is_function and not node.halved]
        functions = sum(2 if node.op in ("sin", "cos") else 1 for node in nodes)
        return functions >= FEWEST_ROLLED_FUNCTIONS and not self.traits.epilogue.fold

    @property
    def epilogue_class(self) -> str:
        return "FoldedEpilogue" if self.traits.epilogue.fold else "WarpEpilogue"

    @property
    def halves(self) -> int:
        """How many accumulators each element of the epilogue has."""
        return self.traits.epilogue.fold.parts if self.traits.epilogue.fold else 1

    @property
    def loads_halves(self) -> bool:
        """Whether a tile has the same columns of both halves of B."""
        return bool(self.traits.epilogue.fold and self.traits.epilogue.fold.halves == "outer")

    @property
    def unit_columns(self) -> int:
        """What a warp takes of a tile where it runs the epilogue alone, or after split-K."""
        graph = self.traits.epilogue
        if not graph.needs_whole_runs:
            return self.chunk_columns
        return self.tile[1] if self.traits.depth else graph.pitch

    def _check_fold(self) -> None:
        graph, (_, n, k) = self.traits.epilogue, self.tile
        if graph.needs_whole_runs:
            run = self.halves * (graph.pitch if graph.has_short_reduction or not self.loads_halves else 8)
            require(
                n % run == 0, self.tile, f"the epilogue combines columns, and needs a multiple of {run} for N"
            )
        if self.loads_halves:
            size = self.multiplied_types(self.traits, self.target)[1].size
            require(k * size <= STEP_BYTES, self.tile, f"a split takes at most {STEP_BYTES} bytes along K")

    def _widest_chunk(self, kept_registers: int = 0) -> int:
        has_k, gaps = self.traits.depth > 0, self.traits.gaps(1)
        run = math.gcd(self.threads.warp_columns if has_k else self.tile[1], (gaps and gaps.pitch) or 0)
        if self.traits.epilogue.fold:
            run = math.gcd(run // self.halves, self.traits.epilogue.pitch)
        if has_k and not self.has_whole_tiles:
            run = math.gcd(run, REDUCTION_COLUMNS)
        return choose_chunk_columns(self.traits.arrays, run, self.spare_registers - kept_registers)

    # Its loaders.

    @abstractmethod
    def _may_be_mn_major(self, dtype: DType, side: int) -> bool: ...

    @abstractmethod
    def loader_member(self, gemm: Gemm, side: int, tensor: Tensor) -> Member:
        """`Params::a` or `b`. `tensor` is as the mainloop reads it, with aligned rows."""

    @property
    def has_gather(self) -> bool:
        return self.a.is_gathered or self.b.is_gathered

    def widest_box(self, side: int) -> int:
        """In bytes, of a swizzled box of the operand's tile in shared memory."""
        return 128

    def loaded_extent(self, side: int) -> int:
        """Of the part of the tile that one loader fills, along M or N."""
        return self.tile[side] // (2 if side and self.loads_halves else 1)

    def has_edge_map(self, side: int) -> bool:
        """Whether the loader skips the rows past the end of M or N."""
        return False

    def _placement(self, dtype: DType, side: int) -> Placement:
        """A loader can gather only among contiguous rows. Otherwise the staging copy gathers."""
        placement, gathers_k = self._place(dtype, side), self.traits.operands[side].gathers_k
        if gathers_k is None or placement.why_copied:
            return placement
        if placement.mn_major == gathers_k and (gathers_k or self.traits.grouped_axis != "k"):
            return placement._replace(is_gathered=True)
        return placement._replace(
            why_copied=f"this kernel cannot gather it along {'K' if gathers_k else 'M or N'}"
        )

    def _place(self, dtype: DType, side: int) -> Placement:
        x = self.traits.operands[side]
        if self.transform and not side:
            source = self.transform.source
            return place_matrix(source, source.dtype, True)._replace(dtype=dtype)
        if x.patches:
            return place_image(x, dtype)
        # A group's first row need not start a vector.
        allowed = self._may_be_mn_major(dtype, side) and side != self.traits.grouped_side
        if side and self.loads_halves:  # Each half of the tile must be whole boxes.
            allowed &= self.loaded_extent(1) * dtype.size % STEP_BYTES == 0
        if self.traits.listed:
            return place_in_order(x, dtype, allowed and self.traits.listed.mn_major[side])
        return place_matrix(x, dtype, allowed)

    # Its source.

    @abstractmethod
    def constants(self, ragged_rows: bool) -> dict[str, int]:
        """Its own members of the C++ struct `Config`."""

    @abstractmethod
    def mainloop(self, scheduler: str) -> tuple[str, list[str]]:
        """The includes that the kernel needs, and the statements of its body."""

    def has_ragged_rows(self, a: Tensor, b: Tensor) -> bool:
        """Whether a loader must mask a part of a vector."""
        return False

    def _loaders(self, suffix: str) -> tuple[str, str]:
        """The header in kernels/load/, and the two loader classes, which end in `Tma` or `Async`."""
        traits, types = self.traits, []
        for name, x, placement in zip("ab", traits.operands, self.operands, strict=True):
            kind = "Patch" if x.patches else "Filter" if x.is_filters else "Matrix"
            kind = "Group" if traits.grouped_axis == "k" else kind
            source = f", decltype(Params::{name})" if self.uses_tma or not x.is_plain else ""
            operand = f"Operand{name.upper()}"
            operand = f"sm90::Transposed<{operand}>" if placement.is_transposed else operand
            if placement.is_gathered:
                types.append(f"GatherLoader<{operand}, decltype(Params::{name}), {self.COPYING_THREADS}>")
            elif placement.is_in_words:
                types.append(f"UnalignedLoader<{operand}, {self.COPYING_THREADS}>")
            else:
                types.append(f"{suffix}{kind}Loader<{operand}{source}>")
        if self.loads_halves:
            source = ", decltype(half_of(p.b))" * self.uses_tma
            types[1] = f"{suffix}HalvesLoader<{suffix}MatrixLoader<HalfOfB{source}>>"
        header = "matrix" if traits.a.is_plain and traits.b.is_plain else "convolution"
        header = "groups" if traits.grouped_axis == "k" else header
        return f"load/{header}_{suffix.lower()}.cuh", ", ".join(types)

    # Its cost.

    @property
    @abstractmethod
    def instruction_shape(self) -> Tile: ...

    @property
    @abstractmethod
    def multiply_adds(self) -> float:
        """In a clock of one SM."""

    @property
    @abstractmethod
    def feed_bytes(self) -> int:
        """What a CTA's MMA warps read from shared memory in a K step."""

    def _check_options(self) -> None:
        split_k, stream_k = self.config.split_k, self.config.stream_k
        if self.traits.grouped_axis and (split_k != 1 or stream_k):
            raise ConfigError("split_k and stream_k need sizes that the host knows, and so take no offsets")
        if split_k != 1 and stream_k:
            raise ConfigError(f"split_k={split_k} and stream_k=True both split K; choose one")

    def _check_shared_memory(self) -> None:
        if not 2 <= self.stages <= MAX_STAGES:
            raise ConfigError(f"stages is {self.stages}; expected 2 to {MAX_STAGES}")
        if self.shared_bytes > self.target.shared_bytes:
            raise ConfigError(
                f"tile {self.tile} with {self.stages} stages needs {self.shared_bytes} bytes of shared "
                f"memory, and {self.target.arch} has {self.target.shared_bytes}"
            )


def can_transform(traits: Traits, depth: int = TRANSFORM_DEPTH) -> bool:
    """Whether the GEMM has a transform, and a K step of this depth has few enough values of its arguments."""
    if not traits.transform:
        return False
    return sum(depth // span if span else 1 for span in traits.transform.spans(depth)) <= MAX_TRANSFORM_VALUES
