"""The tiles that Hopper's family offers the tuner."""

from falchion.codegen.kernel import Sides, Tile, can_transform
from falchion.core.tensor import ceil_div, round_up
from falchion.lowering.traits import Traits

TILES: dict[str, Sides] = {
    "cooperative": [
        (128, 256), (256, 128), (128, 192), (192, 192), (128, 128), (128, 96), (128, 64), (128, 32),
        (128, 16), (64, 128), (64, 64), (64, 32), (64, 16),
    ],
    "pingpong": [(128, 192), (128, 160), (128, 128), (64, 256), (128, 64), (64, 128)],
}  # fmt: skip
# Layers have few channels and many pixels, so more shapes are needed to fill the waves.
CONVOLUTION_TILES = [(256, 64), (256, 16), (64, 192), (192, 128)]
# For swapped groups: an expert's weights as the rows, and its few tokens as the columns.
FEW_TOKEN_TILES = [(m, n) for m in (256, 128, 64) for n in (64, 32, 16)]
# For quantised weights as the rows, and many tokens as the columns. A wide tile has too few deep stages.
WIDE_TRANSFORM_TILES = [
    (128, 256, 64), (128, 224, 64), (128, 192, 64), (128, 160, 128), (192, 128, 128), (192, 96, 128),
    (64, 256, 64),
]  # fmt: skip
# A matmul of about one wave needs a width that leaves few SMs idle.
FILLING_TILES = [
    (128, 224), (128, 176), (128, 160), (128, 144), (128, 112), (128, 80), (192, 128), (192, 96), (192, 64),
    (64, 192), (64, 160), (64, 96), (64, 48),
]  # fmt: skip
# For a small result with a long K, in clusters of 4 and 8.
SPLIT_TILES = {(128, 128), (128, 96), (128, 64), (64, 192), (64, 128), (64, 96), (64, 64)}
# These (tile, cluster, schedule, swap) suit every M of a matmul. They go with the cost model's constants:
# after a fit, a test counts the kernels that a changing M needs.
PREFERRED = {
    ((64, 16), (1, 1), "cooperative", True),
    ((64, 16), (2, 1), "cooperative", True),
    ((64, 32), (1, 1), "cooperative", True),
    ((64, 32), (2, 1), "cooperative", False),
    ((64, 32), (2, 1), "cooperative", True),
    ((64, 48), (1, 1), "cooperative", False),
    ((64, 48), (1, 2), "cooperative", True),
    ((64, 64), (1, 1), "cooperative", False),
    ((64, 64), (1, 1), "cooperative", True),
    ((64, 64), (1, 2), "cooperative", True),
    ((64, 96), (1, 2), "cooperative", True),
    ((64, 256), (1, 2), "pingpong", False),
    ((128, 128), (1, 2), "pingpong", False),
    ((128, 176), (1, 1), "cooperative", False),
    ((128, 192), (2, 1), "pingpong", False),
    ((128, 224), (2, 1), "cooperative", False),
    ((128, 256), (2, 1), "cooperative", False),
    ((192, 96), (1, 1), "cooperative", False),
}


def candidates(tiles: list[Tile], traits: Traits, schedule: str) -> list[Tile]:
    """`tiles` are the schedule's `TILES`, each with its K."""
    if traits.grouped_axis == "n" and not can_transform(traits):
        depth = tiles[0][2]
        return [(*sides, k) for sides in FEW_TOKEN_TILES for k in (depth, 2 * depth)]
    if schedule == "pingpong" and traits.has_gather and len(traits.epilogue.results) > 1:
        tiles = [x for x in tiles if x[0] * x[1] <= 128 * 128]  # Larger ones leave too few registers.
    if schedule == "cooperative" and can_transform(traits):
        tiles += WIDE_TRANSFORM_TILES
    if traits.patches or traits.grouped_axis:
        depth, n = tiles[0][2], traits.fixed_n
        tiles += [(*sides, depth) for sides in CONVOLUTION_TILES if traits.patches]
        # N does not vary, so tiles are trimmed to it at no cost in compiles.
        trimmed = [(x[0], round_up(ceil_div(n, ceil_div(n, x[1])), 16), depth) for x in tiles if n]
        return list(dict.fromkeys(tiles + trimmed))
    if traits.listed or schedule == "pingpong":
        return tiles
    square = [x for x in tiles if x[:2] == (64, 64)]  # Programs pick it from `plan.tile_descriptions()`.
    if traits.depth and not can_transform(traits):
        tiles += [(*sides, tiles[0][2]) for sides in FILLING_TILES]
    # A small tile's K step is doubled, or the step's overhead would dominate.
    deepest = min(traits.depth, traits.scale_depth or traits.depth)
    tiles = [(m, n, 2 * k if m * n <= 64 * 64 and 2 * k <= deepest else k) for m, n, k in tiles]
    return list(dict.fromkeys(tiles + square))
