// Instructions that only direct convolutions use. They are apart so that users' copies of the other headers,
// which lack them, still compile.
#pragma once
#include "hw/memory.cuh"
#include "hw/mma.cuh"
#include "hw/thread.cuh"

namespace hw {

// copy_async for all 16 bytes or none, which takes fewer instructions.
FL_DEVICE void copy_async_or_zero(u32 to, const void* from, bool copies) {
#if FL_ARCH >= 800
  asm volatile(
      "{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "ignore; }" ::"r"(to),
      "l"(from), "r"(u32(copies))
      : "memory");
#else
  copy_async(to, from, 16 * copies);
#endif
}

// mma for f16 or bf16 with half the K: the first two words of a, and the first of b.
template <class T>
FL_DEVICE void mma_half_depth(f32* d, const Vector<u32, 2>& a, u32 b) {
#define FL_MMA_HALF(types)                                                                             \
  asm("mma.sync.aligned.m16n8k8.row.col." types " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (same<T, f16>) FL_MMA_HALF("f32.f16.f16.f32");
  if constexpr (same<T, bf16>) FL_MMA_HALF("f32.bf16.bf16.f32");
}

// The whole warp must call this.
FL_DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }

}  // namespace hw
