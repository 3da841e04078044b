// The first phase of an epilogue's reduction: each warp reduces its chunk and stores the result in its own
// slot. reduce.cuh combines the slots in a fixed order, so the result is deterministic.
#pragma once
#include "epilogue/chunk.cuh"
#include "epilogue/reducers.cuh"

// By value: a reference to one of two registers would put both in local memory.
template <class T>
FL_DEVICE T from_partner(T value, int lane_mask) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
  FL_UNROLL
  for (u32& word : words.items) word = hw::shuffle_xor(word, lane_mask);
  return bit_cast<T>(words);
}

// Along a reduced axis the array has one element for each chunk.
template <class Reducer, class L, bool OverRows, bool OverColumns>
struct ReducedOutput {
  using T = typename Reducer::Value;

  static FL_DEVICE T across_lanes(T value, int first_mask, int last_mask) {
    FL_UNROLL
    for (int mask = first_mask; mask <= last_mask; mask *= 2)
      value = Reducer::combine(value, from_partner(value, mask));
    return value;
  }

  template <class Array>
  static FL_DEVICE auto* slot(const Array& array, const Chunk& view, int row, int column) {
    Position at = view.corner.moved(row, column);
    if (OverRows) at.row = u32(at.row) / 16;
    if (OverColumns) at.column = u32(at.column) / L::columns;
    return address_of(array, at);
  }
  template <class Array>
  static FL_DEVICE void store(const Array& array, const Chunk& view, int row, int column, T value) {
    if (row < view.rows_left && column < view.columns_left)
      hw::store_global(reinterpret_cast<T*>(slot(array, view, row, column)), value);
  }

  // Four lanes share a row.
  template <class Array>
  static FL_DEVICE void reduce_rows(const Array& array, const Chunk& view, const Fragment<T, L>& values) {
    T rows[2] = {values[0], values[L::run]};
    FL_UNROLL
    for (int i = 1; i < L::count; ++i)
      if (i != L::run) rows[i / L::run % 2] = Reducer::combine(rows[i / L::run % 2], values[i]);
    store_rows(array, view, rows);
  }
  template <class Array>
  static FL_DEVICE void store_rows(const Array& array, const Chunk& view, const T (&rows)[2]) {
    if (OverRows) {
      const T all = across_lanes(Reducer::combine(rows[0], rows[1]), 1, 16);
      if (hw::lane_index() == 0) store(array, view, 0, 0, all);
    } else {
      store_totals(array, view, {across_lanes(rows[0], 1, 2), across_lanes(rows[1], 1, 2)});
    }
  }
  // The first of the four lanes stores their upper row, and the second their lower.
  template <class Array>
  static FL_DEVICE void store_totals(const Array& array, const Chunk& view, const T (&rows)[2]) {
    const int half = u32(hw::lane_index()) % 4;
    T own = rows[0];
    if (half) own = rows[1];
    if (half < 2) store(array, view, L::row(0) + 8 * half, 0, own);
  }

  // Eight lanes share a column. In each round of this butterfly, a lane sends half of its columns to a
  // partner and receives the partner's values for the other half. That takes under a third of the shuffles of
  // an all-reduce.
  template <class Array>
  static FL_DEVICE void reduce_columns(const Array& array, const Chunk& view, const Fragment<T, L>& values) {
    constexpr int count = L::count / 2;
    const auto in_upper_row = [](int j) { return j / L::run * 2 * L::run + j % L::run; };
    T columns[count];
    FL_UNROLL
    for (int j = 0; j < count; ++j)
      columns[j] = Reducer::combine(values[in_upper_row(j)], values[in_upper_row(j) + L::run]);

    int first = 0;
    bool stores = true;
    FL_UNROLL
    for (int round = 1; round <= 3; ++round) {
      const int mask = 32 >> round, kept = count >> round;
      const bool second = hw::lane_index() & mask;
      FL_UNROLL
      for (int j = 0; j < count / 2; ++j) {
        if (j >= kept) continue;  // As the loop's bound, this would stop the unrolling.
        const T low = columns[j], high = columns[j + kept];
        columns[j] = Reducer::combine(second ? high : low, from_partner(second ? low : high, mask));
      }
      first += second * kept;
      if (kept == 0) columns[0] = across_lanes(columns[0], mask, mask), stores &= !second;
    }
    // A lane is left with one column, or two neighbours.
    const int column = L::column(in_upper_row(first));
    auto* to = slot(array, view, 0, column);
    FL_UNROLL
    for (int j = 0; j < greater(1, count / 8); ++j)
      if (stores && view.rows_left > 0 && column + j < view.columns_left)
        hw::store_global(reinterpret_cast<T*>(to + j * array.column_stride), columns[j]);
  }

  template <class Array>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, Fragment<T, L> values) const {
    const Chunk view = L::view(chunk);
    if (view.rows_left < 16 || view.columns_left < L::columns) {
      FL_UNROLL
      for (int i = 0; i < L::count; ++i) values[i] = L::holds(view, i) ? values[i] : Reducer::identity();
    }
    if constexpr (OverColumns)
      reduce_rows(array, view, values);
    else
      reduce_columns(array, view, values);
  }
};
