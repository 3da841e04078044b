// Instructions that unpack 8-bit values.
#pragma once
#include "types.cuh"

namespace hw {

// prmt: byte i of the result is the byte of `word` that nibble i of `selector` names, or zero for a 4.
FL_DEVICE u32 permute_bytes(u32 word, u32 selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// One half of a word in both. An instruction on pairs of halves can read it so at no cost.
FL_DEVICE u32 low_half_twice(u32 word) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(word));
  return word;
}
FL_DEVICE u32 high_half_twice(u32 word) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(word));
  return word;
}

// Emits no instruction, but stops the compiler from splitting the vector's load into a load for each word.
FL_DEVICE Bytes16 whole(Bytes16 words) {
  asm("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
  return words;
}

// Two e4m3 values as f16, which is exact. From sm_89 on.
FL_DEVICE u32 unpack_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

}  // namespace hw
