// The emulated version of kernels/hw/numeric.cuh.
#pragma once
#include "types.cuh"

namespace fl_emulator {

template <class T>
constexpr Element element_of = same<T, f16>    ? Element::f16
                               : same<T, bf16> ? Element::bf16
                               : same<T, f32>  ? Element::tf32
                               : same<T, e4m3> ? Element::e4m3
                               : same<T, e5m2> ? Element::e5m2
                               : same<T, i8>   ? Element::i8
                               : same<T, u8>   ? Element::u8
                                               : Element::f64;

inline f32 flush_subnormal(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

}  // namespace fl_emulator

namespace hw {

constexpr bool converts_bf16 = FL_ARCH >= 800;
constexpr bool converts_fp8 = FL_ARCH >= 890;

inline f32 widen_f16(u16 bits) { return fl_emulator::widen(fl_emulator::Element::f16, bits); }

template <class T>
u32 pack_halves(f32 first, f32 second, FL_SITE) {
  if constexpr (same<T, bf16>) fl_emulator::require("pack_halves<bf16>", 80, site);
  constexpr auto element = fl_emulator::element_of<T>;
  return fl_emulator::narrow(element, first) | fl_emulator::narrow(element, second) << 16;
}

// It rounds to f32 first, which changes nothing while the exact result fits f32.
template <class T>
u32 fma_halves(u32 a, u32 b, u32 c, FL_SITE) {
  fl_emulator::require("fma_halves", same<T, bf16> ? 80 : 0, site);
  const auto half = [](u32 pair, int i) {
    return fl_emulator::widen(fl_emulator::element_of<T>, u16(pair >> 16 * i));
  };
  return pack_halves<T>(fmaf(half(a, 0), half(b, 0), half(c, 0)), fmaf(half(a, 1), half(b, 1), half(c, 1)));
}

inline u32 and_xor(u32 x, u32 mask, u32 flip) { return (x & mask) ^ flip; }

inline u16 pack_e4m3(f32 first, f32 second, FL_SITE) {
  fl_emulator::require("pack_e4m3", 89, site);
  constexpr auto element = fl_emulator::Element::e4m3;
  return u16(fl_emulator::narrow(element, first) | fl_emulator::narrow(element, second) << 8);
}

inline i32 round_to_i32(f32 value) {
  return value != value ? 0 : value >= 0x1p31f ? __INT_MAX__ : i32(rintf(fmaxf(value, -0x1p31f)));
}
inline i64 round_to_i64(f64 value) {
  return value != value ? 0 : value >= 0x1p63 ? __LONG_LONG_MAX__ : i64(rint(fmax(value, -0x1p63)));
}

inline f32 fast_exp2(f32 x) { return fl_emulator::flush_subnormal(exp2f(x)); }
inline f32 fast_reciprocal(f32 x) {
  return fl_emulator::flush_subnormal(1 / fl_emulator::flush_subnormal(x));
}

inline f32 max_or_nan(f32 a, f32 b) {
  if (FL_ARCH >= 800 && a == b) return __builtin_signbit(a) ? b : a;  // The instruction puts -0 below +0.
  return a > b || a != a ? a : b;
}
inline f32 min_or_nan(f32 a, f32 b) { return -max_or_nan(-a, -b); }

}  // namespace hw
