// wgmma: a warpgroup multiplies 64 rows of A by N columns of B, 32 bytes of K at a time.
#pragma once
#include "types.cuh"

namespace hw {

// An operand's shared memory descriptor. Rows are `swizzle_bytes` wide: 32, 64 or 128. Groups of eight rows
// are `stride_bytes` apart. An MN-major operand continues along M or N after `leading_bytes`.
FL_DEVICE u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, u32 swizzle_bytes) {
  const u32 mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  const u32 low = (address & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16;
  return u64(stride_bytes >> 4 | mode << 30) << 32 | low;
}

// `multiply(d, a, b, accumulate)` starts d = a * b, plus d if `accumulate`. In warp w of the four,
// d[i] of lane l is row 16 * w + l / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (l % 4) + i % 2.
// A and B are f32 for TF32. Only 16-bit operands can be MN-major.
template <int N, class Sum, class A, class B, bool MnMajorA, bool MnMajorB>
struct Wgmma;

// The instruction names each register, so the generated source spells out the one variant that it uses.
// `text` may use the predicate `keep`, which it sets from the last of the operands.
#define FL_WGMMA_VARIANT(N, Sum, A, B, MnMajorA, MnMajorB, text, ...)                                     \
  template <>                                                                                             \
  struct hw::Wgmma<N, Sum, A, B, MnMajorA, MnMajorB> {                                                    \
    static FL_DEVICE void multiply(Sum (&d)[N / 2], u64 a, u64 b, bool accumulate) {                      \
      asm volatile("{ .reg .pred keep; " text " }" : __VA_ARGS__ : "l"(a), "l"(b), "r"(int(accumulate))); \
    }                                                                                                     \
  };

// The same, always accumulating, with 16-bit floats and A in registers, which must stay as they are until the
// wait. a[i] holds columns 2 * (l % 4) + 8 * (i / 2) and the next, of row 16 * w + l / 4 + 8 * (i % 2).
// In TF32 it holds that row's column l % 4 + 4 * (i / 2).
template <int N, class T, bool MnMajorB>
struct RegisterWgmma;

#define FL_WGMMA_REGISTER_VARIANT(N, T, MnMajorB, text, ...)                                 \
  template <>                                                                                \
  struct hw::RegisterWgmma<N, T, MnMajorB> {                                                 \
    static FL_DEVICE void multiply(f32 (&d)[N / 2], const u32 (&a)[4], u64 b) {              \
      asm volatile(text : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    }                                                                                        \
  };

// ptxas before 12.9 serialises the wgmmas (C7515) if the accumulators ("sums") were never written, even
// though the first wgmma ignores them.
constexpr bool wgmma_needs_defined_sums = FL_NVRTC_VERSION < 1209;

// Must come between any other use of the accumulator registers and a wgmma.
FL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` of this warp's committed groups are unfinished.
template <int Pending>
FL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Emits no instruction, but stops the compiler from moving uses of these registers across a fence or a wait.
template <class Sum, int Count>
FL_DEVICE void pin_registers(Sum (&accum)[Count]) {
  FL_UNROLL
  for (int i = 0; i < Count; ++i) {
    if constexpr (same<Sum, f32>)
      asm volatile("" : "+f"(accum[i])::"memory");
    else
      asm volatile("" : "+r"(accum[i])::"memory");
  }
}

}  // namespace hw
