// What CUDA adds to C++.
#pragma once

#define FL_DEVICE __device__ __forceinline__
#define FL_UNROLL _Pragma("unroll")
#define FL_NO_UNROLL _Pragma("unroll 1")

// Opens a kernel's definition; its body sees the parameter block as `p`. `resident` CTAs must fit on one SM,
// which caps the registers. Without that cap ptxas ignores setmaxnreg.
#define FL_KERNEL(name, threads, resident) \
  extern "C" __global__ __launch_bounds__(threads, resident) void name(const __grid_constant__ Params p)

// 900 for compute capability 9.0.
#define FL_ARCH __CUDA_ARCH__

// 1209 for NVRTC 12.9.
#define FL_NVRTC_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// NVRTC has no <stddef.h>.
#ifndef offsetof
#define offsetof(type, member) ((unsigned long long)__INTADDR__(&((type*)0)->member))
#endif
