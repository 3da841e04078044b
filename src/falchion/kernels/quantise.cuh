// Quantises a matrix by blocks. A team of threads finds a block's range, and then converts it. A thread holds
// 8 x 8 elements at a time, so its loads are vectors whether the source is row-major or column-major, and the
// result is always row-major. A block that is larger than its team's elements is read twice.
//
// `Config` has the types `Source`, `Value` and `Scale`, the range of a value (`least` and `most`), and:
//   across, down   a team's threads along a row and a column; a team is a part of a warp, or the whole CTA
//   row_blocks     whether blocks have one row, so that a thread's 8 rows belong to 8 blocks
//   fits           whether a team holds its whole block at once
//   load_axis      1 or 0 if the source has aligned vectors along rows or columns, and otherwise -1
//   stores_runs    whether each 8 values can be stored as one vector
#pragma once
#include "convert.cuh"
#include "divide.cuh"
#include "hw/memory.cuh"
#include "hw/thread.cuh"

namespace quantisation {

using Source = Config::Source;
using Value = Config::Value;
constexpr int side = 8, team = Config::across * Config::down, ranges = Config::row_blocks ? side : 1;
constexpr bool has_zeros = Config::least == 0;

// Elements outside the block are zero, which every range includes.
struct Patch {
  Vector<Source, side> lines[side];  // Rows, or columns if that is how they are loaded.
  int rows, columns;                 // How many are inside the block.

  FL_DEVICE Patch(const Params& p, const Source* from, int rows, int columns) : rows(rows), columns(columns) {
    constexpr bool by_rows = Config::load_axis != 0;
    const int count = by_rows ? rows : columns, length = by_rows ? columns : rows;
    const i64 pitch = by_rows ? p.source.row_stride : p.source.column_stride;
    FL_UNROLL
    for (int i = 0; i < side; ++i, from += pitch) {
      lines[i] = {};
      if constexpr (Config::load_axis >= 0) {
        if (i < count && length > 0)
          lines[i] = hw::load_global(reinterpret_cast<const Vector<Source, side>*>(from));
      } else {
        FL_UNROLL
        for (int j = 0; j < side; ++j)
          if (i < count && j < length) lines[i][j] = hw::load_global(from + j * p.source.column_stride);
      }
    }
  }
  FL_DEVICE f32 at(int row, int column) const {
    return f32(widen(Config::load_axis ? lines[row][column] : lines[column][row]));
  }
};

// The team's maximum of each value, which NaN wins.
template <int Count>
FL_DEVICE void reduce(f32 (&values)[Count]) {
  FL_UNROLL
  for (f32& value : values) {
    FL_UNROLL
    for (int mask = 1; mask < lesser(team, 32); mask *= 2)
      value = hw::max_or_nan(value, hw::shuffle_xor(value, mask));
  }
  if constexpr (team > 32) {
    constexpr int warps = greater(1, team / 32);
    FL_UNROLL
    for (int i = 0; i < Count; ++i)
      if (hw::lane_index() == 0)
        hw::store_shared(hw::shared_base() + 4 * (i * warps + hw::thread_index() / 32), values[i]);
    hw::sync_block();
    FL_UNROLL
    for (int i = 0; i < Count * warps; ++i)
      values[i / warps] = hw::max_or_nan(values[i / warps], hw::load_shared<f32>(hw::shared_base() + 4 * i));
  }
}

template <class T>
FL_DEVICE T rounded_up(f32 positive) {
  T near = convert<T>(positive);
  if constexpr (!same<T, f32>) near.bits += widen(near) < positive;
  return near;
}

// One Newton step gives the quotient that a division would, in a third of the instructions.
FL_DEVICE f32 quotient(f32 x, f32 by, f32 reciprocal) {
  const f32 estimate = x * reciprocal;
  return fmaf(fmaf(-estimate, by, x), reciprocal, estimate);
}

struct Quantiser {
  Config::Scale scale;
  f32 reciprocal, zero;

  // `above` and `below` are how far the block reaches from zero. The scale is rounded up, so that no value
  // saturates. It is never subnormal in f32, so its reciprocal is finite.
  FL_DEVICE void fit(f32 above, f32 below) {
    const f32 exact = quotient(has_zeros ? above + below : above, Config::most, 1.0f / Config::most);
    scale = rounded_up<Config::Scale>(hw::max_or_nan(exact, 0x1p-126f));
    reciprocal = quotient(1, widen(scale), hw::fast_reciprocal(widen(scale)));
    zero = has_zeros ? rintf(divided(below)) : 0;
  }
  FL_DEVICE f32 divided(f32 x) const { return quotient(x, widen(scale), reciprocal); }
  FL_DEVICE f32 operator()(f32 x) const {
    return is_float<Value> ? divided(x) : fminf(fmaxf(rintf(divided(x)) + zero, Config::least), Config::most);
  }
};

template <class Value>
FL_DEVICE void store_row(Value* to, const f32 (&values)[side], int columns) {
  constexpr int per_pair = 2 / Config::packing;
  Vector<Vector<Value, per_pair>, side / 2> run;
  FL_UNROLL
  for (int i = 0; i < side; i += 2) {
    if constexpr (Config::packing == 2)
      run[i / 2][0] = Value((int(values[i]) & 15) | int(values[i + 1]) << 4);
    else
      run[i / 2] = convert_run<Value, 2>(values + i);
  }
  if constexpr (Config::stores_runs) {
    if (columns > 0) hw::store_global(reinterpret_cast<decltype(run)*>(to), run);
  } else {
    FL_UNROLL
    for (int i = 0; i < side / Config::packing; ++i)
      if (i * Config::packing < columns) hw::store_global(to + i, run[i / per_pair][i % per_pair]);
  }
}

template <class Array, class Batch>
FL_DEVICE auto* element(const Array& array, const Batch& batch, int row, int column) {
  return array.data + dot(batch, array.batch_strides) + row * array.row_stride + column * array.column_stride;
}

template <class P>
FL_DEVICE void run(const P& p) {
  // Neighbouring teams follow the source's contiguous axis. Teams past the last have no elements.
  const int own = u32(hw::thread_index()) % team;
  const u32 index = u32(hw::block_index()) * (Config::threads / team) + u32(hw::thread_index()) / team;
  const Division inner = divide(index, p.inner), outer = divide(inner.quotient, p.outer);
  const int team_row = Config::load_axis ? outer.remainder : inner.remainder;
  const int block_column = Config::load_axis ? inner.remainder : outer.remainder;
  int batch[Config::batch_rank];
  unravel(outer.quotient, p.batch, batch);
  const int top = team_row * p.height, left = block_column * p.width;
  const int height = index < u32(p.teams) ? lesser(p.height, p.m - top) : 0,
            width = lesser(p.width, p.n - left);

  const int first_row = own / Config::across * side, first_column = own % Config::across * side;
  const auto load = [&](int row, int column) {
    return Patch(p, element(p.source, batch, top + row, left + column), height - row, width - column);
  };
  hw::await_earlier_kernels();
  [[maybe_unused]] const Patch first = load(first_row, first_column);
  const auto for_each_patch = [&](auto visit) {
    if constexpr (Config::fits)
      visit(first, first_row, first_column);
    else
      for (int row = first_row; row < height; row += Config::down * side)
        for (int column = first_column; column < width; column += Config::across * side)
          visit(load(row, column), row, column);
  };

  f32 reach[ranges * (1 + has_zeros)] = {};
  for_each_patch([&](const Patch& patch, int, int) {
    FL_UNROLL
    for (int i = 0; i < side * side; ++i) {
      const f32 x = patch.at(i / side, i % side);
      f32* range = reach + i / side % ranges;
      range[0] = hw::max_or_nan(range[0], has_zeros ? x : fabsf(x));
      if constexpr (has_zeros) range[ranges] = hw::max_or_nan(range[ranges], -x);
    }
  });
  reduce(reach);

  Quantiser quantisers[ranges];
  FL_UNROLL
  for (int i = 0; i < ranges; ++i) {
    quantisers[i].fit(reach[i], reach[has_zeros * ranges + i]);
    if (own != i % team || i >= height) continue;
    const int block_row = team_row * ranges + i;
    hw::store_global(element(p.scales, batch, block_row, block_column), quantisers[i].scale);
    if constexpr (has_zeros)
      hw::store_global(element(p.zeros, batch, block_row, block_column), convert<u8>(quantisers[i].zero));
  }
  for_each_patch([&](const Patch& patch, int row, int column) {
    Value* to = element(p.values, batch, top + row, (left + column) / Config::packing);
    FL_UNROLL
    for (int i = 0; i < side; ++i, to += p.values.row_stride) {
      f32 values[side];
      FL_UNROLL
      for (int j = 0; j < side; ++j) values[j] = quantisers[i % ranges](patch.at(i, j));
      store_row(to, values, i < patch.rows ? patch.columns : 0);
    }
  });
}

}  // namespace quantisation
