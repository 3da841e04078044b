// The unit of work that a tile scheduler gives the loaders, the mainloop and the epilogue.
//
// Here and in the other headers, `Config` and `Params` are structs that the generated source defines before
// it includes them. `fl.explain(...).source` shows both. `Config::Sum` is the accumulator's type.
// `Config::has_cut_tiles` says that split-K or stream-K divides some tiles, and `has_whole_tiles` that some
// are not divided. `p.bound` holds a plan's bound values, and `FL_BOUND_name` is defined for each.
#pragma once
#include "divide.cuh"
#include "grid.cuh"

constexpr int cluster_size = Config::cluster_m * Config::cluster_n;

// A cluster is a run of consecutive CTAs, whose tiles go down M first.
FL_DEVICE int cluster_rank() { return u32(hw::block_index()) % cluster_size; }

// An element of the GEMM's output. A tile or a chunk is identified by its first element.
struct Position {
  int batch[Config::batch_rank];
  int row, column;

  FL_DEVICE Position moved(int down, int right) const {
    Position there = *this;
    there.row += down;
    there.column += right;
    return there;
  }
};

// In a grouped GEMM, the range of M or of K that a tile belongs to.
struct Group {
  int begin, end;
  int first_k;     // Where groups split K, the first step starts here, at or before `begin`.
  bool is_vacant;  // Whether these are the rows past the last offset, whose results are zero.
};

// One output tile and a range of K steps. The tile may be partly or, in a cluster, wholly out of bounds.
struct Work {
  Position tile;
  int first_step, steps;
  bool is_partial;  // Whether split-K or stream-K divides the tile,
  int buffer;       // and if so, which buffer takes the partial accumulators.
  Group group = {};
};

// One past the last row that a tile may store.
FL_DEVICE int row_end(const Params& p, const Work& work) {
  return Config::groups_split_m ? work.group.end : p.m;
}

// Whether an array's rows are pixels with no uniform stride between them.
template <class Array, class = void>
constexpr bool has_pixel_rows = false;
template <class Array>
constexpr bool has_pixel_rows<Array, decltype(void(&Array::pixels))> = true;

template <class Array>
FL_DEVICE i64 row_offset(const Array& array, int row) {
  if constexpr (has_pixel_rows<Array>) {
    int pixel[3];
    unravel(row, array.pixels, pixel);
    return dot(pixel, array.pixel_strides);
  } else {
    return row * array.row_stride;
  }
}

// The distance in elements from `row` to `row + down`.
template <class Array>
FL_DEVICE i64 row_distance(const Array& array, int row, int down) {
  return has_pixel_rows<Array> ? row_offset(array, row + down) - row_offset(array, row)
                               : row_offset(array, down);
}

// Whether each stored element applies to a block of elements, as block scales do.
template <class Array, class = void>
constexpr bool has_blocks = false;
template <class Array>
constexpr bool has_blocks<Array, decltype(void(&Array::blocks))> = true;

// The address of an element of an array in the parameter block.
template <class Array>
FL_DEVICE auto* address_of(const Array& array, Position at) {
  if constexpr (has_blocks<Array>) {
    FL_UNROLL
    for (int i = 0; i < Config::batch_rank; ++i) at.batch[i] = divide(at.batch[i], array.blocks[i]).quotient;
    at.row = divide(at.row, array.blocks[Config::batch_rank]).quotient;
    at.column = divide(at.column, array.blocks[Config::batch_rank + 1]).quotient;
  }
  return array.data + dot(at.batch, array.batch_strides) + row_offset(array, at.row) +
         at.column * array.column_stride;
}

// The same position in TMA coordinates, which start from the innermost axis.
struct TmaCoordinates {
  int at[2 + Config::batch_rank];

  FL_DEVICE explicit TmaCoordinates(const Position& position) : at{position.column, position.row} {
    FL_UNROLL
    for (int i = 0; i < Config::batch_rank; ++i) at[2 + i] = position.batch[Config::batch_rank - 1 - i];
  }
};
