"""The direct family: kernels/mainloop/direct.cuh, for depthwise convolutions and narrow groups.

Its tile is (lines of 16 pixels, channels, the lines that one warp takes).
"""

import math
from functools import cached_property, lru_cache

from falchion.codegen.cpp import struct_source
from falchion.codegen.epilogue import FusionWriter, epilogue_members
from falchion.codegen.families import Simt
from falchion.codegen.gemm import config_struct
from falchion.codegen.kernel import Tile, require
from falchion.codegen.names import fusion_name
from falchion.codegen.params import Member, ParameterBlock, Pointer, bound_members, divisor, int32, int64
from falchion.codegen.program import Launch, Outline, render
from falchion.codegen.reductions import reduce_launch
from falchion.codegen.staging import Buffers, choose_chunk_columns
from falchion.core.config import DIRECT, Config
from falchion.core.dtypes import F32, HALF
from falchion.core.errors import ConfigError
from falchion.core.problem import MAX_EXTENT
from falchion.core.target import Target
from falchion.core.tensor import Tensor, Workspace, ceil_div, round_up
from falchion.lowering.direct import Direct, Stencil
from falchion.lowering.gemm import Gemm
from falchion.lowering.traits import Traits

TILE_PIXELS = 16
# wgrad has few results and many parts, so its reduction kernel takes as little as one sector of each part.
SECTOR_SUMS = 8
# Several small CTAs on an SM hide each other's barriers. Four warps were fastest on every layer measured.
WARPS = 4
REGISTER_FILE, MAX_REGISTERS, MAX_STAGES = 65536, 255, 8
# What a thread needs for addresses, counters and the operands in flight.
WORKING_REGISTERS = 56
ROUNDING_REGISTERS = 32  # TF32 holds its inputs both before and after rounding.
# The driver keeps this much shared memory for each CTA.
RESERVED_BYTES = 1024


class _Epilogue(Simt):
    """The elementwise kernel whose `Fusion` a direct kernel runs. It prefetches all of a warp's chunks."""

    def __init__(self, traits: Traits, target: Target, lines: int, channels: int) -> None:
        self._lines, self._channels = lines, channels
        super().__init__(
            traits, Config(family=self.family, tile=(16, 16, 16), cluster=(1, 1), split_k=1), target
        )

    def _widest_chunk(self, kept_registers: int = 0) -> int:
        return choose_chunk_columns(self.traits.arrays, self._channels, WORKING_REGISTERS)

    def _most_buffers(self) -> Buffers:
        return Buffers(loads=self._lines * self._channels // self.chunk_columns)


class DirectKernel:
    """Making one raises ConfigError if it cannot run. `traits` are the epilogue's, and None in wgrad."""

    def __init__(
        self, stencil: Stencil, traits: Traits | None, tile: Tile, stages: int, target: Target
    ) -> None:
        self.stencil, self.tile, self.stages, self.target = stencil, tile, stages, target
        self.is_wgrad = stencil.kind == "wgrad"
        self.has_tensor_cores = (stencil.dtype in HALF or stencil.is_tf32) and target.capability >= 80
        if stencil.group > 1 and not self.has_tensor_cores:
            raise ConfigError(f"family {DIRECT!r} takes groups only in 16 bits or TF32, on sm_80 or later")
        self._packs_filters = self.has_tensor_cores and stencil.dtype in HALF and not self.is_wgrad
        if not 2 <= stages <= MAX_STAGES:
            raise ConfigError(f"stages is {stages}; expected 2 to {MAX_STAGES}")
        lines, channels, warp_lines = tile
        require(channels in (16, 32, 64), tile, f"{DIRECT} takes 16, 32 or 64 channels")
        require(lines % warp_lines == 0, tile, "a warp's lines must divide the tile's")
        require(
            warp_lines % stencil.down.phases == 0, tile, "a warp's lines must be a multiple of the stride"
        )
        require(lines // warp_lines in (1, 2, 4), tile, f"its lines must be 1, 2 or {WARPS} times a warp's")
        self.warp_channels = channels * lines // warp_lines // WARPS
        # In fprop, ldmatrix loads an odd tap for 16 channels at once.
        narrowest = max(stencil.group, 16 if self._packs_filters else 8)
        require(self.warp_channels >= narrowest, tile, f"each of {WARPS} warps needs {narrowest} channels")

        self.epilogue = _Epilogue(traits, target, warp_lines, self.warp_channels) if traits else None
        self.stage_bytes = self._stage_bytes()
        self.shared_bytes = stages * self.stage_bytes
        self.shared_bytes += WARPS * self.epilogue.staging.bytes if self.epilogue else 0
        self.registers = self._registers()
        by_registers = REGISTER_FILE // (32 * round_up(self.registers, 8)) // WARPS
        by_memory = (target.shared_bytes + RESERVED_BYTES) // (self.shared_bytes + RESERVED_BYTES)
        require(self.registers <= MAX_REGISTERS, tile, "it does not fit in the registers")
        require(by_memory > 0, tile, f"{stages} stages need {self.shared_bytes} bytes of shared memory")
        self.resident = min(by_registers, by_memory)

    @property
    def filter_registers(self) -> int:
        """For a warp's filters, or in wgrad their gradients."""
        slices = self.stencil.across.taps * max(1, self.stencil.group // 8)
        per_slice = 1 if self._packs_filters else 2
        slices = round_up(slices, 2) if self.has_tensor_cores and self.is_wgrad else slices
        return self.warp_channels // 8 * self.stencil.down.taps * slices * per_slice

    def _registers(self) -> int:
        """An estimate. The launch bounds hold the compiler to the occupancy that follows from it."""
        per_line = max(4, self.warp_channels // 4) if self.is_wgrad else self.warp_channels // 2
        values = len(self.epilogue.arrays) * self.epilogue.chunk_columns // 4 if self.epilogue else 0
        working = WORKING_REGISTERS + ROUNDING_REGISTERS * (self.stencil.is_tf32 and not self.is_wgrad)
        return self.filter_registers + self.tile[2] * per_line + values + working

    def _stage_bytes(self) -> int:
        """As `SharedImage` in load/direct_async.cuh lays them out."""
        (lines, channels, _), down, across = self.tile, self.stencil.down, self.stencil.across
        pixel_bytes = channels * self.stencil.dtype.size
        columns = round_up(across.inputs(TILE_PIXELS * across.phases), across.stride)
        gradient = lines * TILE_PIXELS * pixel_bytes * self.is_wgrad
        return round_up(down.inputs(lines) * round_up(columns * pixel_bytes, 128) + gradient, 1024)

    def tiles(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """How many cover one slab of channels, along each axis."""
        return (
            shape[0],
            ceil_div(shape[1], self.tile[0]),
            ceil_div(shape[2], TILE_PIXELS * self.stencil.across.phases),
        )

    def workers(self, shape: tuple[int, ...]) -> int:
        """The CTAs for each slab: as few as finish in the fewest turns, with all slabs running at once."""
        tiles, slabs = math.prod(self.tiles(shape)), ceil_div(shape[3], self.tile[1])
        require(tiles <= MAX_EXTENT, self.tile, f"it makes more than {MAX_EXTENT} tiles")
        return ceil_div(tiles, ceil_div(tiles, max(1, self.target.sm_count * self.resident // slabs)))

    @cached_property
    def name(self) -> str:
        stencil = self.stencil
        parts = ["falchion", DIRECT, stencil.kind, stencil.dtype.name, "x".join(map(str, self.tile))]
        return "_".join(parts + (fusion_name(self.epilogue.traits.epilogue) if self.epilogue else []))

    def _constants(self) -> str:
        lines, channels, warp_lines = self.tile
        values = {
            "group": self.stencil.group,
            "ragged_channels": self.stencil.is_ragged,
            "lines": lines,
            "channels": channels,
            "warp_lines": warp_lines,
            "warp_channels": self.warp_channels,
            "threads": 32 * WARPS,
            "stages": self.stages,
            "stage_bytes": self.stage_bytes,
        }
        for name, axis in (("down", self.stencil.down), ("across", self.stencil.across)):
            values |= {f"{field}_{name}": value for field, value in axis._asdict().items()}
        return struct_source("Direct", {"Element": self.stencil.dtype}, values)

    @cached_property
    def outline(self) -> Outline:
        unit, before = "Mma" if self.has_tensor_cores else "Fma", [self._constants()]
        if self.epilogue:
            before.append(config_struct(self.epilogue))
            after = ['#include "mainloop/direct_fprop.cuh"', FusionWriter(self.epilogue).source()]
            call = f"direct::convolve<direct::{unit}Convolution<Direct::Element>, Fusion>(p);"
        else:
            after = ['#include "mainloop/direct_wgrad.cuh"']
            call = f"direct::correlate<direct::{unit}Correlation<Direct::Element>>(p);"
        after.append(f"FL_KERNEL({self.name}, Direct::threads, {self.resident}) {{ {call} }}")
        return Outline(tuple(before), tuple(after))


_kernel_for = lru_cache(maxsize=1024)(DirectKernel)


def direct_kernel(direct: Direct, tile: Tile, stages: int, target: Target) -> DirectKernel:
    traits = direct.result.traits if isinstance(direct.result, Gemm) else None
    return _kernel_for(direct.stencil, traits, tile, stages, target)


def _image_member(image: Tensor) -> Member:
    stride, line, pixel, _ = (stride if extent > 1 else 0 for extent, stride in image.axes)
    return {
        "data": Pointer(image),
        "image_stride": int64(stride),
        "line_bytes": int32(line * image.dtype.size),
        "pixel_bytes": int32(pixel * image.dtype.size),
        "extents": int32(image.shape),
    }


def direct_launches(
    direct: Direct,
    kernel: DirectKernel,
    split_k: int,
    images: list[Tensor],
    outputs: list[Tensor],
    workspace: Workspace,
) -> list[Launch]:
    """`images` have aligned rows. `outputs` are where the epilogue stores, or wgrad's sums go."""
    (_, height, width, channels), tiles = direct.shape, kernel.tiles(direct.shape)
    slabs, workers = ceil_div(channels, kernel.tile[1]), kernel.workers(direct.shape)
    workers = min(workers, split_k) if kernel.is_wgrad else workers
    members: dict[str, Member] = {
        "input": _image_member(images[0]),
        "origin": int32(direct.origin),
        "height": int32(height),
        "width": int32(width),
        "channels": int32(channels),
        "tiles": [divisor(count) for count in tiles],
        "tile_count": int32(math.prod(tiles)),
        "slabs": divisor(slabs),
        "workers": int32(workers),
    }
    reductions = []
    if isinstance(gemm := direct.result, Gemm):
        assert direct.weights and kernel.epilogue
        strides = tuple(stride if extent > 1 else 0 for extent, stride in direct.weights.axes)
        axes = {"strides": int64(strides[:3]), "tap_strides": int32(strides[3:])}
        members["weights"] = {"data": Pointer(direct.weights), **axes}
        members |= {"m": int32(gemm.m), **epilogue_members(kernel.epilogue, gemm.epilogue.inputs, outputs)}
        members |= bound_members(gemm.bound)
    else:
        parts = workers * kernel.tile[0] // kernel.tile[2]
        partials = workspace.allocate(F32, (parts, *outputs[0].shape))
        members |= {"gradient": _image_member(images[1]), "partials": Pointer(partials, writable=True)}
        reductions.append(reduce_launch("sum", partials, parts, outputs[0], SECTOR_SUMS))
    params = ParameterBlock(members)
    source, threads = render(kernel.outline, params.declaration), 32 * WARPS
    return [Launch(kernel.name, source, params, slabs * workers, threads, kernel.shared_bytes), *reductions]
