// The emulated version of kernels/hw/mma.cuh.
#pragma once
#include "hw/numeric.cuh"

namespace hw {

template <class A, class B, class Sum>
void mma(Sum* d, const Bytes16& a, const Vector<u32, 2>& b, FL_SITE) {
  constexpr bool integers = (same<A, i8> || same<A, u8>) && (same<B, i8> || same<B, u8>) && same<Sum, i32>;
  constexpr bool floats = (same<A, f16> || same<A, bf16> || same<A, f32>) && same<Sum, f32>;
  static_assert(integers || (same<A, B> && (floats || (same<A, f64> && same<Sum, f64>))),
                "mma lacks these types");
  fl_emulator::mma(d, a.items, b.items, fl_emulator::element_of<A>, fl_emulator::element_of<B>, site);
}

inline u32 round_to_tf32(f32 value, FL_SITE) {
  fl_emulator::require("round_to_tf32", 80, site);
  return value != value ? 0x7FFFE000 : (bit_cast<u32>(value) + 0x1000) & ~0x1FFFu;
}

template <class A, class B>
i32 dot4(u32 a, u32 b, i32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += A(a >> shift) * B(b >> shift);
  return sum;
}

}  // namespace hw
