// The emulated version of kernels/hw/mma_sm70.cuh.
#pragma once
#include "hw/numeric.cuh"

namespace hw {

template <class A, class B, class Sum>
void mma_turing(Sum* d, const u32* a, u32 b, FL_SITE) {
  constexpr bool integers = (same<A, i8> || same<A, u8>) && (same<B, i8> || same<B, u8>) && same<Sum, i32>;
  static_assert(integers || (same<A, f16> && same<B, f16> && same<Sum, f32>), "mma_turing lacks these types");
  fl_emulator::mma_turing(d, a, b, fl_emulator::element_of<A>, fl_emulator::element_of<B>, site);
}

template <bool AIsMnMajor, bool BIsMnMajor>
void mma_volta(f32* d, const Vector<u32, 2>& a, const Vector<u32, 2>& b, FL_SITE) {
  fl_emulator::mma_volta(d, a.items, b.items, AIsMnMajor, BIsMnMajor, site);
}

}  // namespace hw
