// The emulated version of kernels/hw/direct.cuh.
#pragma once
#include "hw/memory.cuh"
#include "hw/mma.cuh"
#include "hw/thread.cuh"

namespace hw {

inline void copy_async_or_zero(u32 to, const void* from, bool copies, FL_SITE) {
  fl_emulator::copy_async(to, from, 16 * copies, site);
}

template <class T>
void mma_half_depth(f32* d, const Vector<u32, 2>& a, u32 b, FL_SITE) {
  static_assert(size_of<T> == 2);
  mma<T, T>(d, Bytes16{a[0], a[1], 0, 0}, {b, 0}, site);
}

inline bool any_lane(bool condition, FL_SITE) {
  int any = condition;
  for (int mask = 1; mask < 32; mask *= 2) any |= hw::shuffle_xor(any, mask, site);
  return any;
}

}  // namespace hw
