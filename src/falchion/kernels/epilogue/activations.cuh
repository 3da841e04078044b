// Activations. In f32 each is a factor between 0 and 1, accurate to about 1e-7, or x times such a factor.
// That form also gives PyTorch's results at the infinities. tanh.approx has only 11 bits, which is too few.
#pragma once
#include "epilogue/math.cuh"

namespace math {

constexpr f64 log2_e = 1.4426950408889634;
// The tanh form of GELU is x * sigmoid(gelu_linear * x + gelu_cubic * x^3).
constexpr f64 gelu_linear = 1.5957691216057308, gelu_cubic = 0.044715 * gelu_linear;

FL_DEVICE f32 sigmoid(f32 x) { return hw::fast_reciprocal(1 + hw::fast_exp2(x * f32(-log2_e))); }
FL_DEVICE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }

template <class T>
FL_DEVICE T silu(T x) {
  return x * sigmoid(x);
}

FL_DEVICE f32 gelu_tanh(f32 x) {
  const f32 power = x * fmaf(x * x, f32(-log2_e * gelu_cubic), f32(-log2_e * gelu_linear));
  return x * hw::fast_reciprocal(1 + hw::fast_exp2(power));
}
FL_DEVICE f64 gelu_tanh(f64 x) { return x * sigmoid(x * (gelu_linear + gelu_cubic * x * x)); }

FL_DEVICE f32 gelu(f32 x) {
  // The normal distribution's mass beyond |x|.
  const f32 tail =
      hw::fast_exp2(polynomial(fabsf(x), -1, -1.151106f, -0.4591986f, -0.052532777f, 0.007125785f,
                               -0.00019095615f, -0.00016157606f, 3.3792396e-5f, -2.339162e-6f));
  return x * (x > 0 ? 1 - tail : tail);
}
FL_DEVICE f64 gelu(f64 x) { return x * (0.5 * one_plus_erf(x * 0.7071067811865476)); }

template <class T>
FL_DEVICE T hardswish(T x) {
  return x * (minimum(maximum(x + 3, T(0)), T(6)) * T(1.0 / 6));
}

}  // namespace math
