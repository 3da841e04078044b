// The Tensor Memory Accelerator: one thread moves a box between global and shared memory.
// `at` is the box's first element, innermost axis first. Loads read zeros past the edges; stores clip.
#pragma once
#include "types.cuh"

// Expands `INSTRUCTION(rank, coordinates)` for the rank of `at`, which are operands %0 to %4.
#define FL_TMA_BY_RANK(INSTRUCTION)                               \
  if constexpr (Rank == 3) INSTRUCTION("3d", "{%0, %1, %2}");     \
  if constexpr (Rank == 4) INSTRUCTION("4d", "{%0, %1, %2, %3}"); \
  if constexpr (Rank == 5) INSTRUCTION("5d", "{%0, %1, %2, %3, %4}");
#define FL_TMA_COORDINATES "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3 % Rank]), "r"(at[4 % Rank])

namespace hw {

FL_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Counts the whole box's bytes on `barrier` when they have landed.
template <int Rank>
FL_DEVICE void tma_load(u32 to, const TensorMap& map, const int (&at)[Rank], u32 barrier) {
#define FL_LOAD(rank, coordinates)                                         \
  asm volatile("cp.async.bulk.tensor." rank                                \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"      \
               " [%5], [%6, " coordinates "], [%7];" ::FL_TMA_COORDINATES, \
               "r"(to), "l"(&map), "r"(barrier)                            \
               : "memory")
  FL_TMA_BY_RANK(FL_LOAD)
}

// The same, to the same address and barrier in each block of the cluster whose bit is set in `ranks`.
template <int Rank>
FL_DEVICE void tma_multicast(u32 to, const TensorMap& map, const int (&at)[Rank], u32 barrier, u16 ranks){
#define FL_MULTICAST(rank, coordinates)                                                           \
  asm volatile("cp.async.bulk.tensor." rank                                                       \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"                             \
               ".multicast::cluster [%5], [%6, " coordinates "], [%7], %8;" ::FL_TMA_COORDINATES, \
               "r"(to), "l"(&map), "r"(barrier), "h"(ranks)                                       \
               : "memory")
    FL_TMA_BY_RANK(FL_MULTICAST)}

// Shows this thread's writes to shared memory to TMA and wgmma. A sync with the issuing thread must follow.
FL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int Rank>
FL_DEVICE void tma_store(const TensorMap& map, const int (&at)[Rank], u32 from){
#define FL_STORE(rank, coordinates)                                  \
  asm volatile("cp.async.bulk.tensor." rank                          \
               ".global.shared::cta.bulk_group"                      \
               " [%5, " coordinates "], [%6];" ::FL_TMA_COORDINATES, \
               "l"(&map), "r"(from)                                  \
               : "memory")
    FL_TMA_BY_RANK(FL_STORE)} FL_DEVICE void commit_tma_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most `Pending` of this thread's committed groups may still read shared memory.
template <int Pending>
FL_DEVICE void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace hw
