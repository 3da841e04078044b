// Depthwise convolution. Each column of the implicit GEMM is one channel, and columns share no operand, so
// tensor cores cannot help. Threads read whole vectors of channels through L1. The accumulators then pass
// through shared memory to reach the epilogue's layout.
//
// In fprop and dgrad, M runs over the filter's positions and K over its taps. In wgrad they are swapped.
#pragma once
#include "convert.cuh"
#include "load/patches.cuh"
#include "mainloop/multistage.cuh"

namespace depthwise {

using multistage::strips, multistage::warp_columns, multistage::warp_rows;
using Sum = Config::Sum;
using SumTile = SharedTile<Sum, Config::tile_m, Config::tile_n>;
static_assert(SumTile::bytes <= Config::shared_bytes);

constexpr int vector = 16 / size_of<Config::A>;
constexpr int threads_per_row = Config::tile_n / vector, rows_per_pass = Config::threads / threads_per_row;
constexpr int passes = greater(1, Config::tile_m / rows_per_pass);

template <class T, class Source>
FL_DEVICE Vector<T, vector> load(const Source& source, const Corner& corner, const Tap& tap, int channel) {
  const Pixel pixel(source, corner, tap);
  const T* from = source.data + pixel.offset + channel;
  const int left = source.extents[4] - channel;
  Bytes16 bits = {};
  if (pixel.inside & (left >= vector)) bits = hw::load_global(reinterpret_cast<const Bytes16*>(from));
  auto values = bit_cast<Vector<T, vector>>(bits);
  if (Config::ragged_rows && pixel.inside && left < vector) {
    FL_UNROLL
    for (int e = 0; e < vector; ++e) values[e] = e < left ? hw::load_global(from + e) : T{};
  }
  return values;
}

FL_DEVICE u32 weights_address(int tap, int column) {
  return hw::shared_base() + (tap % Config::tile_k * Config::tile_n + column) * size_of<Config::B>;
}

// Weights are contiguous along taps and not along channels, so each step's weights are transposed on their
// way into shared memory. The CTA gathers each weight once, with any strides.
template <class Source>
FL_DEVICE void stage_weights(const Source& source, int first, int row, int column, int channel) {
  static_assert(Config::tile_k * Config::tile_n * size_of<Config::B> <= Config::shared_bytes);
  hw::sync_block();
  FL_NO_UNROLL
  for (int tap = row; tap < Config::tile_k; tap += rows_per_pass) {
    const Pixel pixel(source, Corner(source, first + tap), Tap(source, 0));
    const int left = pixel.inside ? source.extents[4] - channel : 0;
    Vector<Config::B, vector> values;
    FL_UNROLL
    for (int e = 0; e < vector; ++e) {
      const i64 offset = pixel.offset + (channel + e) * source.strides[4];
      values[e] = e < left ? hw::load_global(source.data + offset) : Config::B{};
    }
    hw::store_shared(weights_address(tap, column), values);
  }
  hw::sync_block();
}

template <bool OverPixels, class P>
FL_DEVICE void accumulate(const P& p, const Work& work) {
  const int row = u32(hw::thread_index()) / threads_per_row;
  const int column = u32(hw::thread_index()) % threads_per_row * vector;
  const bool is_spare = rows_per_pass > Config::tile_m && row >= Config::tile_m;
  const int first = work.first_step * Config::tile_k, end = lesser(p.k, first + work.steps * Config::tile_k);
  const int channel = work.tile.column + column;
  // Unrolled along K, to keep enough loads in flight.
  constexpr int at_once = greater(1, 4 / passes);
  Sum accum[passes][vector] = {};
  FL_NO_UNROLL
  for (int from = first; from < end; from += at_once) {
    if (!OverPixels && from % Config::tile_k == 0) stage_weights(p.b, from, row, column, channel);
    if (is_spare) continue;
    Vector<Config::A, vector> a[at_once][passes];
    Vector<Config::B, vector> b[at_once];
    FL_UNROLL
    for (int i = 0; i < at_once; ++i) {
      const int k = lesser(from + i, p.k);  // Index p.k is out of bounds in both operands.
      if constexpr (OverPixels)
        b[i] = load<Config::B>(p.b, Corner(p.b, k), Tap(p.b, 0), channel);
      else
        b[i] = hw::load_shared<Vector<Config::B, vector>>(weights_address(from + i, column));
      FL_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        const int own = work.tile.row + row + pass * rows_per_pass;
        a[i][pass] =
            load<Config::A>(p.a, Corner(p.a, OverPixels ? k : own), Tap(p.a, OverPixels ? own : k), channel);
      }
    }
    FL_UNROLL
    for (int i = 0; i < at_once * passes; ++i) {
      FL_UNROLL
      for (int e = 0; e < vector; ++e)
        accum[i % passes][e] += widen(a[i / passes][i % passes][e]) * widen(b[i / passes][e]);
    }
  }
  if constexpr (!OverPixels) hw::sync_block();  // The accumulators overwrite the weights.
  if (is_spare) return;
  constexpr int piece = 16 / size_of<Sum>;
  FL_UNROLL
  for (int i = 0; i < passes * vector; i += piece) {
    Vector<Sum, piece> values;
    FL_UNROLL
    for (int e = 0; e < piece; ++e) values[e] = accum[i / vector][i % vector + e];
    hw::store_shared(
        SumTile::address(hw::shared_base(), row, column + i % vector, i / vector * rows_per_pass), values);
  }
}

template <bool OverPixels, class Scheduler, class Epilogue>
FL_DEVICE void run(const Params& p) {
  const u32 warp = hw::warp_index(), lane = hw::lane_index();
  const int row = warp % Config::warps_m * warp_rows, column = warp / Config::warps_m * warp_columns;
  Scheduler scheduler(p);
  Epilogue epilogue(hw::shared_base() + warp * Config::staging_bytes, row, column);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    accumulate<OverPixels>(p, work);
    hw::sync_block();
    multistage::Sums accum;
    FL_UNROLL
    for (int pair = 0; pair < strips * warp_columns / 4; ++pair) {
      const int strip = pair / (warp_columns / 4), i = pair % (warp_columns / 4);
      const auto two = hw::load_shared<Vector<Sum, 2>>(SumTile::address(
          hw::shared_base(), row + lane / 4, column + i / 2 * 8 + lane % 4 * 2, 16 * strip + i % 2 * 8));
      accum[strip][2 * i] = two[0], accum[strip][2 * i + 1] = two[1];
    }
    hw::sync_block();
    epilogue.prepare(p, work);
    epilogue.run(p, work, accum);
    hw::sync_block();
  }
}

}  // namespace depthwise
