// The kernel for K = 0: the epilogue alone, on accumulators of zero. Each warp takes 16 rows of
// `Columns`: one chunk, or the run of a short reduction.
// A prologue's own pass also runs this kernel. The parts under FL_BOUND_drawn are this example's edits.
#pragma once
#include "epilogue/epilogue.cuh"

#ifdef FL_BOUND_drawn
FL_DEVICE u32 scramble(u32 x) {
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 15) * 0x9E3779B1u + 1;
  return x;
}

// A warp draws the masks of exactly the weights that it is about to read, so it depends on no other warp.
// The weights are p.in0. They are dense and the masks are made like them, so one offset serves all three.
FL_DEVICE void draw_masks(const Params& p, const Position& corner) {
  for (int i = 0; i < Full::count; ++i) {
    const Position at = corner.moved(Full::row(i), Full::column(i));
    if (at.row >= p.m || at.column >= p.n) continue;
    const i64 offset = address_of(p.in0, at) - p.in0.data;
    const u32 random = scramble(u32(offset) + scramble(u32(p.bound.seed))) >> 8;
    const int bit = random % 10 == 0 ? 1 << random / 10 % 8 : 0;
    const bool is_one = random / 80 % 2;
    hw::store_global(p.bound.zeros.data + offset, i8(is_one ? 0 : bit));
    hw::store_global(p.bound.ones.data + offset, i8(is_one ? bit : 0));
  }
}
#endif

template <class Scheduler, class Fusion, int Warps, int Columns = Config::chunk_columns,
          template <class, int, int, int> class Epilogue = WarpEpilogue>
FL_DEVICE void epilogue_alone(const Params& p) {
  constexpr u32 across = Config::tile_n / Columns, per_tile = Config::tile_m / 16 * across;
  const u32 warp = hw::warp_index(), index = u32(own_block_index(p)) * Warps + warp;
  const int tile = index / per_tile / cluster_size, rank = index / per_tile % cluster_size;
  const int row = index % per_tile / across * 16, column = index % across * Columns;

  hw::await_earlier_kernels();
  Work work;
  const bool is_idle = !Scheduler(p).find(p.schedule, tile, rank, work) ||
                       work.tile.row + row >= row_end(p, work) || work.tile.column + column >= p.n;
#ifdef FL_BOUND_drawn
  if (!hw::load_global(p.bound.drawn.data)) {
    if (!is_idle) draw_masks(p, work.tile.moved(row, column));
    hw::sync_warp();  // Each lane has read the flag, and now sees the others' masks.
    // A warp that set the flag early would stop later ones from drawing, so the last to arrive sets it.
    if (hw::lane_index() == 0 && hw::atomic_add(p.bound.arrived.data, 1) == hw::block_count() * Warps - 1)
      hw::store_global(p.bound.drawn.data, 1);
  }
#endif
  if (is_idle) return;
  Epilogue<Fusion, 1, 0, Columns> epilogue(hw::shared_base() + warp * Config::staging_bytes, row, column);
  const Config::Sum accum[1][Columns / 2] = {};
  epilogue.prepare(p, work);
  epilogue.run(p, work, accum);
}
