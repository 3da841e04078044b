// The scalar functions behind fusion/operations.py. Integers follow NumPy and have no undefined behaviour.
// A thread runs the f32 functions for a hundred or more elements with little else to hide their latency, so
// they have no branch: the compiler can then interleave the elements.
#pragma once
#include "convert.cuh"
#include "hw/memory.cuh"

namespace math {

// The value in a type whose arithmetic wraps.
template <class T>
FL_DEVICE auto modular(T x) {
  if constexpr (sizeof(T) == 8)
    return u64(x);
  else
    return u32(x);
}

template <class T>
FL_DEVICE bool is_negative(T x) {
  return i64(x) < 0;
}

template <class T>
FL_DEVICE T wrapping_add(T a, T b) {
  return T(modular(a) + modular(b));
}
template <class T>
FL_DEVICE T wrapping_subtract(T a, T b) {
  return T(modular(a) - modular(b));
}
template <class T>
FL_DEVICE T wrapping_multiply(T a, T b) {
  return T(modular(a) * modular(b));
}
template <class T>
FL_DEVICE T wrapping_negate(T x) {
  return T(0 - modular(x));
}
template <class T>
FL_DEVICE T wrapping_abs(T x) {
  return is_negative(x) ? wrapping_negate(x) : x;
}

template <class T>
FL_DEVICE T invert(T x) {
  return T(~x);
}
FL_DEVICE bool invert(bool x) { return !x; }

// A count that is negative, or the type's width or more, shifts every bit out.
template <class T>
FL_DEVICE T shift_left(T x, T count) {
  return modular(count) < 8 * sizeof(T) ? T(modular(x) << count) : T(0);
}
template <class T>
FL_DEVICE T shift_right(T x, T count) {
  return modular(count) < 8 * sizeof(T) ? T(x >> count) : T(is_negative(x) ? -1 : 0);
}

// Python's % and //: the quotient rounds down. An integer divided by zero gives 0.
template <class T>
FL_DEVICE T remainder(T a, T b) {
  if constexpr (is_float<T>) {
    const T left = same<T, f32> ? T(fmodf(f32(a), f32(b))) : T(fmod(f64(a), f64(b)));
    return left == 0 ? (b < 0 ? -T(0) : T(0)) : (left < 0) != (b < 0) ? left + b : left;
  } else {
    const T left = b == 0 || i64(b) == -1 ? T(0) : T(a % b);
    return left != 0 && is_negative(left) != is_negative(b) ? T(left + b) : left;
  }
}

template <class T>
FL_DEVICE T floor_divide(T a, T b) {
  if constexpr (is_float<T>) {
    // Flooring a / b would be wrong where that rounds up to a whole number.
    const f64 left = fmod(f64(a), f64(b));
    const f64 whole = rint((a - left) / b) - (left != 0 && (left < 0) != (b < 0));
    return T(b == 0 || a == 0 ? f64(a) / b : whole == 0 ? 0 : whole);
  } else {
    if (b == 0) return 0;
    if (i64(b) == -1) return wrapping_negate(a);
    return T(a / b - (a % b != 0 && is_negative(a) != is_negative(b)));
  }
}

// NaN if either is.
template <class T>
FL_DEVICE T maximum(T a, T b) {
  return b != b ? b : greater(a, b);
}
template <class T>
FL_DEVICE T minimum(T a, T b) {
  return b != b ? b : lesser(a, b);
}
FL_DEVICE f32 maximum(f32 a, f32 b) { return hw::max_or_nan(a, b); }
FL_DEVICE f32 minimum(f32 a, f32 b) { return hw::min_or_nan(a, b); }

// Correctly rounded, but for an ulp or two where `a` or the result is near the subnormals. The built-in
// division branches for those, and for a zero. What depends on `b` alone is shared by a row or a column.
FL_DEVICE f32 divide(f32 a, f32 b) {
  const f32 scale = fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1.0f;
  a *= scale;
  b *= scale;
  const f32 rough = hw::fast_reciprocal(b);
  const f32 reciprocal = fmaf(fmaf(-b, rough, 1), rough, rough);
  const f32 estimate = a * reciprocal;
  const f32 quotient = fmaf(fmaf(-b, estimate, a), reciprocal, estimate);
  // Refining turns an infinity into NaN, and loses the sign of a zero.
  return fabsf(quotient) > 0 ? quotient : a * rough;
}
FL_DEVICE f64 divide(f64 a, f64 b) { return a / b; }

FL_DEVICE f32 rsqrt(f32 x) { return rsqrtf(x); }
FL_DEVICE f64 rsqrt(f64 x) { return ::rsqrt(x); }

FL_DEVICE f32 sqrt(f32 x) {
  const f32 inverse = rsqrtf(x), estimate = x * inverse;
  const f32 root = fmaf(fmaf(-estimate, estimate, x), 0.5f * inverse, estimate);
  return root > 0 || x < 0 ? root : x;  // Zero and infinity are their own roots.
}
FL_DEVICE f64 sqrt(f64 x) { return ::sqrt(x); }

// Coefficients run from the constant term up. Those used with it are minimax fits.
template <class... Higher>
FL_DEVICE f32 polynomial(f32 x, f32 constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return constant;
  else
    return fmaf(polynomial(x, higher...), x, constant);
}

// erfc(|x|) is 2 to the power of a polynomial that falls for ever, so large values need no clamp.
FL_DEVICE f32 erf(f32 x) {
  const f32 near = x * polynomial(x * x, 1.1283791f, -0.3761198f, 0.11274053f, -0.026367756f, 0.0041647353f);
  const f32 far = 1 - hw::fast_exp2(polynomial(fabsf(x), -0.0013973409f, -1.6210793f, -0.93145734f,
                                               -0.13676083f, 0.024335872f, -0.0020581258f));
  return fabsf(x) < 0.75f ? near : copysignf(far, x);
}
FL_DEVICE f64 erf(f64 x) { return ::erf(x); }

FL_DEVICE f32 one_plus_erf(f32 x) {
  const f32 tail =
      hw::fast_exp2(polynomial(fabsf(x), 0, -1.6279086f, -0.91841644f, -0.14848149f, 0.028253563f,
                               -0.0007746489f, -0.0014893435f, 0.00044545165f, -4.5348646e-5f));
  return x > 0 ? 2 - tail : tail;
}
FL_DEVICE f64 one_plus_erf(f64 x) { return erfc(-x); }

// sin(|x| + quarters * pi / 2). The built-in one has a branch and a loop for large angles. This does a
// Payne-Hanek reduction for all: the mantissa times the 96 bits of 1 / (2 pi) that the exponent selects.
FL_DEVICE f32 shifted_sine(f32 x, u32 quarters) {
  const u32 per_radian[] = {0x28,       0xBE60DB93, 0x91054A7F, 0x09D5F47D,
                            0x4D377036, 0xD8A5664F, 0x10E4107F, 0x9458EAF7};
  const u32 bits = bit_cast<u32>(x), offset = (bits >> 23 & 255) - 126, mantissa = bits << 9 >> 9 | 1 << 23;
  u64 words[4] = {}, parts[3];
  FL_UNROLL
  for (int i = 0; i < 5 * 4; ++i)
    words[i % 4] = offset / 32 == i / 4 ? per_radian[i / 4 + i % 4] : words[i % 4];
  FL_UNROLL
  for (int i = 0; i < 3; ++i) parts[i] = mantissa * ((words[i] << 32 | words[i + 1]) << offset % 32 >> 32);
  const u64 turns = (parts[0] << 32) + parts[1] + (parts[2] >> 32);

  const bool is_reduced = fabsf(x) < 0.75f;
  const f32 r = is_reduced ? fabsf(x) : fmaf(f32(i64(turns << 2)), 0x1.921fb6p-64f, x - x), square = r * r;
  quarters += is_reduced ? 0 : u32((turns + (1ull << 61)) >> 62);
  const f32 sine = fmaf(r * square, polynomial(square, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f), r);
  const f32 cosine = polynomial(square, 1, -0.5f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  const f32 value = quarters & 1 ? cosine : sine;
  return quarters & 2 ? -value : value;
}
FL_DEVICE f32 sin(f32 x) { return copysignf(1, x) * shifted_sine(x, 0); }
FL_DEVICE f32 cos(f32 x) { return shifted_sine(x, 1); }
FL_DEVICE f64 sin(f64 x) { return ::sin(x); }
FL_DEVICE f64 cos(f64 x) { return ::cos(x); }

// `table` is a vector in `p.bound`.
template <class Table>
FL_DEVICE auto take(const Table& table, i64 index) {
  return widen(hw::load_global(table.data + lesser(greater(index, 0ll), table.size - 1) * table.strides[0]));
}

// Element `index` along a packed axis, from the byte that holds it.
template <bool Signed>
FL_DEVICE i8 nibble(int byte, int index) {
  const int bits = byte >> (index & 1) * 4 & 15;
  return i8(Signed ? (bits ^ 8) - 8 : bits);
}

}  // namespace math
