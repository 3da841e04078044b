// The emulated version of kernels/hw/bytes.cuh.
#pragma once
#include "hw/numeric.cuh"

namespace hw {

inline u32 permute_bytes(u32 word, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32(u8(u64(word) >> (selector >> 4 * i & 7) * 8)) << 8 * i;
  return result;
}

inline u32 low_half_twice(u32 word) { return (word & 0xFFFF) * 0x10001; }
inline u32 high_half_twice(u32 word) { return (word >> 16) * 0x10001; }

inline Bytes16 whole(Bytes16 words) { return words; }

inline u32 unpack_e4m3(u16 pair, FL_SITE) {
  fl_emulator::require("unpack_e4m3", 89, site);
  constexpr auto element = fl_emulator::Element::e4m3;
  return pack_halves<f16>(fl_emulator::widen(element, u8(pair)), fl_emulator::widen(element, pair >> 8));
}

}  // namespace hw
