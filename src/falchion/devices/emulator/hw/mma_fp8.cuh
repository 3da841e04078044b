// The emulated version of kernels/hw/mma_fp8.cuh.
#pragma once
#include "hw/mma.cuh"

#define FL_MMA_FP8(A, B)                                                                              \
  template <>                                                                                         \
  inline void mma<A, B>(f32 * d, const Bytes16& a, const Vector<u32, 2>& b, fl_emulator::Site site) { \
    fl_emulator::require("mma for fp8", 89, site);                                                    \
    fl_emulator::mma(d, a.items, b.items, fl_emulator::Element::A, fl_emulator::Element::B, site);    \
  }

namespace hw {

FL_MMA_FP8(e4m3, e4m3)
FL_MMA_FP8(e4m3, e5m2)
FL_MMA_FP8(e5m2, e4m3)
FL_MMA_FP8(e5m2, e5m2)

}  // namespace hw
