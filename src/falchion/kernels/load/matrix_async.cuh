// Loads a matrix operand with cp.async, step by step along K. The whole CTA takes part, 16 bytes per thread.
#pragma once
#include "load/operands.cuh"

// The base of the cp.async loaders: how threads divide a tile. They cover it in passes, from the top down.
template <class Tile>
struct AsyncLoader {
  using T = typename Tile::Element;
  static constexpr int vector = 16 / size_of<T>;
  static constexpr int threads_per_row = Tile::row_bytes / 16;
  static constexpr int rows_per_pass = Config::threads / threads_per_row;
  static_assert(Config::threads % threads_per_row == 0);

  // This thread's position in the first pass.
  const int row = u32(hw::thread_index()) / threads_per_row;
  const int column = u32(hw::thread_index()) % threads_per_row * vector;

  // Copies the vector `down` rows below that position. It is zero-filled unless `inside`, and past
  // `columns_left`.
  FL_DEVICE void copy(u32 tile, int down, const T* from, bool inside, int columns_left) const {
    // A size other than 0 or 16 takes several more instructions for each copy.
    const int bytes = Config::ragged_rows ? lesser(vector, columns_left) * size_of<T> : 16;
    if (rows_per_pass <= Tile::rows || row < Tile::rows)
      hw::copy_async(Tile::address(tile, row, column, down), from, inside ? bytes : 0);
  }
};

template <class Operand>
struct AsyncMatrixLoader : AsyncLoader<typename Operand::Tile> {
  using Tile = typename Operand::Tile;
  using T = typename Tile::Element;
  using AsyncLoader<Tile>::rows_per_pass;

  const T* from;  // This thread's address in the next tile.
  i64 row_stride;
  int rows_left, columns_left;  // From there to the matrix's edges.

  template <class Matrix>
  FL_DEVICE AsyncMatrixLoader(const Matrix& matrix, const Work& work) : row_stride(matrix.row_stride) {
    const Position start = stored_position<Operand>(work).moved(this->row, this->column);
    from = reinterpret_cast<const T*>(address_of(matrix, start));  // Packed bytes may differ in sign.
    rows_left = matrix.rows - start.row;
    columns_left = matrix.columns - start.column;
  }

  // Zero-fills out of bounds, and everywhere unless `wanted`. It has no branch, so the compiler can
  // interleave the copies with the math.
  FL_DEVICE void load_step(u32 tile, bool wanted) {
    const int rows = wanted && columns_left > 0 ? rows_left : 0;
    const T* source = from;
    FL_UNROLL
    for (int down = 0; down < Tile::rows; down += rows_per_pass) {
      this->copy(tile, down, source, down < rows, columns_left);
      source += rows_per_pass * row_stride;
      // Otherwise each address is made by multiplies, which slow the MMAs.
      if constexpr (Config::chains_addresses)
        source = reinterpret_cast<const T*>(hw::opaque(reinterpret_cast<u64>(source)));
    }
    (Tile::mn_major ? rows_left : columns_left) -= Tile::depth;
    from = Tile::mn_major && rows_per_pass <= Tile::rows
               ? source
               : from + Tile::depth * (Tile::mn_major ? row_stride : 1);
  }
};
