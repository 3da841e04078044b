// The emulated version of kernels/hw/async_arrive.cuh.
#pragma once
#include "types.cuh"

namespace hw {

inline void barrier_arrive_after_copies(u32 barrier, FL_SITE) {
  fl_emulator::barrier_arrive_after_copies(barrier, site);
}

}  // namespace hw
