// The simt family's math: FMAs, or dp4a for 8-bit integers. Each thread holds the same accumulators as it
// would with tensor cores, so all families share the epilogue.
#pragma once
#include "convert.cuh"
#include "hw/mma.cuh"
#include "mainloop/multistage.cuh"

namespace multistage {

// One instruction's operand: a float, or a word of four 8-bit integers.
template <class T>
struct TermOf {
  using Type = T;
};
template <>
struct TermOf<i8> : TermOf<u32> {};
template <>
struct TermOf<u8> : TermOf<u32> {};

template <class A, class B>
struct ScalarMath {
  using Term = typename TermOf<A>::Type;
  static constexpr int rows = warp_rows / 8, columns = warp_columns / 4;  // Per thread.
  // Two slices of operands must fit in the registers that the accumulators leave free.
  static constexpr int slice_words = rows * columns * size_of<Config::Sum> > 256 ? 2 : 4;
  static constexpr int terms = slice_words * 4 / greater(4, size_of<Term>);
  static constexpr int slice_depth = terms * size_of<Term> / size_of<A>;
  static constexpr int slices = Config::tile_k / slice_depth;

  struct Slice {
    Vector<Term, terms> a[rows], b[columns];
  };

  FL_DEVICE ScalarMath(const Params&, const Work&, int) {}

  template <class Tile>
  static FL_DEVICE Vector<Term, terms> read_terms(u32 tile, u32 first, u32 ahead, u32 k) {
    if constexpr (Tile::mn_major) {
      static_assert(same<Term, A>);
      Vector<Term, terms> run;
      FL_UNROLL
      for (int i = 0; i < terms; ++i)
        run[i] = hw::load_shared<Term>(Tile::element(tile, first, 0, ahead, k + i));
      return run;
    } else {
      return hw::load_shared<Vector<Term, terms>>(Tile::element(tile, first, 0, ahead, k));
    }
  }

  static FL_DEVICE Slice read(u32 stage, int row, int column, int slice) {
    const u32 g = u32(hw::lane_index()) / 4, t = u32(hw::lane_index()) % 4, k = slice * slice_depth;
    Slice operands;
    FL_UNROLL
    for (int i = 0; i < rows; ++i) operands.a[i] = read_terms<TileA>(stage, row + g, 8 * i, k);
    FL_UNROLL
    for (int j = 0; j < columns; ++j)
      operands.b[j] = read_terms<TileB>(stage + b_offset, column + 2 * t, j / 2 * 8 + j % 2, k);
    return operands;
  }

  // `p` is the parameter block, for edits that read `p.bound`. An older multistage.cuh does not pass it.
  template <class P = int>
  static FL_DEVICE void multiply(Sums& accum, const Slice& operands, const P& p = {}) {
    FL_UNROLL
    for (int k = 0; k < terms; ++k) {
      FL_UNROLL
      for (int i = 0; i < rows; ++i) {
        FL_UNROLL
        for (int j = 0; j < columns; ++j) {
          auto& sum = accum[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
          if constexpr (same<Term, A>)
            sum += widen(operands.a[i][k]) * widen(operands.b[j][k]);
          else
            sum = hw::dot4<A, B>(operands.a[i][k], operands.b[j][k], sum);
        }
      }
    }
  }
};

}  // namespace multistage
