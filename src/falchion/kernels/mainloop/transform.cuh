// What a prologue inside a mainloop is made of. A stage then holds A as it is stored, say as int4, and each
// thread turns its own elements into the 16-bit pairs that wgmma and mma.sync take from registers.
//
// The generated struct `Transform` has `start` for each tile, `step` before each step along K, and `apply`
// for each pair. A thread has two rows, 8 apart, and `half` says which.
#pragma once
#include "convert.cuh"
#include "load/operands.cuh"

// The same 16 bits in both halves of a word.
FL_DEVICE constexpr u32 twice(u32 bits) { return bits * 0x10001; }

// `scale` was stored as Config::A, so packing it loses nothing.
FL_DEVICE u32 scaled(u32 pair, f32 scale) {
  return hw::fma_halves<Config::A>(pair, hw::pack_halves<Config::A>(scale, scale), twice(0x8000));
}

// Two neighbours along K.
struct StoredPair {
  using T = Config::StoredA;
  static constexpr bool is_packed = Config::a_packing == 2, is_signed = same<T, i8>;
  static constexpr bool is_small_integer = same<T, i8> || same<T, u8>;

  u32 bits;

  // A thread's pairs are at `k + 2 * (lane % 4)`, as tensor cores want them.
  static FL_DEVICE u32 own_k() { return u32(hw::lane_index()) % 4 * 2 / Config::a_packing; }

  // What finds the thread's pairs in any stage. The shuffle keeps it from being worked out in every step.
  static FL_DEVICE u32 place_of(u32 row) {
    return hw::shuffle(TileA::mn_major ? row : TileA::offset(row, own_k()), hw::lane_index());
  }

  // `down`, a multiple of 8, and `k` are constant.
  FL_DEVICE StoredPair(u32 tile, u32 place, int down, int k) {
    const u32 ahead = k / Config::a_packing;
    if constexpr (TileA::mn_major) {
      bits = load<size_of<T>>(TileA::element(tile, place, own_k(), down, ahead));
      if (!is_packed)
        bits |= load<size_of<T>>(TileA::element(tile, place, own_k() + 1, down, ahead)) << width;
    } else {
      // The swizzle is an exclusive or on the number of a 16-byte piece. Places within one share a register.
      const u32 further = TileA::offset(down, ahead), piece = further % TileA::box_width / 16 * 16;
      bits = load<width / 4>(hw::opaque(hw::opaque(tile + place) ^ piece) + (further - piece));
    }
  }

  FL_DEVICE auto value(int e) const {
    const u32 field = bits >> e * width;
    if constexpr (is_packed)
      return i8(is_signed ? int(field % 16 ^ 8) - 8 : int(field % 16));
    else if constexpr (size_of<T> == 1)
      return widen(bit_cast<T>(u8(field)));
    else
      return widen(bit_cast<T>(u16(field)));
  }
  FL_DEVICE f32 as_float(int e) const {
    if constexpr (is_small_integer) return widen(Config::A{u16(exact() >> 16 * e)});
    return f32(value(e));
  }

  // Two integers as two floats, without the slow conversion instruction: each is put into the fraction of a
  // float whose last place is 1, and that float is then taken away.
  FL_DEVICE u32 exact() const {
    constexpr bool is_f16 = same<Config::A, f16>;
    constexpr u32 base = is_f16 ? 0x6400 : 0x4300, one = twice(is_f16 ? 0x3C00 : 0x3F80), minus = 0x8000;
    const u32 spread = is_packed ? bits * 0x1001 : bits | bits << 8;
    if constexpr (is_packed || is_f16) {
      constexpr u32 zero = base | is_signed << (width - 1);
      return hw::fma_halves<Config::A>(hw::and_xor(spread, twice((1 << width) - 1), twice(zero)), one,
                                       twice(zero | minus));
    } else {
      // bf16 has room for 7 bits. The eighth goes into the exponent of what is taken away: 128 or 256.
      const u32 low = hw::and_xor(spread, twice(0x7F), twice(base));
      const u32 high = hw::and_xor(spread, twice(0x80), twice(base | minus | (is_signed ? 0 : 0x80)));
      const u32 sum = hw::fma_halves<Config::A>(low, one, high);
      return is_signed ? sum : hw::fma_halves<Config::A>(sum, one, twice(base));
    }
  }

 private:
  static constexpr int width = 8 * size_of<T> / Config::a_packing;  // Of one value, in bits.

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

// An argument with one value for each `Span` elements along K, or with a Span of 0 for all of them.
// Instructions bind this mainloop, and addresses take many. So the four lanes that share two rows each fetch
// other values of them, up to four steps' worth, and hand them round. They come one such window ahead.
template <class T, int Span>
struct StepInput {
  static constexpr int span = Span ? Span : Config::tile_k, count = Config::tile_k / span;
  static constexpr int held = greater(1, count / 4), window_steps = greater(1, 4 / count);

  const T* rows[2];
  T next[2][held];
  Wide<T> window[2][held], now[2][count];
  u32 steps = 0;

  // `at` is the thread's first row and the first K. Past an edge, the last value is read again.
  template <class Array>
  FL_DEVICE void start(const Params& p, const Array& array, Position at) {
    const int row = at.row, k = at.column;
    FL_UNROLL
    for (int half = 0; half < 2; ++half) {
      at.row = lesser(row + 8 * half, p.m - 1), at.column = 0;
      rows[half] = address_of(array, at);
      if (!Span) now[half][0] = widen(hw::load_global(rows[half]));
    }
    fetch(p, array, k);
  }
  template <class Array>
  FL_DEVICE void step(const Params& p, const Array& array, int k) {
    if (!Span) return;
    const int first = steps++ % window_steps * count;
    if (first == 0) {
      FL_UNROLL
      for (int i = 0; i < 2 * held; ++i) window[i % 2][i / 2] = widen(next[i % 2][i / 2]);
      fetch(p, array, k + window_steps * Config::tile_k);
    }
    // The plus sign widens a small integer to the 4 bytes that a shuffle moves.
    FL_UNROLL
    for (int i = 0; i < 2 * count; ++i)
      now[i % 2][i / 2] =
          Wide<T>(hw::shuffle(+window[i % 2][i / 8], (hw::lane_index() & ~3) + first + i / 2 % 4));
  }
  FL_DEVICE Wide<T> at(int half, int k) const { return now[half][k / span]; }

 private:
  template <class Array>
  FL_DEVICE void fetch(const Params& p, const Array& array, int k) {
    if constexpr (Span > 0) {
      FL_UNROLL
      for (int i = 0; i < 2 * held; ++i) {
        const int own = lesser(k + (i / 2 * 4 + hw::lane_index() % 4) * span, p.k - 1);
        const int block = divide(own, array.blocks[Config::batch_rank + 1]).quotient;
        // The array is small enough for 32 bits, which halves the instructions.
        next[i % 2][i / 2] = hw::load_global(rows[i % 2] + block * int(array.column_stride));
      }
    }
  }
};

// A's registers for several instructions, each 16 deep. They start `first` into the step that is at `k`.
template <class Transform, int Slices>
FL_DEVICE void transform_slices(u32 (&a)[Slices][4], const Transform& transform, const Params& p, u32 stage,
                                u32 place, int down, int k, int first) {
  FL_UNROLL
  for (int i = 0; i < 4 * Slices; ++i) {
    const int ahead = first + i / 2 * 8;
    a[i / 4][i % 4] = transform.apply(p, {stage, place, down + i % 2 * 8, ahead}, i % 2, ahead);
  }
  // Past the end of K, a prologue may have made infinities or NaN of the loader's zeros.
  if (Config::ragged_k && p.k - k < Config::tile_k) {
    FL_UNROLL
    for (int i = 0; i < 4 * Slices; ++i) {
      const int left = p.k - k - first - i / 2 * 8 - hw::lane_index() % 4 * 2;
      a[i / 4][i % 4] &= left > 1 ? ~0u : left > 0 ? 0xFFFF : 0;
    }
  }
}
