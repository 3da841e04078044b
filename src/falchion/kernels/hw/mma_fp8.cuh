// hw::mma for fp8, from Ada on. It is apart so that it also serves users' older copies of mma.cuh.
#pragma once
#include "hw/mma.cuh"

namespace hw {

#if FL_ARCH == 890 || FL_ARCH >= 1200
#define FL_MMA_FP8_BODY(A, B) FL_MMA("m16n8k32.row.col.f32." #A "." #B ".f32", "+f")
#else
#define FL_MMA_FP8_BODY(A, B) mma_widened<A, B>(d, a, b)
#define FL_WIDEN_FP8(T)                                                                               \
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2." T "x2 %0, l; cvt.rn.f16x2." T "x2 %1, h;}" \
      : "=r"(low), "=r"(high)                                                                         \
      : "r"(word))

template <class T>
FL_DEVICE void widen_fp8(u32 word, u32& low, u32& high) {
  if constexpr (same<T, e4m3>) FL_WIDEN_FP8("e4m3");
  if constexpr (same<T, e5m2>) FL_WIDEN_FP8("e5m2");
}

// Hopper and B200 lack the instruction, and the compiler's stand-in adds outside the tensor cores. This is an
// f16 MMA for the low halves of the words, and one for the high. A and B agree on that order of K.
template <class A, class B>
FL_DEVICE void mma_widened(f32* d, const Bytes16& a, const Vector<u32, 2>& b) {
  Bytes16 a_low, a_high;
  Vector<u32, 2> b_low, b_high;
  FL_UNROLL
  for (int i = 0; i < 4; ++i) widen_fp8<A>(a[i], a_low[i], a_high[i]);
  FL_UNROLL
  for (int i = 0; i < 2; ++i) widen_fp8<B>(b[i], b_low[i], b_high[i]);
  mma<f16, f16>(d, a_low, b_low);
  mma<f16, f16>(d, a_high, b_high);
}
#endif

#define FL_MMA_FP8(A, B)                                                         \
  template <>                                                                    \
  FL_DEVICE void mma<A, B>(f32 * d, const Bytes16& a, const Vector<u32, 2>& b) { \
    FL_MMA_FP8_BODY(A, B);                                                       \
  }

FL_MMA_FP8(e4m3, e4m3)
FL_MMA_FP8(e4m3, e5m2)
FL_MMA_FP8(e5m2, e4m3)
FL_MMA_FP8(e5m2, e5m2)

}  // namespace hw
