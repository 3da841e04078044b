// The epilogue's unit of work. A warp processes its accumulators one chunk (epilogue subtile) at a time, 16
// rows by Config::chunk_columns, and never waits for another warp.
#pragma once
#include "schedule/work.cuh"
#include "shared_tile.cuh"

struct Chunk {
  Position corner;
  int rows_left, columns_left;  // From the corner to the end of M and N; zero or less if out of bounds.
  u32 staging;                  // The warp's own shared memory.
  int number;                   // Its index among the warp's chunks of the tile.
  bool is_vacant;               // See Group.
};

// Which elements of a chunk a thread holds: the MMA accumulator layout. In each block of 8 columns it has a
// run of 2, in two rows 8 apart. Where the epilogue merges pairs of columns, as SwiGLU does, the run is 1.
template <int Run>
struct Layout {
  static constexpr int run = Run;
  static constexpr int columns = Config::chunk_columns / 2 * Run;
  static constexpr int count = columns / 2;

  static FL_DEVICE int row(int i) { return u32(hw::lane_index()) / 4 + i / Run % 2 * 8; }
  static FL_DEVICE int column(int i) {
    return i / (2 * Run) * 4 * Run + u32(hw::lane_index()) % 4 * Run + i % Run;
  }

  // The chunk in the coordinates of an array with this layout's width.
  static FL_DEVICE Chunk view(Chunk chunk) {
    chunk.corner.column >>= 2 - Run;
    chunk.columns_left >>= 2 - Run;
    return chunk;
  }
  static FL_DEVICE bool holds(const Chunk& view, int i) {
    return row(i) < view.rows_left && column(i) < view.columns_left;
  }
};
using Full = Layout<2>;
using Halved = Layout<1>;

// A thread's values for one chunk.
template <class T, class L>
struct Fragment {
  T values[L::count];
  FL_DEVICE T& operator[](int i) { return values[i]; }
  FL_DEVICE const T& operator[](int i) const { return values[i]; }
};

// A chunk staged in shared memory, which converts between fragments and contiguous rows.
template <class T, class L>
using StagedChunk = SharedTile<T, 16, L::columns>;

// The address of a thread's value `i`, for a chunk at the start of the staging area.
template <class T, class L>
FL_DEVICE u32 staged_address(const Chunk& chunk, int i) {
  return StagedChunk<T, L>::address(chunk.staging, L::row(0), L::column(i), i / L::run % 2 * 8);
}
