// A direct wgrad, which correlates x with dy.
#pragma once
#include "mainloop/direct.cuh"

namespace direct {

constexpr int filter_size = Down::taps * Across::taps * Direct::group;

// M is two slices of x, N is an octet of dy, and K is 32 bytes of pixels. Sums that join two groups are
// dropped.
template <class T>
struct MmaCorrelation {
  static constexpr int slices = Across::taps * slices_per_tap, pairs = (slices + 1) / 2;
  static constexpr int depth = 32 / size_of<T>;
  f32 accum[octets][Down::taps][pairs][4] = {};

  // Four matrices of 8 channels by half the depth, from `address(matrix, pixel)`.
  template <class Address>
  static FL_DEVICE Bytes16 load_transposed(Address address) {
    const u32 lane = hw::lane_index();
    if constexpr (same<T, f32>) {
      Bytes16 words;
      FL_UNROLL
      for (int i = 0; i < 4; ++i)
        words[i] = hw::round_to_tf32(hw::load_shared<f32>(address(i, lane % 4) + lane / 4 * size_of<T>));
      return words;
    } else {
      return hw::load_matrices<true>(address(lane / 8, lane % 8));
    }
  }

  // Only `lines` by `pixels` of the outputs exist. The others' zeros must not meet a NaN in x.
  FL_DEVICE void multiply(u32 input, u32 gradient, int channel, int lines, int pixels) {
    FL_NO_UNROLL
    for (int first = 0; first < tile_pixels && first < pixels; first += depth) {
      u32 masks[2];
      FL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int pixel = first + half * depth / 2 + u32(hw::lane_index()) % 4 * depth / 8;
        masks[half] = pair_mask(pixel < pixels, pixel + depth / 16 < pixels);
      }
      Bytes16 b[(octets + 1) / 2][Direct::warp_lines];
      FL_UNROLL
      for (int from = 0; from < Down::inputs(Direct::warp_lines); ++from) {
        FL_UNROLL
        for (int i = 0; i < (octets + 1) / 2 * Direct::warp_lines; ++i) {
          const int both = i / Direct::warp_lines, line = i % Direct::warp_lines;
          if (Down::tap(from, line) != 0) continue;  // A line of dy is loaded when its first tap needs it.
          b[both][line] = load_transposed([&](u32 matrix, u32 pixel) {
            const u32 octet = octets > 1 ? 2 * both + matrix / 2 : 0;
            const u32 offset =
                GradientTile::offset(first + matrix % 2 * depth / 2 + pixel, channel + 8 * octet);
            return gradient + offset + line * GradientTile::line_bytes;
          });
        }
        Bytes16 a[blocks * pairs];
        FL_UNROLL
        for (int i = 0; i < blocks * pairs; ++i) {
          a[i] = load_transposed([&](u32 matrix, u32 pixel) {
            const u32 slice = lesser<u32>(i % pairs * 2 + matrix % 2, slices - 1);
            const u32 column = Across::input(first + matrix / 2 * depth / 2 + pixel, slice / slices_per_tap);
            const u32 within = i / pairs * block_channels + slice % slices_per_tap * 8;
            return input + InputTile::offset(column, channel + within) + from * InputTile::line_bytes;
          });
          FL_UNROLL
          for (int word = 0; word < 4; ++word) a[i][word] &= masks[word / 2];
        }
        FL_UNROLL
        for (int line = 0; line < Direct::warp_lines; ++line) {
          const int down = Down::tap(from, line);
          if (down < 0 || line >= lines) continue;
          FL_UNROLL
          for (int i = 0; i < octets * pairs; ++i) {
            const int octet = i / pairs, pair = i % pairs;
            const Bytes16& both = b[octet / 2][line];
            hw::mma<T, T>(accum[octet][down][pair], a[octet / slices_per_tap * pairs + pair],
                          {both[octet % 2 * 2], both[octet % 2 * 2 + 1]});
          }
        }
      }
    }
  }

  // To dense KRSC filters, of which the first `filters` exist.
  FL_DEVICE void store(f32* to, int filters) const {
    const int channel = u32(hw::lane_index()) / 4;
    FL_UNROLL
    for (int i = 0; i < 2 * octets; ++i) {
      const int filter = own_channel(i / 2) + i % 2;
      if (filter >= filters || !share_group(filter % 8, channel)) continue;
      f32* const own = to + filter * filter_size + channel % Direct::group;
      FL_UNROLL
      for (int j = 0; j < Down::taps * slices; ++j) {
        const int down = j / slices, slice = j % slices;
        hw::store_global(own + j * lesser(8, Direct::group),
                         accum[i / 2][down][slice / 2][slice % 2 * 2 + i % 2]);
      }
    }
  }
};

// Depthwise only, without tensor cores.
template <class T>
struct FmaCorrelation {
  f32 accum[octets][Down::taps][Across::taps][2] = {};

  // Only `lines` by `pixels` of the outputs exist. The others' zeros must not meet a NaN in x.
  FL_DEVICE void multiply(u32 input, u32 gradient, int channel, int lines, int pixels) {
    FL_NO_UNROLL
    for (int pixel = own_pixel(0); pixel < lesser(pixels, tile_pixels); pixel += 8) {
      FL_UNROLL
      for (int octet = 0; octet < octets; ++octet) {
        const u32 own = channel + own_channel(octet);
        Vector<f32, 2> dy[Direct::warp_lines];
        FL_UNROLL
        for (int line = 0; line < Direct::warp_lines; ++line)
          dy[line] = load_pair(gradient + GradientTile::offset(pixel, own) + line * GradientTile::line_bytes);
        FL_UNROLL
        for (int i = 0; i < Down::inputs(Direct::warp_lines) * Across::taps; ++i) {
          const int from = i / Across::taps, across = i % Across::taps;
          const u32 address = input + InputTile::offset(Across::input(pixel, across), own);
          const auto x = load_pair(address + from * InputTile::line_bytes);
          FL_UNROLL
          for (int j = 0; j < 2 * Direct::warp_lines; ++j) {
            const int line = j / 2, e = j % 2, down = Down::tap(from, line);
            if (down >= 0 && line < lines) accum[octet][down][across][e] += x[e] * dy[line][e];
          }
        }
      }
    }
  }

  FL_DEVICE void store(f32* to, int filters) const {
    FL_UNROLL
    for (int i = 0; i < 2 * octets; ++i) {
      const int filter = own_channel(i / 2) + i % 2;
      FL_UNROLL
      for (int tap = 0; tap < filter_size; ++tap) {
        f32 sum = accum[i / 2][tap / Across::taps][tap % Across::taps][i % 2];
        FL_UNROLL
        for (int mask = 4; mask < 32; mask *= 2) sum += hw::shuffle_xor(sum, mask);
        if (own_pixel(0) == 0 && filter < filters) hw::store_global(to + filter * filter_size + tap, sum);
      }
    }
  }
};

// Each warp stores the gradient of its own pixels, and reduce.cuh adds those up in a fixed order.
template <class Math>
FL_DEVICE void correlate(const Params& p) {
  const Role role(p);
  const auto load = [&](const Tile& tile, u32 stage) {
    tile.load_input(p, stage, role.slab);
    GradientTile::load(stage + InputTile::bytes, p.gradient, tile.image, tile.line, tile.column, role.slab);
  };
  Pipeline<decltype(load)> pipeline = {p, role, load};
  hw::await_earlier_kernels();
  pipeline.start();
  Math math;
  pipeline.run([&](const Tile& tile, u32 stage) {
    const u32 gradient = stage + InputTile::bytes + role.line * GradientTile::line_bytes;
    math.multiply(stage + input_bytes_above(role.line), gradient, role.channel,
                  p.height - tile.line - role.line, p.width - tile.column);
  });

  const int part = role.worker * (Direct::lines / Direct::warp_lines) + role.line / Direct::warp_lines;
  const int first = role.slab + role.channel;
  math.store(p.partials + (i64(part) * p.channels + first) * filter_size, p.channels - first);
}

}  // namespace direct
