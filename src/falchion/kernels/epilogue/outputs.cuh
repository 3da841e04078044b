// Access patterns for storing an epilogue's result as type T; the output's strides decide which is used.
#pragma once
#include "convert.cuh"
#include "epilogue/chunk.cuh"

// Writes a fragment to the buffer at `offset` bytes in the warp's staging area.
template <class T, class L, class Value>
FL_DEVICE void stage(const Chunk& chunk, u32 offset, const Fragment<Value, L>& values) {
  using Staged = StagedChunk<T, L>;
  if constexpr (FL_ARCH >= 900 && size_of<T> == 2 && L::run == 2 && L::columns >= 16) {
    const u32 lane = hw::lane_index();
    FL_UNROLL
    for (int i = 0; i < L::count; i += 8) {
      Bytes16 words;
      FL_UNROLL
      for (int w = 0; w < 4; ++w) words[w] = bit_cast<u32>(convert_run<T, 2>(&values[i + 2 * w]));
      hw::store_matrices(Staged::address(chunk.staging, lane % 16, 2 * i + lane / 16 * 8) + offset, words);
    }
  } else {
    FL_UNROLL
    for (int i = 0; i < L::count; i += L::run)
      hw::store_shared(staged_address<T, L>(chunk, i) + offset, convert_run<T, L::run>(&values[i]));
  }
}

// Contiguous rows, stored by the warp in coalesced pieces: 16 bytes if all rows begin and end aligned,
// otherwise single elements.
template <class T, class L, int Offset, class Piece>
struct CoalescedOutput {
  using Staged = StagedChunk<T, L>;
  static constexpr int piece = size_of<Piece> / size_of<T>;
  static constexpr int lanes_per_row = lesser(32, L::columns / piece), rows_per_pass = 32 / lanes_per_row;

  template <class Array, class Value>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Value, L>& values) const {
    const Chunk view = L::view(chunk);
    hw::sync_warp();  // The previous chunk has been read.
    stage<T>(chunk, Offset, values);
    hw::sync_warp();
    const int first_row = u32(hw::lane_index()) / lanes_per_row;
    const int first_column = u32(hw::lane_index()) % lanes_per_row * piece;
    T* to = address_of(array, view.corner.moved(first_row, first_column));
    // Rows 8 apart have the same swizzle, so a loop of two iterations halves the code.
    FL_NO_UNROLL
    for (int top = first_row; top < lesser(16, view.rows_left); top += greater(8, rows_per_pass)) {
      const u32 from = chunk.staging + Offset + (top - first_row) * Staged::box_width;
      FL_UNROLL
      for (int down = 0; down < 8; down += rows_per_pass) {
        FL_UNROLL
        for (int right = 0; right < L::columns; right += lanes_per_row * piece) {
          const auto value =
              hw::load_shared<Piece>(Staged::address(from, first_row, first_column + right, down));
          if (top + down < view.rows_left && first_column + right < view.columns_left)
            hw::store_global(reinterpret_cast<Piece*>(to + right), value);
        }
        to += row_distance(array, view.corner.row + top + down, rows_per_pass);
      }
    }
  }
};

// Any strides, element by element.
template <class T, class L>
struct DirectOutput {
  template <class Array, class Value>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Value, L>& values) const {
    const Chunk view = L::view(chunk);
    FL_UNROLL
    for (int i = 0; i < L::count; ++i)
      if (L::holds(view, i))
        hw::store_global(address_of(array, view.corner.moved(L::row(i), L::column(i))),
                         convert<T>(values[i]));
  }
};

#if FL_ARCH >= 900
#include "hw/tma.cuh"

// Aligned rows on Hopper. TMA stores from a ring of buffers while the warp continues.
template <class T, class L, int Offset>
struct TmaOutput {
  u32 chunks_written = 0;

  // Returns the address of the buffer.
  template <class Value>
  FL_DEVICE u32 fill_buffer(const Chunk& chunk, const Fragment<Value, L>& values) {
    const u32 buffer = Offset + chunks_written++ % Config::store_buffers * StagedChunk<T, L>::bytes;
    // Every output commits one group for each chunk, so this frees the buffer that is to be reused.
    hw::wait_for_tma_stores<Config::store_buffers * Config::tma_outputs - 1>();
    hw::sync_warp();
    stage<T>(chunk, buffer, values);
    hw::fence_async_proxy();
    hw::sync_warp();
    return chunk.staging + buffer;
  }

  template <class Value>
  FL_DEVICE void write(const TensorMap& map, const Chunk& chunk, const Fragment<Value, L>& values) {
    const u32 buffer = fill_buffer(chunk, values);
    if (hw::elect_one()) {
      hw::tma_store(map, TmaCoordinates(L::view(chunk).corner).at, buffer);
      hw::commit_tma_stores();
    }
  }
};

// TMA's im2col mode, for rows that are pixels with no uniform stride between them, as in a strided dgrad.
template <class T, class L, int Offset>
struct PixelTmaOutput : TmaOutput<T, L, Offset> {
  template <class Array, class Value>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Value, L>& values) {
    const Chunk view = L::view(chunk);
    const u32 buffer = this->fill_buffer(chunk, values);
    int pixel[3];
    unravel(view.corner.row, array.pixels, pixel);
    if (hw::elect_one()) {
      if (view.rows_left > 0 && view.columns_left > 0)
        hw::tma_store_im2col(array.map, {view.corner.column, pixel[2], pixel[1], pixel[0]}, buffer);
      hw::commit_tma_stores();
    }
  }
};

// TMA cannot clip at a group's last row, so the warp stores the chunk that crosses it with plain stores.
template <class T, class L, int Offset>
struct GroupTmaOutput : TmaOutput<T, L, Offset> {
  static constexpr u32 piece = 16 / size_of<T>, per_row = L::columns / piece;

  template <class Array, class Value>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Value, L>& values) {
    const Chunk view = L::view(chunk);
    const u32 buffer = this->fill_buffer(chunk, values);
    if (hw::elect_one()) {
      if (view.rows_left >= 16) hw::tma_store(array.map, TmaCoordinates(view.corner).at, buffer);
      hw::commit_tma_stores();
    }
    if (view.rows_left >= 16) return;
    const int column = hw::lane_index() % per_row * piece;
    FL_NO_UNROLL
    for (int row = hw::lane_index() / per_row; row < view.rows_left && column < view.columns_left;
         row += 32 / per_row)
      hw::store_global(reinterpret_cast<Bytes16*>(address_of(array, view.corner.moved(row, column))),
                       hw::load_shared<Bytes16>(buffer + StagedChunk<T, L>::offset(row, column)));
  }
};
#endif
