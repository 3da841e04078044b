// The kernel for K = 0: the epilogue alone, on accumulators of zero. Each warp takes 16 rows of
// `Columns`: one chunk, or the run of a short reduction.
#pragma once
#include "epilogue/epilogue.cuh"

template <class Scheduler, class Fusion, int Warps, int Columns = Config::chunk_columns,
          template <class, int, int, int> class Epilogue = WarpEpilogue>
FL_DEVICE void epilogue_alone(const Params& p) {
  constexpr u32 across = Config::tile_n / Columns, per_tile = Config::tile_m / 16 * across;
  const u32 warp = hw::warp_index(), index = u32(own_block_index(p)) * Warps + warp;
  const int tile = index / per_tile / cluster_size, rank = index / per_tile % cluster_size;
  const int row = index % per_tile / across * 16, column = index % across * Columns;

  hw::await_earlier_kernels();
  Work work;
  if (!Scheduler(p).find(p.schedule, tile, rank, work)) return;
  if (work.tile.row + row >= row_end(p, work) || work.tile.column + column >= p.n) return;
  Epilogue<Fusion, 1, 0, Columns> epilogue(hw::shared_base() + warp * Config::staging_bytes, row, column);
  const Config::Sum accum[1][Columns / 2] = {};
  epilogue.prepare(p, work);
  epilogue.run(p, work, accum);
}
