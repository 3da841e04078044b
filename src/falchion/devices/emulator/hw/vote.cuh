// The emulated version of kernels/hw/vote.cuh.
#pragma once
#include "hw/thread.cuh"

namespace hw {

inline u32 ballot(bool vote, FL_SITE) {
  u32 bits = u32(vote) << lane_index();
  for (int mask = 1; mask < 32; mask *= 2) bits |= shuffle_xor(bits, mask, site);
  return bits;
}
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }

}  // namespace hw
