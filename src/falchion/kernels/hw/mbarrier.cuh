// mbarriers: 8 bytes each, in shared memory. A phase completes once all its arrivals and expected bytes are
// in.
#pragma once
#include "types.cuh"

namespace hw {

FL_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// Makes initialised barriers visible to the cluster and to TMA. A CTA or cluster sync must follow.
FL_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

FL_DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives at the barrier with this address in the cluster's CTA number `rank`.
FL_DEVICE void barrier_arrive_at(u32 barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}
FL_DEVICE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the current phase's parity differs from `parity`. On a new barrier, 1 passes and 0 blocks.
FL_DEVICE void barrier_wait(u32 barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace hw
