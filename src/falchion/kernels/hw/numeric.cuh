// Conversions and fast functions that have an instruction. Floats round to nearest even.
#pragma once
#include "types.cuh"

namespace hw {

constexpr bool converts_bf16 = FL_ARCH >= 800;
constexpr bool converts_fp8 = FL_ARCH >= 890;

FL_DEVICE f32 widen_f16(u16 bits) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values as f16 or bf16, `first` in the low half.
template <class T>
FL_DEVICE u32 pack_halves(f32 first, f32 second) {
  u32 bits;
  if constexpr (same<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  else if constexpr (FL_ARCH >= 800)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  else
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(bits)
        : "f"(first), "f"(second));
  return bits;
}

// a * b + c on two f16 or bf16 at once, rounded once. bf16 needs Ampere or later.
template <class T>
FL_DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  if constexpr (same<T, bf16>)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (x & mask) ^ flip in one instruction. With two constants, the compiler would use two.
FL_DEVICE u32 and_xor(u32 x, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}

// Two values as e4m3, `first` in the low byte. Magnitudes above 448 saturate; NaN stays NaN.
FL_DEVICE u16 pack_e4m3(f32 first, f32 second) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
  return bits;
}

// These round to nearest even and saturate. NaN gives 0.
FL_DEVICE i32 round_to_i32(f32 value) { return __float2int_rn(value); }
FL_DEVICE i64 round_to_i64(f64 value) { return value == value ? __double2ll_rn(value) : 0; }

// Within 2 ulp. Subnormal arguments and results are flushed to zero.
FL_DEVICE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FL_DEVICE f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Maximum and minimum, which propagate NaN.
FL_DEVICE f32 max_or_nan(f32 a, f32 b) {
#if FL_ARCH >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
FL_DEVICE f32 min_or_nan(f32 a, f32 b) { return -max_or_nan(-a, -b); }

}  // namespace hw
