// The emulated version of kernels/hw/cluster.cuh.
#pragma once
#include "types.cuh"

namespace hw {

inline void store_remote(u32 address, const Bytes16& words, u32 barrier, int rank, FL_SITE) {
  fl_emulator::store_remote(address, words.items, barrier, rank, site);
}

}  // namespace hw
