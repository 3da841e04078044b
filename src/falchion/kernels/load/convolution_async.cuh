// Gathers an implicit GEMM's operands with cp.async (im2col on the fly).
#pragma once
#include "load/matrix_async.cuh"
#include "load/patches.cuh"

// K runs over the taps and their channels or, if the tile is MN-major, over the filter's positions.
template <class Operand, class Source>
struct AsyncPatchLoader : AsyncLoader<typename Operand::Tile> {
  using Tile = typename Operand::Tile;
  const Source& source;
  Position next;
  Tap tap;

  FL_DEVICE AsyncPatchLoader(const Source& source, const Work& work)
      : source(source),
        next(stored_position<Operand>(work).moved(this->row, this->column)),
        tap(source, next.column) {}

  FL_DEVICE void load_step(u32 tile, bool wanted) {
    const auto* channel = source.data + next.batch[0] * source.strides[3] + tap.channel;
    const int left = source.extents[4] - tap.channel;
    FL_UNROLL
    for (int down = 0; down < Tile::rows; down += this->rows_per_pass) {
      const Pixel pixel(source, Corner(source, next.row + down), tap);
      this->copy(tile, down, channel + pixel.offset, wanted & pixel.inside && left > 0, left);
    }
    if constexpr (Tile::mn_major)
      next.row += Tile::depth;
    else
      tap.advance(source);
  }
};

template <class Operand, class Source>
struct AsyncFilterLoader : AsyncLoader<typename Operand::Tile> {
  using Tile = typename Operand::Tile;
  const Source& source;
  const int group, start;
  Tap tap;

  FL_DEVICE AsyncFilterLoader(const Source& source, const Work& work)
      : source(source),
        group(work.tile.batch[0]),
        start(Operand::start(work.tile)),
        tap(source, work.first_step * Config::tile_k) {}

  FL_DEVICE void load_step(u32 tile, bool wanted) {
    const int row = this->row + (Tile::mn_major ? tap.channel : start);
    const int column = this->column + (Tile::mn_major ? start : tap.channel);
    const int matrix[3] = {group, tap.at[0], tap.at[1]};
    const auto* from = source.data + dot(matrix, source.batch_strides) + row * source.row_stride + column;
    const int left = source.columns - column;
    FL_UNROLL
    for (int down = 0; down < Tile::rows; down += this->rows_per_pass)
      this->copy(tile, down, from + down * source.row_stride, wanted & (row + down < source.rows) && left > 0,
                 left);
    tap.advance(source);
  }
};
