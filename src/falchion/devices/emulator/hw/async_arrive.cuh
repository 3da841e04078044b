// The emulated version of kernels/hw/async_arrive.cuh.
#pragma once
#include "hw/memory.cuh"

namespace hw {

using fl_emulator::barrier_arrive_after_copies;

}  // namespace hw
