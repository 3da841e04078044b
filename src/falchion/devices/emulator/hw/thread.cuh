// The emulated version of kernels/hw/thread.cuh.
#pragma once
#include "types.cuh"

namespace hw {

using fl_emulator::await_earlier_kernels;
using fl_emulator::block_count;
using fl_emulator::block_index;
using fl_emulator::thread_index;
inline int lane_index() { return thread_index() % 32; }

template <class T>
T shuffle(T value, int from_lane, FL_SITE) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = fl_emulator::shuffle(bits, from_lane, site);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
template <class T>
T shuffle_xor(T value, int lane_mask, FL_SITE) {
  return hw::shuffle(value, lane_index() ^ lane_mask, site);
}
using fl_emulator::sync_warp;
inline int warp_index(FL_SITE) { return hw::shuffle(thread_index() / 32, 0, site); }
using fl_emulator::sync_block;

#if FL_ARCH >= 900
using fl_emulator::elect_one;
using fl_emulator::sync_cluster;

template <int PerThread>
void release_registers(FL_SITE) {
  fl_emulator::release_registers(PerThread, site);
}
template <int PerThread>
void claim_registers(FL_SITE) {
  fl_emulator::claim_registers(PerThread, site);
}
#endif

}  // namespace hw
