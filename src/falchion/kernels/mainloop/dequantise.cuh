// The fused prologue `(w - zero) * scale` on integers or fp4, computed on two 16-bit floats at a time. The
// difference is exact and the product is rounded once, so the bits are those that f32 arithmetic would give.
#pragma once
#include "hw/bytes.cuh"
#include "mainloop/transform.cuh"

// A K-major row's next 16 bytes hold a nibble pair of this thread in each word. One load serves all four.
struct WordOfPairs {
  u32 bits;

  static FL_DEVICE u32 place_of(u32 row) { return hw::shuffle(TileA::offset(row, 0), hw::lane_index()); }

  FL_DEVICE WordOfPairs(u32 tile, u32 place, int down, int k) {
    const u32 further = TileA::offset(down, k / 32 * 16), piece = further % TileA::box_width / 16 * 16;
    const u32 address = hw::opaque(hw::opaque(tile + place) ^ piece) + (further - piece);
    bits = hw::whole(hw::load_shared<Bytes16>(address))[k / 8 % 4];
  }
};

enum class Zeros { none, integers, floats };

template <class Pair, bool IsFp4, Zeros ZeroKind, bool HasScale>
struct Dequantiser {
  using T = Config::A;
  static constexpr bool is_f16 = same<T, f16>, is_int4 = StoredPair::is_packed && !IsFp4;
  static constexpr int bias = 8 * StoredPair::is_signed;  // Flipping the sign bit adds it.
  // Whether the FMA that converts a nibble can also subtract the zero point exactly.
  static constexpr bool folds_zero = is_int4 && (ZeroKind != Zeros::floats || !(is_f16 || bias));
  // In bf16, nibbles come out this many times too small. So a scale must be below 2^122.
  static constexpr f32 shrink = is_int4 && !is_f16 ? 64 : 1;
  static constexpr u32 one = is_f16 ? 0x3C00 : 0x3F80, minus_zero = twice(0x8000);

  // Picks the thread's byte of a word, and for integers copies it to both halves. The shuffle stops the
  // compiler from recomputing it.
  static FL_DEVICE u32 picking(u32 byte) { return IsFp4 ? 0x4440 + byte : 0x4040 + 0x101 * byte; }
  const u32 selector =
      same<Pair, StoredPair> ? picking(0) : hw::shuffle(picking(hw::lane_index() % 4), hw::lane_index());

  // What `apply` needs of a block: an addend and a multiplier, in one word so that one shuffle moves both.
  static FL_DEVICE u32 factors(f32 zero, f32 scale) {
    return hw::pack_halves<T>((zero + folds_zero * bias) * (-1 / shrink), scale * shrink);
  }

  FL_DEVICE u32 apply(const Pair& pair, u32 factors) const {
    const u32 addend = hw::low_half_twice(factors), multiplier = hw::high_half_twice(factors);
    u32 x;
    if constexpr (IsFp4)
      x = from_fp4(hw::permute_bytes(pair.bits, selector));
    else if constexpr (is_int4)
      x = from_nibbles(hw::permute_bytes(pair.bits, selector),
                       folds_zero ? addend : hw::pack_halves<T>(-bias / shrink, -bias / shrink));
    else
      x = pair.exact();
    if (ZeroKind != Zeros::none && !folds_zero) x = hw::fma_halves<T>(x, twice(one), addend);
    return HasScale || shrink > 1 ? hw::fma_halves<T>(x, multiplier, minus_zero) : x;
  }

 private:
  // Neither nibble is shifted: the high one is left 16 times too large, and the FMA corrects that. In f16
  // they go into the mantissa of 1024. bf16's mantissa has 7 bits, but a subnormal is linear in all of its
  // low 8.
  static FL_DEVICE u32 from_nibbles(u32 both, u32 addend) {
    const u32 x = hw::and_xor(both, 0x00F0000F, bias * 0x00100001 | (is_f16 ? twice(0x6400) : 0));
    if (!is_f16) return hw::fma_halves<T>(x, 0x7D007F00, addend);  // Times 2^127 and 2^123.
    // Times 1 and 1/16, less 1024 and 64.
    return hw::fma_halves<T>(x, 0x2C003C00, hw::fma_halves<T>(addend, twice(one), 0xD400E400));
  }

  // The exponent and the mantissa go to the low end of T's exponent, and a product corrects the bias.
  static FL_DEVICE u32 from_fp4(u32 byte) {
    constexpr int shift = is_f16 ? 9 : 6;
    const u32 signs = byte * (0x1001u << 12) & minus_zero;
    const u32 x = hw::and_xor(byte * (0x1001 << shift), twice(7 << shift), signs);
    return hw::fma_halves<T>(x, twice(is_f16 ? 0x7400 : 0x7E80), minus_zero);  // 2^14 or 2^126.
  }
};
