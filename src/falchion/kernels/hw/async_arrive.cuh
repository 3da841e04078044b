// Lets cp.async complete on an mbarrier, as TMA does.
#pragma once
#include "types.cuh"

namespace hw {

// Arrives once all of this thread's earlier cp.async copies are done. The barrier's count must include it.
FL_DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace hw
