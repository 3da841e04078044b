// Access patterns for an epilogue's input; its strides decide which is used. `prefetch` is called before the
// mainloop for every chunk but the first, `fetch` is called one chunk ahead, and `read` returns the values.
#pragma once
#include "epilogue/staged.cuh"

struct Input {
  template <class Array>
  FL_DEVICE void prefetch(const Array&, const Chunk&) const {}
  template <class Array>
  FL_DEVICE void fetch(const Array&, const Chunk&) const {}
};

template <class T, class Array>
FL_DEVICE T load_or_zero(const Array& array, const Chunk& view, int row, int column) {
  const bool inside = row < view.rows_left && column < view.columns_left;
  return inside ? hw::load_global(address_of(array, view.corner.moved(row, column))) : T{};
}

// One value per row: a column vector, or a scalar in device memory.
template <class T, class L>
struct PerRowInput : Input {
  T fetched[2];

  template <class Array>
  FL_DEVICE void fetch(const Array& array, const Chunk& chunk) {
    FL_UNROLL
    for (int half = 0; half < 2; ++half)
      fetched[half] = load_or_zero<T>(array, chunk, L::row(half * L::run), 0);
  }
  template <class Array>
  FL_DEVICE Fragment<Wide<T>, L> read(const Array&, const Chunk&) const {
    Fragment<Wide<T>, L> values;
    FL_UNROLL
    for (int i = 0; i < L::count; ++i) values[i] = widen(fetched[i / L::run % 2]);
    return values;
  }
};

// One value per column, such as a bias. Each lane loads one run, and shuffles distribute them.
template <class T, class L>
struct PerColumnInput : Input {
  T fetched[L::run];

  template <class Array>
  FL_DEVICE void fetch(const Array& array, const Chunk& chunk) {
    FL_UNROLL
    for (int e = 0; e < L::run; ++e)
      fetched[e] = load_or_zero<T>(array, L::view(chunk), 0, u32(hw::lane_index()) * L::run % L::columns + e);
  }
  template <class Array>
  FL_DEVICE Fragment<Wide<T>, L> read(const Array&, const Chunk&) const {
    Fragment<Wide<T>, L> values;
    FL_UNROLL
    for (int i = 0; i < L::count; ++i) {
      // The plus sign widens a small integer to the 4 bytes that a shuffle moves.
      const bool upper_row = i / L::run % 2 == 0;
      values[i] = upper_row ? Wide<T>(hw::shuffle(+widen(fetched[i % L::run]), u32(L::column(i)) / L::run))
                            : values[i - L::run];
    }
    return values;
  }
};

// A matrix with aligned rows. During the mainloop, chunks are copied into shared memory until the buffers are
// full, and the rest are prefetched into L2. Each of the rest exposes L2 latency, because the compiler
// schedules its cp.async late.
template <class T, class L, int Offset>
struct StagedInput {
  using Staged = StagedChunk<T, L>;
  static constexpr int vector = 16 / size_of<T>, per_row = L::columns / vector;

  static FL_DEVICE bool comes_early(const Chunk& chunk) {
    return 0 < chunk.number && chunk.number < Config::load_buffers;
  }
  static FL_DEVICE u32 buffer(const Chunk& chunk) {
    return Offset + u32(chunk.number) % Config::load_buffers * Staged::bytes;
  }

  template <class Array>
  FL_DEVICE void prefetch(const Array& array, const Chunk& chunk) const {
    if (comes_early(chunk)) return copy(array, chunk);
    const Chunk view = L::view(chunk);
    const int row = hw::lane_index() / 2, column = hw::lane_index() % 2 * L::columns / 2;
    if (row < view.rows_left && column < view.columns_left)
      hw::prefetch_to_l2(address_of(array, view.corner.moved(row, column)));
  }
  template <class Array>
  FL_DEVICE void fetch(const Array& array, const Chunk& chunk) const {
    if (!comes_early(chunk)) copy(array, chunk);
  }
  template <class Array>
  FL_DEVICE void copy(const Array& array, const Chunk& chunk) const {
    const Chunk view = L::view(chunk);
    const int first_row = u32(hw::lane_index()) / per_row, column = u32(hw::lane_index()) % per_row * vector;
    const int bytes = greater(0, lesser(vector, view.columns_left - column)) * size_of<T>;
    const T* from = address_of(array, view.corner.moved(first_row, column));
    FL_UNROLL
    for (int down = 0; down < 16; down += 32 / per_row) {
      const int row = first_row + down;
      if (per_row > 1 || row < 16)
        hw::copy_async(Staged::address(chunk.staging, first_row, column, down) + buffer(chunk),
                       from + row_distance(array, view.corner.row + first_row, down),
                       row < view.rows_left ? bytes : 0);
    }
    hw::commit_copies();
  }
  template <class Array>
  FL_DEVICE Fragment<Wide<T>, L> read(const Array&, const Chunk& chunk) const {
    // This wait shares a counter with TMA stores, so it waits for those too.
    if (!comes_early(chunk)) hw::wait_for_copies<0>();
    hw::sync_warp();
    const auto values = read_staged<T, L>(chunk, buffer(chunk));
    hw::sync_warp();  // The next fetch overwrites what was read.
    return values;
  }
};

// Any strides, element by element.
template <class T, class L>
struct DirectInput : Input {
  template <class Array>
  FL_DEVICE Fragment<Wide<T>, L> read(const Array& array, const Chunk& chunk) const {
    Fragment<Wide<T>, L> values;
    FL_UNROLL
    for (int i = 0; i < L::count; ++i)
      values[i] = widen(load_or_zero<T>(array, L::view(chunk), L::row(i), L::column(i)));
    return values;
  }
};
