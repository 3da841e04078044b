// The emulated version of kernels/hw/wgmma.cuh.
#pragma once
#include "hw/numeric.cuh"

namespace hw {

constexpr bool wgmma_needs_defined_sums = false;

inline u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, u32 swizzle_bytes) {
  const u32 mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  const u32 low = (address & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16;
  return u64(stride_bytes >> 4 | mode << 30) << 32 | low;
}

template <int N, class Sum, class A, class B, bool MnMajorA, bool MnMajorB>
struct Wgmma {
  static void multiply(Sum (&d)[N / 2], u64 a, u64 b, bool accumulate, FL_SITE) {
    constexpr bool integers = (same<A, i8> || same<A, u8>) && (same<B, i8> || same<B, u8>);
    constexpr bool fp8 = (same<A, e4m3> || same<A, e5m2>) && (same<B, e4m3> || same<B, e5m2>);
    constexpr bool wider = same<A, B> && (same<A, f16> || same<A, bf16> || same<A, f32>);
    static_assert(integers ? same<Sum, i32> : (fp8 || wider) && same<Sum, f32>, "wgmma lacks these types");
    static_assert(N >= 8 && N <= 256 && N % (integers && N > 32 ? 16 : 8) == 0, "wgmma lacks this N");
    static_assert(sizeof(A) == 2 || !(MnMajorA || MnMajorB), "only 16-bit operands can be MN-major");
    fl_emulator::wgmma(d, N, {a, fl_emulator::element_of<A>, MnMajorA},
                       {b, fl_emulator::element_of<B>, MnMajorB}, accumulate, site);
  }
};

template <int N, class T, bool MnMajorB>
struct RegisterWgmma {
  static void multiply(f32 (&d)[N / 2], const u32 (&a)[4], u64 b, FL_SITE) {
    constexpr bool has_type = same<T, f16> || same<T, bf16> || (same<T, f32> && !MnMajorB);
    static_assert(has_type && N >= 8 && N <= 256 && N % 8 == 0, "wgmma lacks this");
    constexpr auto element = fl_emulator::element_of<T>;
    fl_emulator::wgmma(d, N, {0, element, false, a}, {b, element, MnMajorB}, true, site);
  }
};

// The templates above serve every variant.
#define FL_WGMMA_VARIANT(...)
#define FL_WGMMA_REGISTER_VARIANT(...)

using fl_emulator::wgmma_commit;
using fl_emulator::wgmma_fence;
template <int Pending>
void wgmma_wait(FL_SITE) {
  fl_emulator::wgmma_wait(Pending, site);
}

// The compiler already assumes that any call into the runtime may change the accumulators.
template <class Sum, int Count>
void pin_registers(Sum (&)[Count]) {}

}  // namespace hw
