// Runs the epilogue on a warp's accumulators and stores the results, in every family. `Fusion` is generated
// from the user's function.
#pragma once
#include "epilogue/activations.cuh"
#include "epilogue/inputs.cuh"
#include "epilogue/outputs.cuh"
#include "epilogue/reduced_output.cuh"

// Split-K's partial accumulators keep each 16 x 8 block in fragment order, so that a warp moves it in one
// coalesced access.
using PartialSums = Vector<Config::Sum, 4>;
FL_DEVICE PartialSums* partial_sums(Config::Sum* buffers, int buffer, u32 row, u32 column) {
  const i64 tile = i64(buffer) * Config::tile_m * Config::tile_n;
  return reinterpret_cast<PartialSums*>(buffers + tile + row * Config::tile_n + column * 16) +
         hw::lane_index();
}

// In wgrad, the implicit GEMM may pad each tap's channels. This maps a padded index to the arrays' own. No
// chunk spans two taps.
template <class Gaps>
FL_DEVICE void close_gaps(const Gaps& gaps, int& first, int& left) {
  const Division tap = divide(first, gaps.pitch);
  first = tap.quotient * gaps.channels + tap.remainder;
  left = lesser(left, gaps.channels - tap.remainder);
}

// One past the last column that a tile may store.
FL_DEVICE int column_end(const Params& p, const Work& work) {
  return Config::groups_split_n ? work.group.end : p.n;
}

// The warp holds `Strips` of 16 rows by `Columns`, each `StripPitch` rows below the last.
template <class Fusion, int Strips, int StripPitch, int Columns>
struct WarpEpilogue {
  static constexpr int per_strip = Columns / Config::chunk_columns, chunks = Strips * per_strip;
  using Sums = Config::Sum[Strips][Columns / 2];

  const u32 staging;
  const int row, column;  // The warp's first element within a tile.
  Fusion fusion;

  FL_DEVICE WarpEpilogue(u32 staging, int row, int column) : staging(staging), row(row), column(column) {}

  template <class P>
  FL_DEVICE Chunk chunk(const P& p, const Work& work, int i) const {
    const Position corner =
        work.tile.moved(row + i / per_strip * StripPitch, column + i % per_strip * Config::chunk_columns);
    Chunk chunk = {corner, row_end(p, work) - corner.row, column_end(p, work) - corner.column, staging,
                   i,      work.group.is_vacant};
    if constexpr (Config::row_gaps) close_gaps(p.gaps, chunk.corner.row, chunk.rows_left);
    if constexpr (Config::column_gaps) close_gaps(p.gaps, chunk.corner.column, chunk.columns_left);
    return chunk;
  }

  // Prefetches the epilogue's inputs, so that they have arrived when the mainloop ends.
  FL_DEVICE void prepare(const Params& p, const Work& work) {
    if (work.is_partial) return;
    FL_UNROLL
    for (int i = 1; i < chunks; ++i) fusion.prefetch(p, chunk(p, work, i));
    fusion.fetch(p, chunk(p, work, 0));
  }

  FL_DEVICE void run(const Params& p, const Work& work, const Sums& accum) {
    if (work.is_partial) return store_partial(p, work, accum);
    if constexpr (Config::rolls_epilogue)
      run_rolled(p, work, accum);
    else
      run_unrolled(p, work, accum);
  }

  FL_DEVICE void run_chunk(const Params& p, const Work& work, int i, const Config::Sum* accum) {
    const auto inputs = fusion.read(p, chunk(p, work, i));
    if (i + 1 < chunks) fusion.fetch(p, chunk(p, work, i + 1));
    fusion.apply(p, chunk(p, work, i), accum, inputs);
  }

  FL_DEVICE void run_unrolled(const Params& p, const Work& work, const Sums& accum) {
    FL_UNROLL
    for (int i = 0; i < chunks; ++i)
      run_chunk(p, work, i, accum[i / per_strip] + i % per_strip * Full::count);
  }

  // Unrolled, a long epilogue would overflow the instruction cache. Registers cannot be indexed at run time,
  // so this loop picks each chunk's accumulators with selects.
  FL_DEVICE void run_rolled(const Params& p, const Work& work, const Sums& accum) {
    FL_NO_UNROLL
    for (int i = 0; i < chunks; ++i) {
      Fragment<Config::Sum, Full> own;
      FL_UNROLL
      for (int other = 0; other < chunks; ++other) {
        FL_UNROLL
        for (int j = 0; j < Full::count; ++j)
          if (other == 0 || other == i)
            own[j] = accum[other / per_strip][other % per_strip * Full::count + j];
      }
      run_chunk(p, work, i, own.values);
    }
  }

  FL_DEVICE void store_partial(const Params& p, const Work& work, const Sums& accum) {
    FL_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      const int first_row = row + strip * StripPitch;
      if (work.tile.row + first_row >= p.m) continue;
      FL_UNROLL
      for (int block = 0; block < Columns / 8; ++block) {
        const Config::Sum* four = accum[strip] + 4 * block;
        hw::store_global(partial_sums(p.partials, work.buffer, first_row, column + 8 * block),
                         PartialSums{four[0], four[1], four[2], four[3]});
      }
    }
  }

  // The CTA must not exit before TMA stores have read its shared memory.
  FL_DEVICE void drain() const {
#if FL_ARCH >= 900
    if (Config::tma_outputs > 0) hw::wait_for_tma_stores<0>();
#endif
  }
};
