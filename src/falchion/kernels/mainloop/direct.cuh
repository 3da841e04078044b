// Direct convolution, for groups of a few channels and for depthwise layers, which are memory-bound.
//
// A CTA keeps one slab of channels and walks over tiles of pixels, which cp.async loads ahead. Each warp
// takes a few lines and channels of the tile. Its filters, or in wgrad their gradients, stay in registers. It
// loads each input line once for each tap across, and uses that for all the taps down.
#pragma once
#include "convert.cuh"
#include "load/direct_async.cuh"

namespace direct {

// Channels are taken in blocks: one group, or as many groups as make an *octet* of 8 channels. A *slice* is
// an octet of a block at one tap across, which is one ldmatrix matrix for each 8 pixels. An MMA takes two
// slices.
constexpr int block_channels = greater(8, Direct::group), blocks = Direct::warp_channels / block_channels;
constexpr int slices_per_tap = block_channels / 8, octets = Direct::warp_channels / 8;

FL_DEVICE bool share_group(u32 a, u32 b) { return a / Direct::group == b / Direct::group; }

// For a word of two 16-bit values.
FL_DEVICE u32 pair_mask(bool low, bool high) { return (low ? 0xFFFFu : 0) | (high ? 0xFFFF0000u : 0); }

// Without tensor cores, threads keep the MMA accumulator layout: two channels of each octet, in two pixels.
FL_DEVICE u32 own_pixel(int half) { return u32(hw::lane_index()) / 4 + 8 * half; }
FL_DEVICE u32 own_channel(int octet) { return u32(hw::lane_index()) % 4 * 2 + 8 * octet; }

FL_DEVICE Vector<f32, 2> load_pair(u32 address) {
  const auto pair = hw::load_shared<Vector<T, 2>>(address);
  return {widen(pair[0]), widen(pair[1])};
}

// A warp's part of the work. CTAs that run together have the slabs of the same pixels, and share cache lines.
struct Role {
  int worker, slab;   // Its CTA's first tile and first channel.
  int line, channel;  // Its own first, within a tile.

  FL_DEVICE explicit Role(const Params& p) {
    constexpr u32 side_by_side = Direct::channels / Direct::warp_channels;
    const Division block = divide(hw::block_index(), p.slabs);
    const u32 warp = hw::warp_index();
    worker = block.quotient, slab = block.remainder * Direct::channels;
    line = warp / side_by_side * Direct::warp_lines, channel = warp % side_by_side * Direct::warp_channels;
  }
};

// The ring of stages. `load(tile, stage)` starts the copies of a tile.
template <class Load>
struct Pipeline {
  const Params& p;
  const Role& role;
  const Load load;
  u32 loaded = role.worker;  // Unsigned: the increment past the end may exceed 2^31.

  FL_DEVICE void load_next(int stage) {
    if (loaded < u32(p.tile_count)) load(Tile(p, loaded), hw::shared_base() + stage * Direct::stage_bytes);
    hw::commit_copies();
    loaded += p.workers;
  }
  FL_DEVICE void start() {
    FL_NO_UNROLL
    for (int stage = 0; stage < Direct::stages - 1; ++stage) load_next(stage);
  }
  // Calls `compute(tile, stage)` for each tile that has work for the warp.
  template <class Compute>
  FL_DEVICE void run(Compute compute) {
    int stage = 0, drained = Direct::stages - 1;
    FL_NO_UNROLL
    for (u32 index = role.worker; index < u32(p.tile_count); index += p.workers) {
      hw::wait_for_copies<Direct::stages - 2>();
      hw::sync_block();
      load_next(drained);
      const Tile tile(p, index);
      if (tile.line + role.line < p.height && role.slab + role.channel < p.channels)
        compute(tile, hw::shared_base() + stage * Direct::stage_bytes);
      drained = stage;
      stage = stage + 1 == Direct::stages ? 0 : stage + 1;
    }
  }
};

}  // namespace direct
