// Loads a matrix operand with cp.async, step by step along K. The whole block takes part, 16 bytes a thread.
#pragma once
#include "load/operands.cuh"

template <class Operand>
struct AsyncMatrixLoader {
  using Tile = typename Operand::Tile;
  using T = typename Tile::Element;
  static constexpr int vector = 16 / size_of<T>;
  static constexpr int threads_per_row = Tile::row_bytes / 16;
  static constexpr int rows_per_pass = Config::threads / threads_per_row;
  static_assert(Config::threads % threads_per_row == 0);

  // This thread's place in the tile, and the address of that place in the next tile.
  const int row = u32(hw::thread_index()) / threads_per_row;
  const int column = u32(hw::thread_index()) % threads_per_row * vector;
  const T* from;
  i64 row_stride;
  int rows_left, columns_left;  // In the matrix, from the next tile's corner.

  template <class Matrix>
  FL_DEVICE AsyncMatrixLoader(const Matrix& matrix, const Work& work) : row_stride(matrix.row_stride) {
    const Position corner = stored_position<Operand>(work);
    from = address_of(matrix, corner.moved(row, column));
    rows_left = matrix.rows - corner.row;
    columns_left = matrix.columns - corner.column;
  }

  FL_DEVICE void load_step(u32 tile) {
    // Most tiles are clear of the edges, and masking would take issue slots from the arithmetic.
    if (rows_left >= Tile::rows && columns_left >= threads_per_row * vector)
      copy_rows(tile, Tile::rows, vector);
    else
      copy_rows(tile, rows_left, greater(0, lesser(vector, columns_left - column)));
    (Tile::mn_major ? rows_left : columns_left) -= Tile::depth;
    from += Tile::mn_major ? Tile::depth * row_stride : Tile::depth;
  }

  // Whatever lies past `rows` or `elements` becomes zero.
  FL_DEVICE void copy_rows(u32 tile, int rows, int elements) const {
    if (rows_per_pass > Tile::rows && row >= Tile::rows) return;
    FL_UNROLL
    for (int down = 0; down < Tile::rows; down += rows_per_pass) {
      const int bytes = rows == Tile::rows || row + down < rows ? elements * size_of<T> : 0;
      hw::copy_async(tile + Tile::offset(row + down, column), from + down * row_stride, bytes);
    }
  }
};
