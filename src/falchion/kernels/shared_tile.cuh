// A tile's layout in shared memory. TMA, wgmma and ldmatrix all use this one layout.
#pragma once
#include "hw/memory.cuh"

// The tile is divided into TMA boxes, side by side, whose rows are at most `Widest` bytes. In a box, the
// 16-byte units of each row are swizzled, so that a column of them has no bank conflicts.
template <class T, int Rows, int Columns, int Widest = 128>
struct SharedTile {
  using Element = T;
  static constexpr int rows = Rows;
  static constexpr int row_bytes = Columns * size_of<T>;
  static constexpr int box_width = row_bytes % Widest ? row_bytes & -row_bytes : Widest;
  static constexpr int boxes = row_bytes / box_width;
  static constexpr int box_columns = Columns / boxes;
  static constexpr int box_bytes = Rows * box_width;
  static constexpr int bytes = Rows * row_bytes;

  static FL_DEVICE u32 offset(u32 row, u32 column) {
    const u32 swizzle = row / (128 / box_width) % (box_width / 16) * 16;
    return column / box_columns * box_bytes + row * box_width + (column % box_columns * size_of<T> ^ swizzle);
  }

  // The address of the element `down` rows below (row, column). The swizzle repeats every 8 rows, so with a
  // constant `down` many accesses share one address register and differ only in the immediate offset.
  static FL_DEVICE u32 address(u32 tile, u32 row, u32 column, u32 down = 0) {
    return hw::opaque(tile + offset(row + down % 8, column)) + down / 8 * 8 * box_width;
  }
};

// One K step of A or B: `Extent` along M or N, and `Depth` along K. It keeps the order that it has in global
// memory: K-major or, if `MnMajor`, contiguous along M or N.
template <class T, int Extent, int Depth, bool MnMajor, int Widest = 128>
struct OperandTile : SharedTile<T, MnMajor ? Depth : Extent, MnMajor ? Extent : Depth, Widest> {
  static constexpr int depth = Depth;
  static constexpr bool mn_major = MnMajor;

  static FL_DEVICE u32 at(u32 mn, u32 k) {
    return MnMajor ? OperandTile::offset(k, mn) : OperandTile::offset(mn, k);
  }

  // The address of the element (mn + mn_ahead, k + k_ahead). Pass the constant parts as the last two.
  static FL_DEVICE u32 element(u32 tile, u32 mn, u32 k, u32 mn_ahead, u32 k_ahead) {
    return MnMajor ? OperandTile::address(tile, k, mn + mn_ahead, k_ahead)
                   : OperandTile::address(tile, mn, k + k_ahead, mn_ahead);
  }
};
