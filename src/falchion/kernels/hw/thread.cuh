// Threads, warps, CTAs (thread blocks) and clusters. Grids and CTAs are one-dimensional.
#pragma once
#include "types.cuh"

namespace hw {

FL_DEVICE int thread_index() { return threadIdx.x; }
FL_DEVICE int lane_index() { return threadIdx.x % 32; }
FL_DEVICE int block_index() { return blockIdx.x; }
FL_DEVICE int block_count() { return gridDim.x; }

// The whole warp must call these. T is any type of 4 or 8 bytes.
template <class T>
FL_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(~0u, value, from_lane);
}
template <class T>
FL_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}
FL_DEVICE void sync_warp() { __syncwarp(); }

// The whole warp must call this. The shuffle lets the compiler keep the result in a uniform register.
FL_DEVICE int warp_index() { return shuffle(thread_index() / 32, 0); }

FL_DEVICE void sync_block() { __syncthreads(); }

// Under programmatic dependent launch a kernel starts while the one before it in the stream still runs.
// Every thread must call this before it touches global memory. It also lets the next kernel start early.
FL_DEVICE void await_earlier_kernels() {
#if FL_ARCH >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#if FL_ARCH >= 900
// True in one lane, the same each time. The whole warp must call it.
FL_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

FL_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// setmaxnreg: a warpgroup returns registers to the CTA's pool, or waits to take them.
template <int PerThread>
FL_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PerThread));
}
template <int PerThread>
FL_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(PerThread));
}
#endif

}  // namespace hw
