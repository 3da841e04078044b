// hw::mma for fp8, from Ada on. It is apart so that it also serves users' older copies of mma.cuh.
#pragma once
#include "hw/mma.cuh"

#define FL_MMA_FP8(A, B)                                                         \
  template <>                                                                    \
  FL_DEVICE void mma<A, B>(f32 * d, const Bytes16& a, const Vector<u32, 2>& b) { \
    FL_MMA("m16n8k32.row.col.f32." #A "." #B ".f32", "+f");                      \
  }

namespace hw {

FL_MMA_FP8(e4m3, e4m3)
FL_MMA_FP8(e4m3, e5m2)
FL_MMA_FP8(e5m2, e4m3)
FL_MMA_FP8(e5m2, e5m2)

}  // namespace hw
