// Conversions between element types. Floats round to nearest even and overflow to infinity, except e4m3,
// which has no infinity and saturates. Integers round to nearest even and saturate, and NaN becomes 0. Every
// conversion to a narrow float goes through f32, as in PyTorch.
#pragma once
#include "hw/numeric.cuh"

template <class T>
constexpr bool is_narrow_float = same<T, f16> || same<T, bf16> || same<T, e4m3> || same<T, e5m2>;
template <class T>
constexpr bool is_float = is_narrow_float<T> || same<T, f32> || same<T, f64>;

// The limits of an integer type.
template <class T>
constexpr T highest = T(-1) < T(0) ? T(~0ull >> (65 - 8 * sizeof(T))) : T(-1);
template <class T>
constexpr T lowest = T(-1) < T(0) ? T(-1 - highest<T>) : T(0);

// Widens a narrow float to f32 for arithmetic. Exact.
template <class T>
FL_DEVICE T widen(T x) {
  return x;
}
FL_DEVICE f32 widen(f16 x) { return hw::widen_f16(x.bits); }
FL_DEVICE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
FL_DEVICE f32 widen(e5m2 x) { return hw::widen_f16(u16(x.bits << 8)); }
FL_DEVICE f32 widen(e4m3 x) {
  // Its exponent and mantissa fit in f16's, whose bias is 8 more.
  const int magnitude = x.bits & 0x7F;
  return 256 * hw::widen_f16(u16((x.bits & 0x80) << 8 | (magnitude == 0x7F ? 0x7E00 : magnitude << 7)));
}
// Likewise for fp4, in the low four bits.
FL_DEVICE f32 widen_e2m1(int bits) {
  return 0x1p14f * hw::widen_f16(u16((bits & 8) << 12 | (bits & 7) << 9));
}
template <class T>
using Wide = decltype(widen(T{}));

// Rounds in software to a narrow float with these field widths. The encoded magnitude is capped at
// `Overflow`.
template <int ExponentBits, int FractionBits, u32 Overflow>
FL_DEVICE u32 round_to_narrow(f32 x) {
  constexpr u32 sign_bit = 1u << (ExponentBits + FractionBits), dropped = 23 - FractionBits;
  constexpr u32 rebias = (128u - (1u << (ExponentBits - 1))) << 23;
  const u32 bits = bit_cast<u32>(x), magnitude = bits & 0x7FFFFFFF;
  u32 code = (magnitude - rebias + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  if (rebias && magnitude < rebias + (1u << 23)) {
    // A subnormal: adding a number with the narrow type's ulp makes the FADD do the rounding.
    constexpr u32 anchor = rebias + ((dropped + 1) << 23);
    code = bit_cast<u32>(bit_cast<f32>(magnitude) + bit_cast<f32>(anchor)) - anchor;
  }
  return (bits >> 31 ? sign_bit : 0) | (x != x ? sign_bit - 1 : lesser(code, Overflow));
}

template <class To>
constexpr bool packs_halves = same<To, f16> || (same<To, bf16> && hw::converts_bf16);
template <class To>
constexpr bool packs_e4m3 = same<To, e4m3> && hw::converts_fp8;

template <class To, class From>
FL_DEVICE To convert(From from) {
  const auto x = widen(from);
  if constexpr (same<To, From>) {
    return from;
  } else if constexpr (packs_halves<To>) {
    return {u16(hw::pack_halves<To>(f32(x), 0))};
  } else if constexpr (packs_e4m3<To>) {
    return {u8(hw::pack_e4m3(f32(x), 0))};
  } else if constexpr (same<To, bf16>) {
    return {u16(round_to_narrow<8, 7, 0x7F80>(f32(x)))};
  } else if constexpr (same<To, e4m3>) {
    return {u8(round_to_narrow<4, 3, 0x7E>(f32(x)))};
  } else if constexpr (same<To, e5m2>) {
    return {u8(round_to_narrow<5, 2, 0x7C>(f32(x)))};
  } else if constexpr (is_float<To> || same<To, bool> || same<From, bool>) {
    return To(x);
  } else if constexpr (is_float<From> && !same<From, f64> && highest<To> <= i64(highest<i32>)) {
    return convert<To>(hw::round_to_i32(x));
  } else if constexpr (is_float<From>) {
    return convert<To>(hw::round_to_i64(x));
  } else {
    constexpr From low = From(greater<i64>(lowest<From>, lowest<To>));
    constexpr From high = From(lesser<i64>(highest<From>, highest<To>));
    return To(greater(low, lesser(high, x)));
  }
}

// Converts N adjacent values, two per instruction where the hardware can.
template <class To, int N, class From>
FL_DEVICE Vector<To, N> convert_run(const From* from) {
  if constexpr (N == 2 && same<From, f32> && packs_halves<To>) {
    return bit_cast<Vector<To, 2>>(hw::pack_halves<To>(from[0], from[1]));
  } else if constexpr (N == 2 && same<From, f32> && packs_e4m3<To>) {
    return bit_cast<Vector<To, 2>>(hw::pack_e4m3(from[0], from[1]));
  } else {
    Vector<To, N> run;
    FL_UNROLL
    for (int i = 0; i < N; ++i) run[i] = convert<To>(from[i]);
    return run;
  }
}
