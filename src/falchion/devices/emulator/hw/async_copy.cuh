// The emulated version of kernels/hw/async_copy.cuh.
#pragma once
#include "hw/memory.cuh"

namespace hw {

using fl_emulator::barrier_arrive_after_copies;
using fl_emulator::copy_word_async;

}  // namespace hw
