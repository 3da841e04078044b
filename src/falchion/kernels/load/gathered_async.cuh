// Loads an `fl.gathered` operand with cp.async. The index picks the tile's rows, which run along M or N if
// the tile is K-major, and along K otherwise.
#pragma once
#include "load/operands.cuh"
#include "row_index.cuh"

// The first `Threads` threads of the CTA take part. Each has one vector of a row in every box, so that it
// needs few indices.
template <class Operand, class Source, int Threads>
struct GatherLoader {
  using Tile = typename Operand::Tile;
  using T = typename Tile::Element;
  static constexpr int vector = 16 / size_of<T>, threads_per_row = Tile::box_width / 16;
  static constexpr int rows_per_pass = Threads / threads_per_row;
  static constexpr int passes = (Tile::rows + rows_per_pass - 1) / rows_per_pass;
  static constexpr bool splits_groups =
      Tile::mn_major ? Config::groups_split_k
                     : (same<Operand, OperandA> ? Config::groups_split_m : Config::groups_split_n);

  // The threads that share a row load the row numbers of one pass each, in rounds.
  static constexpr int rounds = (passes + threads_per_row - 1) / threads_per_row;

  const Source& source;
  // This thread's position in the first pass.
  const int row = u32(hw::thread_index()) / threads_per_row;
  const int column = u32(hw::thread_index()) % threads_per_row * vector;
  const int begin, end;  // The range of the index that this tile may read.
  int entry;             // The next step's first for this thread.
  int columns_left;
  const T* from;
  decltype(load_index(source.index, 0)) rows[rounds];  // For the next step.

  FL_DEVICE GatherLoader(const Source& source, const Work& work)
      : source(source),
        begin(splits_groups ? work.group.begin : 0),
        end(splits_groups ? work.group.end : source.index.count) {
    const Position start = stored_position<Operand>(work).moved(row, column);
    entry = start.row + column / vector % passes * rows_per_pass;
    columns_left = source.columns - start.column;
    from = source.data + start.column;
    load_rows();
  }

  FL_DEVICE void load_rows() {
    FL_UNROLL
    for (int round = 0; round < rounds; ++round) {
      const int i = entry + round * rows_per_pass * threads_per_row;
      rows[round] = load_index(source.index, i, begin <= i && i < end);
    }
  }

  // Zero-fills out of bounds, and everywhere unless `wanted`. The whole warp must call it.
  FL_DEVICE void load_step(u32 tile, bool wanted = true) {
    int own[rounds];
    FL_UNROLL
    for (int round = 0; round < rounds; ++round)
      own[round] = is_stored(source.index, rows[round]) ? int(rows[round]) : -1;
    // Loads return in order, so row numbers that were requested after the copies would wait for them.
    if constexpr (Tile::mn_major) entry += Tile::depth, load_rows();
    FL_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int down = pass * rows_per_pass,
                lane = hw::lane_index() - column / vector + pass % threads_per_row;
      const int number = hw::shuffle(own[pass / threads_per_row], lane);
      if (down + rows_per_pass > Tile::rows && row + down >= Tile::rows) continue;
      const T* start = from + u32(number) * source.row_stride;
      FL_UNROLL
      for (int box = 0; box < Tile::boxes; ++box) {
        const int right = box * Tile::box_columns, left = columns_left - right;
        const int bytes = Config::ragged_rows ? lesser(vector, left) * size_of<T> : 16;
        hw::copy_async(Tile::address(tile, row, column, down) + box * Tile::box_bytes, start + right,
                       wanted && number >= 0 && left > 0 ? bytes : 0);
      }
    }
    if constexpr (!Tile::mn_major) from += Tile::depth, columns_left -= Tile::depth;
  }
};

// On Volta and Turing it stays as it is, and its copies are synchronous. See load/buffered.cuh.
template <class Loader>
struct Buffered;
template <class Operand, class Source, int Threads>
struct Buffered<GatherLoader<Operand, Source, Threads>> : GatherLoader<Operand, Source, Threads> {
  using GatherLoader<Operand, Source, Threads>::GatherLoader;
};
