// The emulated version of kernels/hw/tma.cuh.
#pragma once
#include "types.cuh"

namespace hw {

inline void prefetch_tensor_map(const TensorMap& map, FL_SITE) {
  fl_emulator::prefetch_tensor_map(&map, site);
}
using fl_emulator::acquire_tensor_map;

template <int Rank>
void tma_load(u32 to, const TensorMap& map, const int (&at)[Rank], u32 barrier, FL_SITE) {
  fl_emulator::tma_load(to, &map, at, Rank, barrier, site);
}
template <int Rank>
void tma_multicast(u32 to, const TensorMap& map, const int (&at)[Rank], u32 barrier, u16 ranks, FL_SITE) {
  fl_emulator::tma_multicast(to, &map, at, Rank, barrier, ranks, site);
}

inline void tma_load_im2col(u32 to, const TensorMap& map, const int (&at)[4], u16 across, u16 down,
                            u32 barrier, FL_SITE) {
  fl_emulator::tma_load_im2col(to, &map, at, across, down, barrier, site);
}
inline void tma_multicast_im2col(u32 to, const TensorMap& map, const int (&at)[4], u16 across, u16 down,
                                 u32 barrier, u16 ranks, FL_SITE) {
  fl_emulator::tma_multicast_im2col(to, &map, at, across, down, barrier, ranks, site);
}

template <int Rank>
void tma_prefetch(const TensorMap& map, const int (&at)[Rank], FL_SITE) {
  fl_emulator::tma_prefetch(&map, at, Rank, site);
}
inline void tma_prefetch_im2col(const TensorMap& map, const int (&at)[4], u16 across, u16 down, FL_SITE) {
  fl_emulator::tma_prefetch_im2col(&map, at, across, down, site);
}

using fl_emulator::fence_async_proxy;

template <int Rank>
void tma_store(const TensorMap& map, const int (&at)[Rank], u32 from, FL_SITE) {
  fl_emulator::tma_store(&map, at, Rank, from, site);
}
inline void tma_store_im2col(const TensorMap& map, const int (&at)[4], u32 from, FL_SITE) {
  fl_emulator::tma_store_im2col(&map, at, from, site);
}
using fl_emulator::commit_tma_stores;
template <int Pending>
void wait_for_tma_stores(FL_SITE) {
  fl_emulator::wait_for_tma_stores(Pending, site);
}

}  // namespace hw
