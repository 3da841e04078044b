// What a scheduler hands to loaders, mainloop and epilogue.
//
// Here and in the other headers, `Config` and `Params` are the structs that the generated source defines
// before it includes them. `fl.explain(...).source` shows both.
#pragma once
#include "divide.cuh"
#include "grid.cuh"

constexpr int cluster_size = Config::cluster_m * Config::cluster_n;

// A cluster is a run of consecutive blocks, whose tiles go down M first.
FL_DEVICE int cluster_rank() { return u32(hw::block_index()) % cluster_size; }

// An element of the product. Tiles and chunks are known by their first.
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

// In a grouped product, the range of M or of K that a tile belongs to.
struct Group {
  int begin, end;
  int first_k;     // Where groups split K, the first step starts here, at or before `begin`.
  bool is_vacant;  // Whether these are the rows past the last offset, whose results are zero.
};

// A tile's sum over a range of steps along K. The tile may overhang the matrix or, in a cluster, miss it.
struct Work {
  Position tile;
  int first_step, steps;
  bool is_partial;  // Whether the tile is one of those cut along K,
  int buffer;       // and then which buffer the partial sums go to.
  Group group = {};
};

// One past the last row that a tile may store.
FL_DEVICE int row_end(const Params& p, const Work& work) {
  return Config::groups_split_m ? work.group.end : p.m;
}

// Whether an array's rows are pixels that no one stride steps through.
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

// From `row` to the one that is `down` below it.
template <class Array>
FL_DEVICE i64 row_distance(const Array& array, int row, int down) {
  return has_pixel_rows<Array> ? row_offset(array, row + down) - row_offset(array, row)
                               : row_offset(array, down);
}

// Whether each stored element stands for a block of them.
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

// The same place as TMA coordinates, which start from the innermost axis.
struct TmaCoordinates {
  int at[2 + Config::batch_rank];

  FL_DEVICE explicit TmaCoordinates(const Position& position) : at{position.column, position.row} {
    FL_UNROLL
    for (int i = 0; i < Config::batch_rank; ++i) at[2 + i] = position.batch[Config::batch_rank - 1 - i];
  }
};
