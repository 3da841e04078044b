// Stores a result with contiguous, aligned columns, as a swapped GEMM has. The warp transposes each chunk in
// its staging area.
#pragma once
#include "convert.cuh"
#include "epilogue/chunk.cuh"
#include "hw/transpose.cuh"

template <class T, class L>
using TransposedChunk = SharedTile<T, L::columns, 16>;

template <class T, class L, class Value>
FL_DEVICE void stage_transposed(u32 buffer, const Fragment<Value, L>& values) {
  using Staged = TransposedChunk<T, L>;
  if constexpr (FL_ARCH >= 900 && size_of<T> == 2 && L::run == 2 && L::columns >= 16) {
    const u32 lane = hw::lane_index();
    FL_UNROLL
    for (int i = 0; i < L::count; i += 8) {
      Bytes16 words;
      FL_UNROLL
      for (int w = 0; w < 4; ++w) words[w] = bit_cast<u32>(convert_run<T, 2>(&values[i + 2 * w]));
      hw::store_transposed_matrices(Staged::address(buffer, lane / 16 * 8 + lane % 8, lane & 8, 2 * i),
                                    words);
    }
  } else {
    FL_UNROLL
    for (int i = 0; i < L::count; i += L::run) {
      // ptxas would pair single conversions itself, and then serialise a ping-pong kernel's wgmmas (C7514).
      const auto run = convert_run<T, L::run>(&values[i]);
      const int right = i / (2 * L::run) * 4 * L::run;
      FL_UNROLL
      for (int e = 0; e < L::run; ++e)
        hw::store_shared(Staged::address(buffer, L::column(e), L::row(i), right), run[e]);
    }
  }
}

// Each column's 16 elements are stored as whole vectors.
template <class T, class L, int Offset>
struct ColumnOutput {
  static constexpr int piece = 16 / size_of<T>, lanes_per_column = 16 / piece;
  static constexpr int columns_per_pass = 32 / lanes_per_column;

  template <class Array, class Value>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Value, L>& values) const {
    const Chunk view = L::view(chunk);
    const u32 buffer = chunk.staging + Offset;
    hw::sync_warp();  // The previous chunk has been read.
    stage_transposed<T>(buffer, values);
    hw::sync_warp();
    const int column = u32(hw::lane_index()) / lanes_per_column;
    const int row = u32(hw::lane_index()) % lanes_per_column * piece;
    const int columns_left = row < view.rows_left ? lesser(L::columns, view.columns_left) : 0;
    T* to = address_of(array, view.corner.moved(row, column));
    FL_UNROLL
    for (int right = 0; right < L::columns; right += columns_per_pass) {
      if (column + right < columns_left)
        hw::store_global(
            reinterpret_cast<Bytes16*>(to + right * array.column_stride),
            hw::load_shared<Bytes16>(TransposedChunk<T, L>::address(buffer, column, row, right)));
    }
  }
};

#if FL_ARCH >= 900
#include "hw/tma.cuh"

// As TmaOutput, through a tensor map of the transpose.
template <class T, class L, int Offset>
struct ColumnTmaOutput {
  u32 chunks_written = 0;

  template <class Value>
  FL_DEVICE void write(const TensorMap& map, const Chunk& chunk, const Fragment<Value, L>& values) {
    const u32 buffer =
        chunk.staging + Offset + chunks_written++ % Config::store_buffers * TransposedChunk<T, L>::bytes;
    hw::wait_for_tma_stores<Config::store_buffers * Config::tma_outputs - 1>();
    hw::sync_warp();
    stage_transposed<T>(buffer, values);
    hw::fence_async_proxy();
    hw::sync_warp();
    Position at = chunk.corner;
    at.row = chunk.corner.column, at.column = chunk.corner.row;
    if (hw::elect_one()) {
      hw::tma_store(map, TmaCoordinates(at).at, buffer);
      hw::commit_tma_stores();
    }
  }
};
#endif
