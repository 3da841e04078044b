// The emulated version of kernels/hw/mbarrier.cuh.
#pragma once
#include "types.cuh"

namespace hw {

inline void barrier_init(u32 barrier, int arrivals, FL_SITE) {
  fl_emulator::barrier_init(barrier, arrivals, site);
}
inline void fence_barrier_init(FL_SITE) { fl_emulator::fence_barrier_init(site); }
inline void barrier_arrive(u32 barrier, FL_SITE) { fl_emulator::barrier_arrive(barrier, site); }
inline void barrier_arrive_at(u32 barrier, int rank, FL_SITE) {
  fl_emulator::barrier_arrive_at(barrier, rank, site);
}
inline void barrier_arrive_expecting(u32 barrier, int bytes, FL_SITE) {
  fl_emulator::barrier_arrive_expecting(barrier, bytes, site);
}
inline void barrier_wait(u32 barrier, int parity, FL_SITE) {
  fl_emulator::barrier_wait(barrier, parity, site);
}

}  // namespace hw
