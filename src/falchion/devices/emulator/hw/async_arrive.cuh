// The emulated version of kernels/hw/async_arrive.cuh.
#pragma once
#include "hw/memory.cuh"

namespace hw {

// Copies in flight are tracked by the vector, which several threads' words share. So a word lands at once.
inline void copy_word_async(u32 to, const f32* from, FL_SITE) {
  store_shared(to, load_global(from, site), site);
}

using fl_emulator::barrier_arrive_after_copies;

}  // namespace hw
