// The emulated version of kernels/hw/mbarrier.cuh.
#pragma once
#include "types.cuh"

namespace hw {

using fl_emulator::barrier_arrive;
using fl_emulator::barrier_arrive_at;
using fl_emulator::barrier_arrive_expecting;
using fl_emulator::barrier_init;
using fl_emulator::barrier_wait;
using fl_emulator::fence_barrier_init;

}  // namespace hw
