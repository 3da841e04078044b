// Reads a fragment from the buffer at `offset` bytes in the warp's staging area.
#pragma once
#include "convert.cuh"
#include "epilogue/chunk.cuh"

template <class T, class L>
FL_DEVICE Fragment<Wide<T>, L> read_staged(const Chunk& chunk, u32 offset) {
  Fragment<Wide<T>, L> values;
  if constexpr (FL_ARCH >= 750 && size_of<T> == 2 && L::run == 2 && L::columns >= 16) {
    const u32 lane = hw::lane_index();
    FL_UNROLL
    for (int i = 0; i < L::count; i += 8) {
      const u32 row = StagedChunk<T, L>::address(chunk.staging, lane % 16, 2 * i + lane / 16 * 8);
      const Bytes16 words = hw::load_matrices<false>(row + offset);
      FL_UNROLL
      for (int e = 0; e < 8; ++e) {
        if constexpr (same<T, bf16>)  // Left to the compiler, the upper half would take two instructions.
          values[i + e] = bit_cast<f32>(e % 2 ? words[e / 2] & 0xFFFF0000 : words[e / 2] << 16);
        else
          values[i + e] = widen(bit_cast<Vector<T, 8>>(words)[e]);
      }
    }
  } else {
    FL_UNROLL
    for (int i = 0; i < L::count; i += L::run) {
      const auto run = hw::load_shared<Vector<T, L::run>>(staged_address<T, L>(chunk, i) + offset);
      FL_UNROLL
      for (int e = 0; e < L::run; ++e) values[i + e] = widen(run[e]);
    }
  }
  return values;
}
