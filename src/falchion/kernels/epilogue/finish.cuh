// The reduction kernel of split-K and stream-K. For each cut tile (one whose K was split), it adds the
// partial accumulators in a fixed order and runs the epilogue once. No CTA waits for another, and there are
// no counters to reset.
#pragma once
#include "epilogue/epilogue.cuh"

// A CTA takes 16 rows of `Columns`, which is one chunk unless the columns are folded. Each of its warps
// reduces 8 columns at a time, to keep many loads in flight.
constexpr int finish_threads = Config::chunk_columns / 8 * 32;

template <class Scheduler, class Fusion, int Columns = Config::chunk_columns,
          template <class, int, int, int> class Epilogue = WarpEpilogue>
FL_DEVICE void finish_cut_tiles(const Params& p) {
  constexpr u32 across = Config::tile_n / Columns, per_tile = Config::tile_m / 16 * across;
  const u32 index = own_block_index(p), warp = hw::warp_index();
  const int cut_tile = index / per_tile / cluster_size, rank = index / per_tile % cluster_size;
  const int row = index % per_tile / across * 16, column = index % across * Columns;
  const auto& s = p.schedule;
  const Work work = {Scheduler::locate(s, s.whole_tiles + cut_tile, rank), 0, s.steps, false, 0};
  const int first = divide(cut_tile * s.pitch.value, s.span).quotient;
  const int end = divide(cut_tile * s.pitch.value + s.steps - 1, s.span).quotient + 1;

  hw::await_earlier_kernels();
  if (work.tile.row + row >= p.m || work.tile.column + column >= p.n) return;
  Epilogue<Fusion, 1, 0, Columns> epilogue(hw::shared_base(), row, column);
  if (warp == 0) epilogue.prepare(p, work);

  // More loads in flight cost registers. Only split-K's small tiles make so few CTAs that all still fit.
  constexpr bool has_few_ctas = !Config::has_whole_tiles && Config::tile_m * Config::tile_n <= 64 * 128;
  constexpr int at_once = has_few_ctas && size_of<Config::Sum> <= 4 ? 16 : 8;
  const u32 exchange = hw::shared_base() + Config::staging_bytes;
  FL_NO_UNROLL
  for (int right = 0; right < Columns; right += Config::chunk_columns) {
    PartialSums total = {};
    FL_NO_UNROLL
    for (int share = first; share < end; share += at_once) {
      PartialSums parts[at_once] = {};
      FL_UNROLL
      for (int i = 0; i < at_once; ++i) {
        const int buffer = Scheduler::partial_buffer(share + i, cut_tile, rank);
        if (share + i < end)
          parts[i] = hw::load_global(partial_sums(p.partials, buffer, row, column + right + 8 * warp));
      }
      FL_UNROLL
      for (int i = 0; i < 4 * at_once; ++i)
        total[i % 4] = SumOf<Config::Sum>::combine(total[i % 4], parts[i / 4][i % 4]);
    }
    hw::store_shared(exchange + (4 * right + hw::thread_index()) * size_of<PartialSums>, total);
  }
  hw::sync_block();
  if (warp > 0) return;
  Config::Sum accum[1][Columns / 2];
  FL_UNROLL
  for (int block = 0; block < Columns / 8; ++block) {
    const auto four =
        hw::load_shared<PartialSums>(exchange + (32 * block + hw::lane_index()) * size_of<PartialSums>);
    FL_UNROLL
    for (int i = 0; i < 4; ++i) accum[0][4 * block + i] = four[i];
  }
  epilogue.run(p, work, accum);
  epilogue.drain();
}
