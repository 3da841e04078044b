// A prefix scan across a warp.
#pragma once
#include "hw/thread.cuh"

// Combines the values of this lane and all lower ones. The whole warp must call it.
template <class Combine>
FL_DEVICE u32 inclusive_scan(u32 value, Combine combine) {
  FL_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = hw::shuffle(value, hw::lane_index() - distance & 31);
    if (hw::lane_index() >= distance) value = combine(value, earlier);
  }
  return value;
}

FL_DEVICE u32 inclusive_sum(u32 value) {
  return inclusive_scan(value, [](u32 a, u32 b) { return a + b; });
}
