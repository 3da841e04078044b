// The ways to combine values. Integer sums wrap; max and min pass NaN on.
#pragma once
#include "convert.cuh"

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
  static FL_DEVICE T combine(T a, T b) { return a > b || a != a ? a : b; }
};

template <class T>
struct MinOf {
  using Value = T;
  static FL_DEVICE T identity() { return infinity_or_highest<T>(); }
  static FL_DEVICE T combine(T a, T b) { return a < b || a != a ? a : b; }
};
