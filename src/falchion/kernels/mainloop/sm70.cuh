// The sm70 family: Volta's mma.m8n8k4, with no ldmatrix and no cp.async.
//
// One MMA covers 16 rows by 16 columns. A quad pair takes the rows 4 * i to 4 * i + 3 of each 8, where i is
// bit 3 of the lane, and likewise the columns by bit 2. So each half of a warp reads 8 neighbouring rows of a
// K-major tile, or 16 bytes from each of 4 rows of an MN-major one, and the swizzle leaves no bank conflict.
#pragma once
#include "hw/mma_sm70.cuh"
#include "load/buffered.cuh"
#include "mainloop/multistage.cuh"

namespace multistage {

template <class A, class B>
struct VoltaMath {
  static_assert(same<A, f16> && same<B, f16>);
  static constexpr int slices = Config::tile_k / 4;
  using Operand = Vector<u32, 2>;

  struct Slice {
    Operand a[strips], b[warp_columns / 16];
  };

  FL_DEVICE VoltaMath(const Params&, const Work&, int) {}

  // Reads the fragment at `first + ahead` along M or N.
  template <class Tile, int LaneBit>
  static FL_DEVICE Operand read_block(u32 tile, int first, int ahead, int slice) {
    const u32 lane = hw::lane_index(), t = lane % 4, mn = first + lane / 16 * 8 + (lane >> LaneBit) % 2 * 4;
    const u32 place = Tile::mn_major ? Tile::at(mn, t) : Tile::at(mn + t, 0);
    // The swizzle XORs the index of a 16-byte unit, so a few address registers serve all of a step's loads.
    const u32 further = Tile::at(ahead, 4 * slice), unit = further % Tile::box_width / 16 * 16;
    return hw::load_shared<Operand>(hw::opaque(hw::opaque(tile + hw::opaque(place)) ^ unit) +
                                    (further - unit));
  }

  static FL_DEVICE Slice read(u32 stage, int row, int column, int slice) {
    Slice operands;
    FL_UNROLL
    for (int i = 0; i < strips; ++i) operands.a[i] = read_block<TileA, 3>(stage, row, 16 * i, slice);
    FL_UNROLL
    for (int j = 0; j < warp_columns / 16; ++j)
      operands.b[j] = read_block<TileB, 2>(stage + b_offset, column, 16 * j, slice);
    return operands;
  }

  // `p` is the parameter block, for edits that read `p.bound`. An older multistage.cuh does not pass it.
  template <class P = int>
  static FL_DEVICE void multiply(Sums& accum, const Slice& operands, const P& p = {}) {
    FL_UNROLL
    for (int j = 0; j < warp_columns / 16; ++j) {
      FL_UNROLL
      for (int i = 0; i < strips; ++i)
        hw::mma_volta<TileA::mn_major, TileB::mn_major>(accum[i] + 8 * j, operands.a[i], operands.b[j]);
    }
  }
};

}  // namespace multistage

namespace sm70 {

// Shuffles the accumulators into the layout of epilogue/chunk.cuh, once for each tile, and then runs `Base`.
//
// The bits of a row within its 16 are, from the highest, lane bit 4, lane bit 3, index bit 1 and lane bit 0.
// The epilogue wants index bit 1 and then lane bits 4 to 2. Lane bits 2 and 1 of a column move to 1 and 0.
template <class Base>
struct ShufflingEpilogue : Base {
  using Base::Base;

  FL_DEVICE void run(const Params& p, const Work& work, multistage::Sums& accum) {
    const u32 lane = hw::lane_index(), source = (lane & 16) / 2 + lane % 4 * 2 + lane / 4 % 2;
    const bool sends_second = lane & 16, takes_second = lane & 8;
    FL_UNROLL
    for (auto& strip : accum) {
      FL_UNROLL
      for (int pair = 0; pair < multistage::warp_columns / 4; ++pair) {
        f32 &first = strip[pair / 2 * 4 + pair % 2], &second = (&first)[2];
        const f32 near = hw::shuffle(sends_second ? second : first, source + 16 * takes_second);
        const f32 far = hw::shuffle(sends_second ? first : second, source + 16 * !takes_second);
        first = takes_second ? far : near;
        second = takes_second ? near : far;
      }
    }
    Base::run(p, work, accum);
  }
};

template <class Math, class Scheduler, class LoaderA, class LoaderB, class Epilogue>
FL_DEVICE void run(const Params& p) {
  multistage::run<Math, Scheduler, Buffered<LoaderA>, Buffered<LoaderB>, ShufflingEpilogue<Epilogue>>(p);
}

}  // namespace sm70
