// Loads a matrix whose rows start on only 4 bytes, which neither TMA nor a 16-byte cp.async can read.
#pragma once
#include "hw/async_copy.cuh"
#include "load/operands.cuh"

// The first `Threads` threads of the CTA take part, and each copies one word of a row in every box.
template <class Operand, int Threads>
struct UnalignedLoader {
  using Tile = typename Operand::Tile;
  using T = typename Tile::Element;
  static constexpr int word = 4 / size_of<T>, threads_per_row = Tile::box_width / 4;
  static constexpr int rows_per_pass = Threads / threads_per_row;

  // This thread's position in the first pass.
  const int row = u32(hw::thread_index()) / threads_per_row;
  const int column = u32(hw::thread_index()) % threads_per_row * word;
  const T* from;  // Its address in the next tile.
  i64 row_stride;
  int rows_left, columns_left;  // From there to the matrix's edges.

  template <class Matrix>
  FL_DEVICE UnalignedLoader(const Matrix& matrix, const Work& work) : row_stride(matrix.row_stride) {
    const Position start = stored_position<Operand>(work).moved(row, column);
    from = address_of(matrix, start);
    rows_left = matrix.rows - start.row;
    columns_left = matrix.columns - start.column;
  }

  // Zero-fills out of bounds.
  FL_DEVICE void load_step(u32 tile) {
    const T* source = from;
    FL_UNROLL
    for (int down = 0; down < Tile::rows; down += rows_per_pass) {
      if (down + rows_per_pass > Tile::rows && row + down >= Tile::rows) break;
      FL_UNROLL
      for (int box = 0; box < Tile::boxes; ++box) {
        const int right = box * Tile::box_columns, left = columns_left - right;
        const int bytes = Config::ragged_rows ? lesser(word, left) * size_of<T> : 4;
        hw::copy_word_async(Tile::address(tile, row, column, down) + box * Tile::box_bytes, source + right,
                            down < rows_left && left > 0 ? bytes : 0);
      }
      // Otherwise every pass's address would be kept in registers.
      source =
          reinterpret_cast<const T*>(hw::opaque(reinterpret_cast<u64>(source + rows_per_pass * row_stride)));
    }
    (Tile::mn_major ? rows_left : columns_left) -= Tile::depth;
    from += Tile::depth * (Tile::mn_major ? row_stride : 1);
  }
};
