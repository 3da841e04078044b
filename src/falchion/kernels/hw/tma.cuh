// The Tensor Memory Accelerator: one thread moves a box between global and shared memory.
// `at` is the box's first element, innermost axis first. Loads read zeros past the edges; stores clip.
#pragma once
#include "types.cuh"

// One instruction for each rank. The coordinates are operands %0 to %4, and the caller's follow.
// clang-format off
#define FL_TMA_RANK(rank, coordinates, name, before, after, ...)                                          \
  if constexpr (Rank == rank)                                                                             \
    asm volatile("cp.async.bulk." name "." #rank "d" before coordinates after                             \
                 :: "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3 % Rank]), "r"(at[4 % Rank]), __VA_ARGS__ \
                 : "memory")
#define FL_TMA(...)                                  \
  FL_TMA_RANK(3, "{%0, %1, %2}", __VA_ARGS__);       \
  FL_TMA_RANK(4, "{%0, %1, %2, %3}", __VA_ARGS__);   \
  FL_TMA_RANK(5, "{%0, %1, %2, %3, %4}", __VA_ARGS__)
// clang-format on

namespace hw {

FL_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Call this before a CTA uses a tensor map in global memory (not a kernel parameter). A CTA sync must follow.
template <int Compiler = FL_NVRTC_VERSION>
FL_DEVICE void acquire_tensor_map(const void* map) {
  static_assert(Compiler >= 1203, "on Hopper, a list this long needs NVRTC 12.3 or later");
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// Counts the whole box's bytes on `barrier` once they have arrived.
template <int Rank>
FL_DEVICE void tma_load(u32 to, const TensorMap& map, const int (&at)[Rank], u32 barrier) {
  FL_TMA("tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%5], [%6, ", "], [%7];", "r"(to),
         "l"(&map), "r"(barrier));
}

// The same, multicast to that address and barrier in each CTA of the cluster whose bit is set in `ranks`.
template <int Rank>
FL_DEVICE void tma_multicast(u32 to, const TensorMap& map, const int (&at)[Rank], u32 barrier, u16 ranks) {
  FL_TMA("tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%5], [%6, ",
         "], [%7], %8;", "r"(to), "l"(&map), "r"(barrier), "h"(ranks));
}

// Im2col mode, on an NHWC image. The box's rows are successive patches, from the one whose corner is `at`.
// Each is read at the tap offset (`across`, `down`) from its corner.
FL_DEVICE void tma_load_im2col(u32 to, const TensorMap& map, const int (&at)[4], u16 across, u16 down,
                               u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(across), "h"(down)
      : "memory");
}
FL_DEVICE void tma_multicast_im2col(u32 to, const TensorMap& map, const int (&at)[4], u16 across, u16 down,
                                    u32 barrier, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}, %9;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(across), "h"(down),
      "h"(ranks)
      : "memory");
}

// These prefetch a box into L2, and nothing waits for them. Every write goes through L2, so they may come
// before await_earlier_kernels.
template <int Rank>
FL_DEVICE void tma_prefetch(const TensorMap& map, const int (&at)[Rank]) {
  FL_TMA("prefetch.tensor", ".L2.global [%5, ", "];", "l"(&map));
}
FL_DEVICE void tma_prefetch_im2col(const TensorMap& map, const int (&at)[4], u16 across, u16 down) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.im2col [%0, {%1, %2, %3, %4}], {%5, %6};" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(across), "h"(down)
      : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma. A sync with the issuing thread must
// follow.
FL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int Rank>
FL_DEVICE void tma_store(const TensorMap& map, const int (&at)[Rank], u32 from) {
  FL_TMA("tensor", ".global.shared::cta.bulk_group [%5, ", "], [%6];", "l"(&map), "r"(from));
}
// Stores to successive pixels of an NHWC image, starting at `at`.
FL_DEVICE void tma_store_im2col(const TensorMap& map, const int (&at)[4], u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::
          "l"(&map),
      "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}
FL_DEVICE void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups may still read shared memory.
template <int Pending>
FL_DEVICE void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace hw
