// The emulated version of kernels/hw/language.cuh. It also declares the functions that NVRTC has built in.
#pragma once
#include "runtime/interface.h"

#define FL_DEVICE inline
#define FL_UNROLL
#define FL_NO_UNROLL

#define FL_KERNEL(name, threads, resident)                                                       \
  static void fl_body_##name(const Params& p);                                                   \
  extern "C" __attribute__((visibility("default"))) const fl_emulator::Kernel fl_kernel_##name{  \
      [](const void* p) { fl_body_##name(*static_cast<const Params*>(p)); }, threads, resident}; \
  static void fl_body_##name([[maybe_unused]] const Params& p)

// FL_ARCH comes from the command line.

#define offsetof(type, member) __builtin_offsetof(type, member)

extern "C" int printf(const char* format, ...);
inline void __trap() { __builtin_trap(); }

// clang-format off
#define FL_MATH_1(name) extern "C" float name##f(float); extern "C" double name(double);
#define FL_MATH_2(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
FL_MATH_1(exp) FL_MATH_1(exp2) FL_MATH_1(expm1) FL_MATH_1(log) FL_MATH_1(log2) FL_MATH_1(log10) FL_MATH_1(log1p)
FL_MATH_1(sqrt) FL_MATH_1(cbrt) FL_MATH_1(erf) FL_MATH_1(erfc) FL_MATH_1(fabs)
FL_MATH_1(sin) FL_MATH_1(cos) FL_MATH_1(tan) FL_MATH_1(asin) FL_MATH_1(acos) FL_MATH_1(atan)
FL_MATH_1(sinh) FL_MATH_1(cosh) FL_MATH_1(tanh) FL_MATH_1(asinh) FL_MATH_1(acosh) FL_MATH_1(atanh)
FL_MATH_1(floor) FL_MATH_1(ceil) FL_MATH_1(trunc) FL_MATH_1(round) FL_MATH_1(rint) FL_MATH_1(nearbyint)
FL_MATH_2(pow) FL_MATH_2(fmod) FL_MATH_2(remainder) FL_MATH_2(fmax) FL_MATH_2(fmin) FL_MATH_2(copysign)
FL_MATH_2(atan2) FL_MATH_2(hypot)
#define FL_ROUNDED(name, sign)                                         \
  inline float __f##name##_rn(float a, float b) { return a sign b; } \
  inline double __d##name##_rn(double a, double b) { return a sign b; }
FL_ROUNDED(add, +) FL_ROUNDED(sub, -) FL_ROUNDED(mul, *)
extern "C" float fmaf(float, float, float);
// clang-format on
extern "C" double fma(double, double, double);
inline float rsqrtf(float x) { return float(1 / sqrt(x)); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
