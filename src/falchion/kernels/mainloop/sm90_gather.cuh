// The Hopper mainloop for an MN-major A in TF32, which wgmma cannot read from shared memory. Each thread
// gathers its own elements into registers. That takes a third of the shared memory bandwidth that transposing
// the tile and then reading it would.
#pragma once
#include "mainloop/sm90.cuh"

namespace sm90 {

// Takes the place of a Transform.
struct GatheredA {
  const bool odd = hw::lane_index() % 2;
  u32 places[2];  // Of the thread's first loads from its upper and lower row.

  // A thread needs k and k + 4. Odd lanes load them in the other order, which avoids bank conflicts.
  FL_DEVICE explicit GatheredA(int warp_row) {
    const u32 lane = hw::lane_index();
    FL_UNROLL
    for (int half = 0; half < 2; ++half)
      places[half] = TileA::at(warp_row + lane / 4 + 8 * half, lane % 4 + 4 * odd);
  }

  // `down` is a multiple of 64, and `k` of 8.
  FL_DEVICE void load(u32 (&fragment)[4], u32 stage, int down, int k) const {
    FL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 address = stage + places[half], ahead = TileA::at(down, k);
      const u32 first = hw::load_shared<u32>(address + ahead);
      const u32 second = hw::load_shared<u32>((address ^ TileA::at(0, 4)) + ahead);
      fragment[half] = odd ? second : first;
      fragment[half + 2] = odd ? first : second;
    }
  }
};

// Each step has two parts: one is gathered while the tensor cores multiply the other.
template <>
FL_DEVICE void accumulate_transformed<GatheredA>(Strip (&accum)[strips], Pipeline& pipeline, const Params&,
                                                 const Work& work, int warp_row) {
  using Wgmma = hw::RegisterWgmma<Config::tile_n, f32, false>;
  constexpr int slices = Config::tile_k / 16;  // Slices of 8 along K in each part.
  const GatheredA tile(warp_row);
  clear(accum);
  u32 a[2][strips * slices][4];
  int previous = 0, step = 0;
  FL_NO_UNROLL
  do {
    const u32 stage = pipeline.wait_until_full();
    const u64 b = hw::opaque(descriptor<TileB>(stage + b_offset));
    FL_UNROLL
    for (int part = 0; part < 2; ++part) {
      const auto k = [&](int i) { return 8 * (slices * part + i % slices); };
      FL_UNROLL
      for (int i = 0; i < strips * slices; ++i) tile.load(a[part][i], stage, i / slices * 64, k(i));
      FL_UNROLL
      for (int i = 0; i < strips * slices; ++i) hw::pin_registers(a[part][i]);
      hw::wgmma_fence();
      FL_UNROLL
      for (int i = 0; i < strips * slices; ++i)
        Wgmma::multiply(accum[i / slices], a[part][i], b + TileB::at(0, k(i)) / 16);
      hw::wgmma_commit();
      hw::wgmma_wait<1>();  // The other part's registers are free again.
      if (part == 0 && step > 0) pipeline.release(previous);
    }
    previous = pipeline.stage;
    pipeline.advance();
  } while (++step < work.steps);
  hw::wgmma_wait<0>();
  FL_UNROLL
  for (int s = 0; s < strips; ++s) hw::pin_registers(accum[s]);
  pipeline.release(previous);
}

}  // namespace sm90
