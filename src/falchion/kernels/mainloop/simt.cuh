// The simt family's arithmetic: fused multiply-adds, or dp4a for 8-bit integers. A thread owns the same
// elements as it would with tensor cores, so that the epilogue is shared.
#pragma once
#include "convert.cuh"
#include "hw/mma.cuh"
#include "mainloop/multistage.cuh"

namespace multistage {

template <class A, class B>
struct ScalarMath {
  static constexpr int rows = warp_rows / 8, columns = warp_columns / 4;  // Of one thread.
  // Two slices must fit in the registers that the sums leave.
  static constexpr int slice_depth = (rows * columns * size_of<Config::Sum> > 256 ? 8 : 16) / size_of<A>;
  static constexpr int slices = Config::tile_k / slice_depth;

  struct Slice {
    Vector<A, slice_depth> a[rows];
    Vector<B, slice_depth> b[columns];
  };

  static FL_DEVICE Slice read(u32 stage, int row, int column, int slice) {
    const u32 g = u32(hw::lane_index()) / 4, t = u32(hw::lane_index()) % 4, k = slice * slice_depth;
    Slice operands;
    FL_UNROLL
    for (int i = 0; i < rows; ++i) operands.a[i] = TileA::load_run<slice_depth>(stage, row + g, 0, 8 * i, k);
    FL_UNROLL
    for (int j = 0; j < columns; ++j)
      operands.b[j] = TileB::load_run<slice_depth>(stage + b_offset, column + 2 * t, 0, j / 2 * 8 + j % 2, k);
    return operands;
  }

  static FL_DEVICE void multiply(Sums& sums, const Slice& operands) {
    constexpr int terms = is_float<A> ? slice_depth : slice_depth / 4;
    FL_UNROLL
    for (int k = 0; k < terms; ++k) {
      FL_UNROLL
      for (int i = 0; i < rows; ++i) {
        FL_UNROLL
        for (int j = 0; j < columns; ++j) {
          auto& sum = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
          if constexpr (is_float<A>) {
            sum += widen(operands.a[i][k]) * widen(operands.b[j][k]);
          } else {
            using Words = Vector<u32, terms>;
            sum = hw::dot4<A, B>(bit_cast<Words>(operands.a[i])[k], bit_cast<Words>(operands.b[j])[k], sum);
          }
        }
      }
    }
  }
};

}  // namespace multistage
