// The sm80 family's math: ldmatrix and mma.sync. Each slice covers 32 bytes of K.
#pragma once
#include "hw/mma.cuh"
#include "mainloop/multistage.cuh"

namespace multistage {

template <class A, class B>
struct TensorCoreMath {
  static constexpr int slice_depth = 32 / size_of<A>;
  static constexpr int slices = Config::tile_k / slice_depth;

  // Fragments of 16 along M or N. Each fragment of B feeds two MMAs.
  struct Slice {
    Bytes16 a[strips], b[warp_columns / 16];
  };

  FL_DEVICE TensorCoreMath(const Params&, const Work&, int) {}

  // Reads the fragment at `first + ahead` along M or N. Its four words are its quarters, in hw::mma's order.
  template <class Tile, bool IsA>
  static FL_DEVICE Bytes16 read_block(u32 tile, int first, int ahead, int slice) {
    const u32 lane = hw::lane_index(), k = slice * slice_depth;
    const auto mn_of = [](u32 word) { return 8 * (IsA ? word % 2 : word / 2); };
    const auto k_of = [](u32 word) { return slice_depth / 2 * (IsA ? word / 2 : word % 2); };
    if constexpr (same<A, f64>) {
      // A and B may traverse K in any order, as long as it is the same. This one avoids bank conflicts.
      const u32 own_k = lane % 2 + lane / 2 % 2 * (Config::tile_k / 2);
      const auto element = [&](int mn) {
        return hw::load_shared<f64>(Tile::element(tile, first + lane / 4, own_k, mn, 2 * slice));
      };
      return bit_cast<Bytes16>(Vector<f64, 2>{element(ahead), element(ahead + 8)});
    } else if constexpr (!Tile::mn_major) {
      return hw::load_matrices<false>(
          Tile::element(tile, first + mn_of(lane / 8) + lane % 8, k_of(lane / 8), ahead, k));
    } else if constexpr (size_of<A> == 2) {
      return hw::load_matrices<true>(
          Tile::element(tile, first + mn_of(lane / 8), k_of(lane / 8) + lane % 8, ahead, k));
    } else {
      static_assert(size_of<A> == 4);
      Bytes16 words;
      FL_UNROLL
      for (int i = 0; i < 4; ++i)
        words[i] = hw::load_shared<u32>(
            Tile::element(tile, first + lane / 4, lane % 4, ahead + mn_of(i), k + k_of(i)));
      return words;
    }
  }

  static FL_DEVICE void read_b(Slice& operands, u32 stage, int column, int slice) {
    FL_UNROLL
    for (int j = 0; j < warp_columns / 16; ++j)
      operands.b[j] = read_block<TileB, false>(stage + b_offset, column, 16 * j, slice);
  }

  static FL_DEVICE Slice read(u32 stage, int row, int column, int slice) {
    Slice operands;
    FL_UNROLL
    for (int i = 0; i < strips; ++i) operands.a[i] = read_block<TileA, true>(stage, row, 16 * i, slice);
    read_b(operands, stage, column, slice);
    return operands;
  }

  // Splits each f32 into a high and a low TF32 part.
  template <class Words>
  static FL_DEVICE void split(const Words& words, Words& high, Words& low) {
    FL_UNROLL
    for (int i = 0; i < size_of<Words> / 4; ++i) {
      high[i] = hw::round_to_tf32(bit_cast<f32>(words[i]));
      // The largest numbers would round up to infinity.
      if (Config::triple_tf32 && fabsf(bit_cast<f32>(high[i])) > 0x1.FFCp127f) high[i] = words[i] & ~0x1FFFu;
      low[i] = hw::round_to_tf32(bit_cast<f32>(words[i]) - bit_cast<f32>(high[i]));
    }
  }

  static FL_DEVICE void multiply_tf32(f32* accum, const Bytes16& a, const Vector<u32, 2>& b) {
    Bytes16 a_high, a_low;
    Vector<u32, 2> b_high, b_low;
    split(a, a_high, a_low);
    split(b, b_high, b_low);
    if (!Config::triple_tf32) return hw::mma<f32, f32>(accum, a_high, b_high);

    // Tensor cores truncate when they accumulate, so the running total is added outside them, in f32.
    f32 step_accum[4] = {};
    hw::mma<f32, f32>(step_accum, a_low, b_high);
    hw::mma<f32, f32>(step_accum, a_high, b_low);
    // An infinite operand makes the corrections NaN. The main term alone is then right.
    FL_UNROLL
    for (f32& value : step_accum) value = value == value ? value : 0;
    hw::mma<f32, f32>(step_accum, a_high, b_high);
    FL_UNROLL
    for (int i = 0; i < 4; ++i) accum[i] += step_accum[i];
  }

  // Ada's tensor cores keep only about 14 bits of an fp8 sum, so the running total is added outside them.
  template <class Sum, class C = Config>
  static FL_DEVICE void multiply_fp8(Sum* accum, const Bytes16& a, const Vector<u32, 2>& b) {
    if (!C::promotes) return hw::mma<A, B>(accum, a, b);
    Sum step_accum[4] = {};
    hw::mma<A, B>(step_accum, a, b);
    FL_UNROLL
    for (int i = 0; i < 4; ++i) accum[i] += step_accum[i];
  }

  // `p` is the parameter block, for edits that read `p.bound`. An older multistage.cuh does not pass it.
  template <class P = int>
  static FL_DEVICE void multiply(Sums& accum, const Slice& operands, const P& p = {}) {
    FL_UNROLL
    for (int j = 0; j < warp_columns / 8; ++j) {
      const Vector<u32, 2> b = {operands.b[j / 2][j % 2 * 2], operands.b[j / 2][j % 2 * 2 + 1]};
      FL_UNROLL
      for (int n = 0; n < strips; ++n) {
        const int i = j % 2 ? strips - 1 - n : n;  // So that neighbouring MMAs always share an operand.
        if constexpr (same<A, f32>)
          multiply_tf32(static_cast<A*>(accum[i]) + 4 * j, operands.a[i], b);
        else if constexpr (same<A, e4m3> || same<A, e5m2>)
          multiply_fp8(accum[i] + 4 * j, operands.a[i], b);
        else
          hw::mma<A, B>(accum[i] + 4 * j, operands.a[i], b);
      }
    }
  }
};

// TensorCoreMath with a prologue fused in, which converts A in registers: see mainloop/transform.cuh.
template <class A, class B, class Transform>
struct TransformingMath : TensorCoreMath<A, B> {
  using Plain = TensorCoreMath<A, B>;

  const Params& p;
  int k;  // The first K of the step that is being read.
  const u32 place;
  Transform transforms[strips];

  FL_DEVICE TransformingMath(const Params& p, const Work& work, int row)
      : Plain(p, work, row),
        p(p),
        k((work.first_step - 1) * Config::tile_k),
        place(Transform::Pair::place_of(row + u32(hw::lane_index()) / 4)) {
    Position at = work.tile.moved(row + hw::lane_index() / 4, 0);
    at.column = k + Config::tile_k;
    FL_UNROLL
    for (int i = 0; i < strips; ++i) transforms[i].start(p, at.moved(16 * i, 0));
  }

  // Slices must be read in order.
  FL_DEVICE typename Plain::Slice read(u32 stage, int, int column, int slice) {
    if (slice == 0) k += Config::tile_k;
    typename Plain::Slice operands;
    FL_UNROLL
    for (int i = 0; i < strips; ++i) {
      if (slice == 0) transforms[i].step(p, k);
      u32 a[1][4];
      transform_slices(a, transforms[i], p, stage, place, 16 * i, k, 16 * slice);
      operands.a[i] = {a[0][0], a[0][1], a[0][2], a[0][3]};
    }
    Plain::read_b(operands, stage, column, slice);
    return operands;
  }
};

}  // namespace multistage
