// Conversions between f32 and the narrow types.
#include <math.h>

#include "runtime/machine.h"

namespace fl_emulator {

static float from_bits(u32 bits) { return reinterpret_cast<float&>(bits); }
static u32 to_bits(float value) { return reinterpret_cast<u32&>(value); }

static inline float widen_f16(u32 bits) {
  const u32 magnitude = bits & 0x7FFF;
  const u32 wide = magnitude < 0x400 ? to_bits(magnitude * 0x1p-24f)
                                     : (magnitude << 13) + ((magnitude < 0x7C00 ? 112 : 224) << 23);
  return from_bits(wide | (bits & 0x8000) << 16);
}

// Reads the low bits. Tensor cores truncate f32 to TF32.
static inline float widen_inline(Element element, u32 bits) {
  switch (element) {
    case Element::f16:
      return widen_f16(bits);
    case Element::bf16:
      return from_bits(bits << 16);
    case Element::e4m3:
      return (bits & 0x7F) == 0x7F ? NAN : 256 * widen_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7);
    case Element::e5m2:
      return widen_f16(bits << 8);
    case Element::i8:
      return static_cast<signed char>(bits);
    case Element::u8:
      return u8(bits);
    default:
      return from_bits(bits & ~0x1FFFu);
  }
}

float widen(Element element, u32 bits) { return widen_inline(element, bits); }

// Rounds to nearest even. The encoded magnitude is capped at `overflow`; NaN gets the highest encoding.
static u32 round_to_fields(float value, int exponent_bits, int fraction_bits, u32 overflow) {
  const u32 sign_bit = 1u << (exponent_bits + fraction_bits), sign = to_bits(value) >> 31 ? sign_bit : 0;
  if (value != value) return sign_bit - 1;
  const int least_exponent = 2 - (1 << (exponent_bits - 1)),
            own_exponent = int(to_bits(value) >> 23 & 0xFF) - 127;
  const int exponent = own_exponent < least_exponent ? least_exponent : own_exponent;
  const double steps = rint(ldexp(fabs(double(value)), fraction_bits - exponent));
  const double code = double((exponent - least_exponent) << fraction_bits) + steps;
  return sign | (code < overflow ? u32(code) : overflow);
}

// To f16, bf16, TF32 or e4m3.
u32 narrow(Element element, float value) {
  switch (element) {
    case Element::f16:
      return round_to_fields(value, 5, 10, 0x7C00);
    case Element::bf16:
      return round_to_fields(value, 8, 7, 0x7F80);
    case Element::tf32:
      return round_to_fields(value, 8, 10, 0x3FC00) << 13;
    default:
      return round_to_fields(value, 4, 3, 0x7E);
  }
}

}  // namespace fl_emulator
