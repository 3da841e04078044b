// The ways to combine values. Integer sums wrap; max and min pass NaN on.
#pragma once
#include "convert.cuh"
#include "hw/numeric.cuh"

template <class T>
FL_DEVICE T infinity_or_highest() {
  if constexpr (is_float<T>)
    return bit_cast<f32>(0x7F800000u);
  else
    return highest<T>;
}

template <class T>
struct SumOf {
  using Value = T;
  static FL_DEVICE T identity() { return 0; }
  static FL_DEVICE T combine(T a, T b) { return is_float<T> ? a + b : T(u64(a) + u64(b)); }
};

template <class T>
struct MaxOf {
  using Value = T;
  static FL_DEVICE T identity() { return -infinity_or_highest<T>() - 1; }
  static FL_DEVICE T combine(T a, T b) {
    if constexpr (same<T, f32>)
      return hw::max_or_nan(a, b);
    else
      return a > b || a != a ? a : b;
  }
};

template <class T>
struct MinOf {
  using Value = T;
  static FL_DEVICE T identity() { return infinity_or_highest<T>(); }
  static FL_DEVICE T combine(T a, T b) {
    if constexpr (same<T, f32>)
      return hw::min_or_nan(a, b);
    else
      return a < b || a != a ? a : b;
  }
};

// The partial results of the other reducers take the room of two elements, and `finished` gives the result.
template <class T>
struct alignas(2 * sizeof(T)) Indexed {
  T value;
  int index;
};

template <class T>
FL_DEVICE i64 finished(const Indexed<T>& best) {
  return best.index;
}

// NaN beats any number, and the first of equals wins.
template <class T, bool Greatest>
struct ArgExtremeOf {
  using Value = Indexed<T>;
  static FL_DEVICE Value identity() {
    return {Greatest ? MaxOf<T>::identity() : MinOf<T>::identity(), highest<int>};
  }
  static FL_DEVICE bool beats(T a, T b) { return b == b && !(Greatest ? a <= b : a >= b); }
  static FL_DEVICE Value combine(Value a, Value b) {
    const bool takes_b = b.index < a.index ? !beats(a.value, b.value) : beats(b.value, a.value);
    return {takes_b ? b.value : a.value, takes_b ? b.index : a.index};
  }
};
template <class T>
using ArgMaxOf = ArgExtremeOf<T, true>;
template <class T>
using ArgMinOf = ArgExtremeOf<T, false>;

// sum * exp(shift), where the shift is the greatest element so far. If `Shifted`, the result leaves it out.
template <class T, bool Shifted>
struct alignas(2 * sizeof(T)) Exponential {
  T shift, sum;
};

template <class T, bool Shifted>
FL_DEVICE T finished(const Exponential<T, Shifted>& x) {
  const T rest = x.sum == 0 ? 0 : same<T, f32> ? T(logf(f32(x.sum))) : T(log(f64(x.sum)));
  return (Shifted ? x.shift - x.shift : x.shift) + rest;  // Subtracting an infinite maximum gives NaN.
}

// A term that would need more accuracy than this has is too small to change the sum.
FL_DEVICE f32 exp_of_gap(f32 gap) { return hw::fast_exp2(gap * 1.442695041f); }
FL_DEVICE f64 exp_of_gap(f64 gap) { return exp(gap); }

template <class T, bool Shifted = false>
struct LogSumExpOf {
  using Value = Exponential<T, Shifted>;
  static FL_DEVICE Value identity() { return {MaxOf<T>::identity(), 0}; }
  static FL_DEVICE Value combine(Value a, Value b) {
    const Value high = a.shift < b.shift ? b : a, low = a.shift < b.shift ? a : b;
    const T factor = exp_of_gap(low.shift == high.shift ? 0 : low.shift - high.shift);  // Even if infinite.
    return {high.shift, high.sum + low.sum * factor};
  }
};
template <class T>
using ShiftedLogSumExpOf = LogSumExpOf<T, true>;
