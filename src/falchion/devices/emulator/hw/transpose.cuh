// The emulated version of kernels/hw/transpose.cuh.
#pragma once
#include "types.cuh"

namespace hw {

inline void store_transposed_matrices(u32 column_address, const Bytes16& words, FL_SITE) {
  fl_emulator::store_matrices(column_address, words.items, true, site);
}

}  // namespace hw
