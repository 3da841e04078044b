// Assigns the tiles of a batched GEMM to clusters, round robin. A cluster's tiles count as one.
//
// The first `whole_tiles` are data-parallel: one cluster does all of K. The others are "cut tiles". Their K
// steps are concatenated, `pitch` per tile, and divided into `shares` of `span` steps. That is stream-K. If
// the pitch is a multiple of the span, no share crosses into another tile, and it is split-K.
// epilogue/finish.cuh or mainloop/sm90_split.cuh reduces the partial accumulators.
#pragma once
#include "schedule/work.cuh"

struct TileScheduler {
  static constexpr bool reads_memory = false;

  u32 item;  // Unsigned: the increment past the end may exceed 2^31.
  const int clusters;
  int steps_dealt = 0;  // K steps of the current share that are already assigned.

  FL_DEVICE explicit TileScheduler(const Params& p, bool /* whole_warp */ = true)
      : item(u32(own_block_index(p)) / cluster_size), clusters(u32(own_block_count(p)) / cluster_size) {}

  // Rasterisation: concurrent tiles should share rows of A and columns of B in L2. So the order sweeps a band
  // of a few rows column by column, and returns along the next band.
  template <class Schedule>
  static FL_DEVICE Position locate(const Schedule& s, int tile, int rank) {
    const Division matrix = divide(tile, s.tiles_per_matrix);
    const Division band = divide(matrix.remainder, s.tiles_per_band);
    const bool last = band.quotient == s.last_band;
    const Division cell =
        last ? divide(band.remainder, s.last_band_rows) : divide(band.remainder, s.band_rows);
    const int row = band.quotient * s.band_rows.value + cell.remainder;
    const int column = band.quotient % 2 ? s.columns - 1 - cell.quotient : cell.quotient;

    Position position;
    unravel(matrix.quotient, s.batch, position.batch);
    position.row = (row * Config::cluster_m + rank % Config::cluster_m) * Config::tile_m;
    position.column = (column * Config::cluster_n + rank / Config::cluster_m) * Config::tile_n;
    return position;
  }

  // For K = 0, where every tile counts as cut.
  template <class Schedule>
  FL_DEVICE bool find(const Schedule& s, int tile, int rank, Work& work) const {
    work = {locate(s, tile, rank), 0, 0, false, 0};
    return tile < s.cut_tiles;
  }

  // Neither index decreases along the steps, so their sum is unique.
  static FL_DEVICE int partial_buffer(int share, int cut_tile, int rank) {
    return (share + cut_tile) * cluster_size + rank;
  }

  template <class Schedule>
  FL_DEVICE bool next(const Schedule& s, Work& work) {
    if (Config::has_whole_tiles && item < u32(s.whole_tiles)) {
      work = {locate(s, item, cluster_rank()), 0, s.steps, false, 0};
      item += clusters;
      return true;
    }
    if (!Config::has_cut_tiles || item - s.whole_tiles >= u32(s.shares)) return false;

    const int share = item - s.whole_tiles;
    const auto [cut_tile, first_step] = divide(share * s.span.value + steps_dealt, s.pitch);
    const int steps = lesser(s.span.value - steps_dealt, s.steps - first_step);
    work = {locate(s, s.whole_tiles + cut_tile, cluster_rank()), first_step, steps, true,
            partial_buffer(share, cut_tile, cluster_rank())};
    steps_dealt += s.pitch.value - first_step;
    if (steps_dealt >= s.span.value || cut_tile + 1 == s.cut_tiles) {
      item += clusters;
      steps_dealt = 0;
    }
    return true;
  }
};
