// Distributed shared memory: a thread writes to the shared memory of another CTA in its cluster.
#pragma once
#include "types.cuh"

namespace hw {

// st.async: stores 16 bytes at this address in the cluster's CTA number `rank`, and then counts them on that
// CTA's barrier.
FL_DEVICE void store_remote(u32 address, const Bytes16& words, u32 barrier, int rank) {
  asm volatile(
      "{ .reg .b32 to, signal; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 signal, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [signal]; "
      "}" ::"r"(address),
      "r"(barrier), "r"(rank), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace hw
