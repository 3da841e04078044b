// The loaders of a Hopper wgrad whose tile of x is one row of a filter: three taps of 64 channels. im2col
// would read each pixel three times. Here a K step is a block of 8 x 8 positions instead, stored column by
// column, and x's block has two more columns. A tap's box is then the previous tap's, one column further on.
#pragma once
#include "shared_tile.cuh"

constexpr int block_side = 8, block_column_bytes = block_side * 128;

// x's tile, which has 0 for its widest box. The loaders' header must see this first.
template <class T, int Extent, int Depth>
struct OperandTile<T, Extent, Depth, true, 0> : OperandTile<T, Extent, Depth, true> {
  static constexpr int box_bytes = block_column_bytes;
  static FL_DEVICE u32 at(u32 mn, u32 k) { return mn / 64 * box_bytes + k * 128; }
};

#include "load/matrix_tma.cuh"

// The tensor map's axes are channels, height, width and images.
template <class Operand, class Source>
struct TmaBlockLoader : TmaLoader<Operand> {
  using Tile = typename Operand::Tile;
  static constexpr bool has_halo = Tile::box_bytes == block_column_bytes;
  static constexpr int boxes = has_halo ? 1 : Tile::boxes;
  static constexpr int columns = block_side + (has_halo ? Tile::boxes - 1 : 0);

  const Source& source;
  int step, channel, top, left;

  FL_DEVICE TmaBlockLoader(const Source& source, const Work& work)
      : TmaLoader<Operand>(work), source(source), step(work.first_step) {
    const int start = Operand::start(work.tile);
    const int own_column = this->first_row / this->own_rows * (columns / Operand::sharers);
    this->bytes = boxes * columns * block_side * Tile::box_width;
    this->first_row = own_column * block_side;
    channel = has_halo ? 0 : start;
    top = source.top + (has_halo ? start / (64 * Tile::boxes) * source.dilation : 0);
    left = source.left + own_column;
  }

  template <class Into>
  FL_DEVICE void load_step(Into into) {
    int block[3];
    unravel(step++, source.blocks, block);
    FL_UNROLL
    for (int box = 0; box < boxes; ++box) {
      const int at[4] = {channel + box * Tile::box_columns, top + block[1] * block_side,
                         left + block[2] * block_side, block[0]};
      this->load(into, box, source.map, at);
    }
  }
};
