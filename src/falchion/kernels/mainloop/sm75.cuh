// The sm75 family: the sm80 family's fragments and ldmatrix, with Turing's smaller MMAs and no cp.async.
#pragma once
#include "hw/mma_sm70.cuh"
#include "load/buffered.cuh"
#include "mainloop/sm80.cuh"

namespace sm75 {

using namespace multistage;

// `Reader` is TensorCoreMath or TransformingMath.
template <class Reader>
struct TuringMath : Reader {
  using Reader::Reader;
  static constexpr int rows = 8 * size_of<Config::A>;  // Of one MMA.

  // `p` is the parameter block, for edits that read `p.bound`. An older multistage.cuh does not pass it.
  template <class P = int>
  static FL_DEVICE void multiply(Sums& accum, const typename Reader::Slice& operands, const P& p = {}) {
    // K is outermost, so that no MMA waits for the one before it.
    FL_UNROLL
    for (int k = 0; k < 2; ++k) {
      FL_UNROLL
      for (int j = 0; j < warp_columns / 8; ++j) {
        FL_UNROLL
        for (int row = 0; row < warp_rows; row += rows) {
          const int i = row / 16, half = row / 8 % 2;
          hw::mma_turing<Config::A, Config::B>(accum[i] + 4 * j + 2 * half, &operands.a[i][2 * k + half],
                                               operands.b[j / 2][j % 2 * 2 + k]);
        }
      }
    }
  }
};

template <class Reader, class Scheduler, class LoaderA, class LoaderB, class Epilogue>
FL_DEVICE void run(const Params& p) {
  multistage::run<TuringMath<Reader>, Scheduler, Buffered<LoaderA>, Buffered<LoaderB>, Epilogue>(p);
}

}  // namespace sm75
