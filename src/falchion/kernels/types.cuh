// Element types and small helpers. Plain C++: the kernels include no toolkit or standard header.
#pragma once
#include "hw/language.cuh"

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Narrow floats are storage only: convert.cuh widens them for arithmetic.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <class T>
constexpr int size_of = sizeof(T);

// N elements that are loaded or stored in one access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];
  FL_DEVICE T& operator[](int i) { return items[i]; }
  FL_DEVICE const T& operator[](int i) const { return items[i]; }
};
using Bytes16 = Vector<u32, 4>;

// A TMA descriptor, encoded on the host.
struct alignas(64) TensorMap {
  u8 opaque[128];
};

template <class To, class From>
FL_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class T>
FL_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
FL_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
