// The transposing form of stmatrix, from Hopper on.
#pragma once
#include "types.cuh"

namespace hw {

// As store_matrices in hw/memory.cuh, but lane l addresses column l % 8 of matrix l / 8.
FL_DEVICE void store_transposed_matrices(u32 column_address, const Bytes16& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(column_address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace hw
