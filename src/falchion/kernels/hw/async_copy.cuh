// What Hopper's producer needs to load with cp.async in place of TMA.
#pragma once
#include "types.cuh"

namespace hw {

// As `copy_async`, but fills 4 aligned bytes. Copies this small must go through L1.
FL_DEVICE void copy_word_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Arrives once all of this thread's earlier cp.async copies are done. The barrier's count must include it.
FL_DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace hw
