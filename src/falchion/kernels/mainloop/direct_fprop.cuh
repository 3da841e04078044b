// A direct fprop or dgrad, which ends in the generated epilogue.
#pragma once
#include "epilogue/activations.cuh"
#include "epilogue/inputs.cuh"
#include "epilogue/outputs.cuh"
#include "epilogue/reduced_output.cuh"
#include "mainloop/direct.cuh"

namespace direct {

// A thread's accumulators for one line of 16 pixels, in the layout of epilogue/chunk.cuh.
using LineSums = f32[Direct::warp_channels / 2];

// The weights by which the channel `output` takes its group's channel `input`. Outputs past the last are
// never stored, so any filter serves them.
struct Taps {
  const T* first;

  FL_DEVICE Taps(const Params& p, u32 output, u32 input) {
    const u32 filter = lesser<u32>(output, p.channels - 1);
    const int at[3] = {int(filter / Direct::group), int(filter % Direct::group), int(input % Direct::group)};
    first = p.weights.data + dot(at, p.weights.strides);
  }
  FL_DEVICE T load(const Params& p, int down, int across) const {
    return hw::load_global(first + i64(down) * p.weights.tap_strides[0] +
                           i64(across) * p.weights.tap_strides[1]);
  }
};

// M is 16 pixels and N is 8 filters. A block of several groups has block-diagonal weights.
template <class T>
struct MmaConvolution {
  using Pair = Vector<u32, size_of<T> / 2>;  // Two neighbouring channels, as an MMA takes them.
  Pair weights[octets][Down::taps][Across::taps][slices_per_tap];

  static FL_DEVICE Pair operand(const Vector<T, 2>& values, bool keeps_even, bool keeps_odd) {
    if constexpr (same<T, f32>)
      return {keeps_even ? hw::round_to_tf32(values[0]) : 0, keeps_odd ? hw::round_to_tf32(values[1]) : 0};
    else
      return {bit_cast<u32>(values) & pair_mask(keeps_even, keeps_odd)};
  }

  FL_DEVICE MmaConvolution(const Params& p, int first_channel) {
    FL_UNROLL
    for (int i = 0; i < octets * slices_per_tap; ++i) {
      const int octet = i / slices_per_tap, slice = i % slices_per_tap;
      const u32 filter = 8 * octet + u32(hw::lane_index()) / 4, channel = own_channel(slice);
      const u32 own = filter % block_channels;
      const Taps even(p, first_channel + filter, channel), odd(p, first_channel + filter, channel + 1);
      FL_UNROLL
      for (int tap = 0; tap < Down::taps * Across::taps; ++tap) {
        const int down = tap / Across::taps, across = tap % Across::taps;
        weights[octet][down][across][slice] =
            operand({even.load(p, down, across), odd.load(p, down, across)}, share_group(own, channel),
                    share_group(own, channel + 1));
      }
    }
  }

  template <int Phase>
  FL_DEVICE void multiply(u32 input, int channel, LineSums (&accum)[Direct::warp_lines]) const {
    accumulate<Phase>(input, channel, {true, true}, accum);
    if constexpr (Direct::group < block_channels) {
      // A NaN or an infinity that meets another group's zeros makes a NaN in that group's columns, and one of
      // those is even. Finite inputs add exact zeros.
      f32 probe = 0;
      FL_UNROLL
      for (int i = 0; i < Direct::warp_lines * 2 * octets; ++i)
        probe += accum[i / (2 * octets)][i % (2 * octets) * 2];
      if (hw::any_lane(probe != probe)) separate_groups<Phase>(input, channel, accum);
    }
  }

  // Computes each group again, with the other groups' inputs cleared.
  template <int Phase>
  FL_DEVICE void separate_groups(u32 input, int channel, LineSums (&accum)[Direct::warp_lines]) const {
    const u32 even = own_channel(0);
    FL_NO_UNROLL
    for (int first = 0; first < Direct::warp_lines; first += Down::phases) {
      FL_NO_UNROLL
      for (u32 group = 0; group < block_channels; group += Direct::group) {
        const bool is_own[2] = {share_group(group, even), share_group(group, even + 1)};
        LineSums own[Down::phases] = {};
        accumulate<Phase>(input + input_bytes_above(first), channel, is_own, own);
        FL_UNROLL
        for (int line = 0; line < Direct::warp_lines; ++line) {
          FL_UNROLL
          for (int i = 0; i < 4 * octets; ++i)
            if (line - line % Down::phases == first && is_own[i % 2])
              accum[line][i] = own[line % Down::phases][i];
        }
      }
    }
  }

  // `keeps` says which of the thread's even and odd input channels count.
  template <int Phase, int Lines>
  FL_DEVICE void accumulate(u32 input, int channel, const bool (&keeps)[2], LineSums (&accum)[Lines]) const {
    if constexpr (same<T, f32>)
      accumulate_tf32<Phase>(input, channel, keeps, accum);
    else
      accumulate_halves<Phase>(input, channel, pair_mask(keeps[0], keeps[1]), accum);
  }

  // K is one slice, its even channels and then its odd ones.
  template <int Phase, int Lines>
  FL_DEVICE void accumulate_tf32(u32 input, int channel, const bool (&keeps)[2],
                                 LineSums (&accum)[Lines]) const {
    FL_UNROLL
    for (int i = 0; i < Across::taps_of_phase(Phase) * octets; ++i) {
      const int slice = i % octets, across = Across::tap_of_phase(Phase, i / octets);
      FL_UNROLL
      for (int from = 0; from < Down::inputs(Lines); ++from) {
        Bytes16 a;
        FL_UNROLL
        for (int half = 0; half < 2; ++half) {
          const u32 column = own_pixel(half) * Across::stride + Across::input(Phase, across);
          const u32 address = input + InputTile::offset(column, channel + own_channel(slice));
          const Pair pair = operand(hw::load_shared<Vector<T, 2>>(address + from * InputTile::line_bytes),
                                    keeps[0], keeps[1]);
          a[half] = pair[0], a[2 + half] = pair[1];
        }
        FL_UNROLL
        for (int j = 0; j < Lines * slices_per_tap; ++j) {
          const int line = j / slices_per_tap, down = Down::tap(from, line);
          const int octet = slice - slice % slices_per_tap + j % slices_per_tap;
          if (down >= 0)
            hw::mma<T, T>(accum[line] + 4 * octet, a, weights[octet][down][across][slice % slices_per_tap]);
        }
      }
    }
  }

  // K is two slices.
  template <int Phase, int Lines>
  FL_DEVICE void accumulate_halves(u32 input, int channel, u32 mask, LineSums (&accum)[Lines]) const {
    constexpr int slices = Across::taps_of_phase(Phase) * slices_per_tap;
    const auto tap_of = [](u32 slice) { return Across::tap_of_phase(Phase, slice / slices_per_tap); };
    const u32 pixel = u32(hw::lane_index()) % 16, second = u32(hw::lane_index()) / 16;
    FL_UNROLL
    for (int slice = 0; slice < slices; slice += 2) {
      // An odd slice at the end is loaded for two blocks at once, and each has an MMA of half the depth.
      const bool is_odd = slice + 1 == slices;
      const u32 own = is_odd ? slice : slice + second;
      const u32 column = pixel * Across::stride + Across::input(Phase, tap_of(own));
      FL_UNROLL
      for (int block = 0; block < blocks; ++block) {
        if (is_odd && block % 2) continue;
        const u32 within = block * block_channels + 8 * (is_odd ? second : own % slices_per_tap);
        const u32 address = input + InputTile::offset(column, channel + within);
        FL_UNROLL
        for (int from = 0; from < Down::inputs(Lines); ++from) {
          Bytes16 a = hw::load_matrices<false>(address + from * InputTile::line_bytes);
          FL_UNROLL
          for (int i = 0; i < 4; ++i) a[i] &= mask;
          FL_UNROLL
          for (int line = 0; line < Lines; ++line) {
            const int down = Down::tap(from, line);
            if (down < 0) continue;
            FL_UNROLL
            for (int i = 0; i < 2; ++i) {
              const int octet = block * slices_per_tap + i;
              const auto b = [&](int at) { return weights[octet][down][tap_of(at)][at % slices_per_tap][0]; };
              if (is_odd)
                hw::mma_half_depth<T>(accum[line] + 4 * octet, {a[2 * i], a[2 * i + 1]}, b(slice));
              else if (i < slices_per_tap)
                hw::mma<T, T>(accum[line] + 4 * octet, a, {b(slice), b(slice + 1)});
            }
          }
        }
      }
    }
  }
};

// Depthwise only, without tensor cores.
template <class T>
struct FmaConvolution {
  f32 weights[octets][Down::taps][Across::taps][2];

  FL_DEVICE FmaConvolution(const Params& p, int first_channel) {
    FL_UNROLL
    for (int i = 0; i < octets * 2; ++i) {
      const Taps taps(p, first_channel + own_channel(i / 2) + i % 2, 0);
      FL_UNROLL
      for (int tap = 0; tap < Down::taps * Across::taps; ++tap) {
        const int down = tap / Across::taps, across = tap % Across::taps;
        weights[i / 2][down][across][i % 2] = widen(taps.load(p, down, across));
      }
    }
  }

  template <int Phase>
  FL_DEVICE void multiply(u32 input, int channel, LineSums (&accum)[Direct::warp_lines]) const {
    FL_UNROLL
    for (int i = 0; i < Across::taps_of_phase(Phase) * octets * 2; ++i) {
      const int half = i % 2, octet = i / 2 % octets, across = Across::tap_of_phase(Phase, i / 2 / octets);
      const u32 column = own_pixel(half) * Across::stride + Across::input(Phase, across);
      const u32 address = input + InputTile::offset(column, channel + own_channel(octet));
      FL_UNROLL
      for (int from = 0; from < Down::inputs(Direct::warp_lines); ++from) {
        const auto x = load_pair(address + from * InputTile::line_bytes);
        FL_UNROLL
        for (int j = 0; j < 2 * Direct::warp_lines; ++j) {
          const int line = j / 2, e = j % 2, down = Down::tap(from, line);
          if (down >= 0) accum[line][4 * octet + 2 * half + e] += x[e] * weights[octet][down][across][e];
        }
      }
    }
  }
};

// To the epilogue, each phase of each line is a matrix of pixels by channels.
template <int Phase, class Math, class Fusion>
FL_DEVICE void compute_phase(const Params& p, const Role& role, const Tile& tile, u32 stage, const Math& math,
                             Fusion& fusion) {
  constexpr int per_line = Direct::warp_channels / Config::chunk_columns,
                chunks = Direct::warp_lines * per_line;
  const u32 staging =
      hw::shared_base() + Direct::stages * Direct::stage_bytes + hw::warp_index() * Config::staging_bytes;
  const int pixels = u32(p.width - Phase + Across::phases - 1) / Across::phases - tile.column;
  const auto chunk = [&](int i) -> Chunk {
    const int line = tile.line + role.line + i / per_line;
    const int channel = role.slab + role.channel + i % per_line * Config::chunk_columns;
    const Position corner = {{tile.image, line, Phase}, tile.column, channel};
    return {corner, line < p.height ? pixels : 0, p.channels - channel, staging, i, false};
  };
  FL_UNROLL
  for (int i = 1; i < chunks; ++i) fusion.prefetch(p, chunk(i));
  fusion.fetch(p, chunk(0));

  LineSums accum[Direct::warp_lines] = {};
  math.template multiply<Phase>(stage + input_bytes_above(role.line), role.channel, accum);
  FL_UNROLL
  for (int i = 0; i < chunks; ++i) {
    const auto inputs = fusion.read(p, chunk(i));
    if (i + 1 < chunks) fusion.fetch(p, chunk(i + 1));
    fusion.apply(p, chunk(i), accum[i / per_line] + i % per_line * Full::count, inputs);
  }
  if constexpr (Phase + 1 < Across::phases) compute_phase<Phase + 1>(p, role, tile, stage, math, fusion);
}

// fprop, and dgrad with the filters reversed.
template <class Math, class Fusion>
FL_DEVICE void convolve(const Params& p) {
  const Role role(p);
  const auto load = [&](const Tile& tile, u32 stage) { tile.load_input(p, stage, role.slab); };
  Pipeline<decltype(load)> pipeline = {p, role, load};
  hw::await_earlier_kernels();
  pipeline.start();
  const Math math(p, role.slab + role.channel);
  Fusion fusion;
  pipeline.run([&](const Tile& tile, u32 stage) { compute_phase<0>(p, role, tile, stage, math, fusion); });
}

}  // namespace direct
