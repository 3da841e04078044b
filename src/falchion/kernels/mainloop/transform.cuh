// Building blocks for a prologue that is fused into the mainloop, such as dequantisation. A stage holds A as
// stored, say as int4. Each thread converts its own elements to the 16-bit pairs that wgmma and mma.sync read
// from registers.
//
// The generated struct `Transform` has `start`, called for each tile; `step`, called before each K step; and
// `apply`, called for each pair. A thread has two rows, 8 apart, and `half` selects one.
#pragma once
#include "convert.cuh"
#include "hw/bytes.cuh"
#include "load/operands.cuh"

// The same 16 bits in both halves of a word.
FL_DEVICE constexpr u32 twice(u32 bits) { return bits * 0x10001; }

// Two elements of A that are adjacent along K.
struct StoredPair {
  using T = Config::StoredA;
  static constexpr bool is_packed = Config::a_packing == 2, is_signed = same<T, i8>;
  static constexpr bool is_small_integer = same<T, i8> || same<T, u8>;

  u32 bits;

  // A thread's pairs are at `k + 2 * (lane % 4)`, as in an MMA's A fragment.
  static FL_DEVICE u32 own_k() { return u32(hw::lane_index()) % 4 * 2 / Config::a_packing; }

  // Locates the thread's pairs within a stage. The shuffle stops the compiler from recomputing it each step.
  static FL_DEVICE u32 place_of(u32 row) {
    return hw::shuffle(TileA::mn_major ? row : TileA::offset(row, own_k()), hw::lane_index());
  }

  // `down` and `k` are compile-time constants, and `down` is a multiple of 8.
  FL_DEVICE StoredPair(u32 tile, u32 place, int down, int k) {
    const u32 ahead = k / Config::a_packing;
    if constexpr (TileA::mn_major) {
      bits = load<size_of<T>>(TileA::element(tile, place, own_k(), down, ahead));
      if (!is_packed)
        bits |= load<size_of<T>>(TileA::element(tile, place, own_k() + 1, down, ahead)) << width;
    } else {
      // The swizzle XORs the index of a 16-byte unit, so loads from one unit share an address register.
      const u32 further = TileA::offset(down, ahead), piece = further % TileA::box_width / 16 * 16;
      bits = load<width / 4>(hw::opaque(hw::opaque(tile + place) ^ piece) + (further - piece));
    }
  }

  FL_DEVICE auto value(int e) const {
    const u32 field = bits >> e * width;
    if constexpr (is_packed)
      return i8(is_signed ? int(field % 16 ^ 8) - 8 : int(field % 16));
    else if constexpr (packs_e4m3<T>)
      return hw::widen_f16(u16(hw::unpack_e4m3(u16(bits)) >> 16 * e));
    else if constexpr (size_of<T> == 1)
      return widen(bit_cast<T>(u8(field)));
    else
      return widen(bit_cast<T>(u16(field)));
  }
  FL_DEVICE f32 as_float(int e) const {
    if constexpr (is_small_integer) return widen(Config::A{u16(exact() >> 16 * e)});
    return f32(value(e));
  }

  // Converts two integers to two floats without the slow cvt instruction. Each goes into the mantissa of a
  // magic number whose ulp is 1, and the magic number is then subtracted.
  FL_DEVICE u32 exact() const {
    constexpr bool is_f16 = same<Config::A, f16>;
    constexpr u32 base = is_f16 ? 0x6400 : 0x4300, one = twice(is_f16 ? 0x3C00 : 0x3F80), minus = 0x8000;
    const u32 spread = is_packed ? bits * 0x1001 : bits | bits << 8;
    if constexpr (is_packed || is_f16) {
      constexpr u32 zero = base | is_signed << (width - 1);
      return hw::fma_halves<Config::A>(hw::and_xor(spread, twice((1 << width) - 1), twice(zero)), one,
                                       twice(zero | minus));
    } else {
      // bf16 has 7 mantissa bits. The eighth bit selects the number to subtract: 128 or 256.
      const u32 low = hw::and_xor(spread, twice(0x7F), twice(base));
      const u32 high = hw::and_xor(spread, twice(0x80), twice(base | minus | (is_signed ? 0 : 0x80)));
      const u32 sum = hw::fma_halves<Config::A>(low, one, high);
      return is_signed ? sum : hw::fma_halves<Config::A>(sum, one, twice(base));
    }
  }

 private:
  static constexpr int width = 8 * size_of<T> / Config::a_packing;  // Bits per value.

  template <int Bytes>
  static FL_DEVICE u32 load(u32 address) {
    if constexpr (Bytes == 1)
      return hw::load_shared<u8>(address);
    else if constexpr (Bytes == 2)
      return hw::load_shared<u16>(address);
    else
      return hw::load_shared<u32>(address);
  }
};

// Fills A's fragments for several MMAs of 16 along K. They start at offset `first` in the step that begins at
// `k`.
template <class Transform, int Slices>
FL_DEVICE void transform_slices(u32 (&a)[Slices][4], const Transform& transform, const Params& p, u32 stage,
                                u32 place, int down, int k, int first) {
  FL_UNROLL
  for (int i = 0; i < 4 * Slices; ++i) {
    const int ahead = first + i / 2 * 8;
    a[i / 4][i % 4] = transform.apply(p, {stage, place, down + i % 2 * 8, ahead}, i % 2, ahead);
  }
  // Past the end of K, the prologue may have turned the loader's zero fill into infinities or NaN.
  if (Config::ragged_k && p.k - k < Config::tile_k) {
    FL_UNROLL
    for (int i = 0; i < 4 * Slices; ++i) {
      const int left = p.k - k - first - i / 2 * 8 - hw::lane_index() % 4 * 2;
      a[i / 4][i % 4] &= left > 1 ? ~0u : left > 0 ? 0xFFFF : 0;
    }
  }
}
