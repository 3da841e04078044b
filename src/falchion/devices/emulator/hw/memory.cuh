// The emulated version of kernels/hw/memory.cuh.
#pragma once
#include "types.cuh"

namespace hw {

using fl_emulator::commit_copies;
using fl_emulator::shared_base;

inline u32 opaque(u32 value) { return value; }
inline u64 opaque(u64 value) { return value; }

template <class T>
T load_shared(u32 address, FL_SITE) {
  return *static_cast<T*>(
      fl_emulator::access_shared(address, sizeof(T), alignof(T), fl_emulator::Access::read, site));
}
template <class T>
void store_shared(u32 address, const T& value, FL_SITE) {
  *static_cast<T*>(
      fl_emulator::access_shared(address, sizeof(T), alignof(T), fl_emulator::Access::write, site)) = value;
}

template <class T>
T load_global(const T* from, FL_SITE) {
  fl_emulator::access_global(from, sizeof(T), alignof(T), fl_emulator::Access::read, site);
  return *from;
}
template <class T>
void store_global(T* to, const T& value, FL_SITE) {
  fl_emulator::access_global(to, sizeof(T), alignof(T), fl_emulator::Access::write, site);
  *to = value;
}
template <class T>
T atomic_add(T* to, T value, FL_SITE) {
  const T before = load_global(to, site);
  store_global<T>(to, before + value, site);
  return before;
}

using fl_emulator::prefetch_to_l2;

using fl_emulator::copy_async;
template <int Pending>
void wait_for_copies() {
  fl_emulator::wait_for_copies(Pending);
}

template <bool Transposed>
Bytes16 load_matrices(u32 row_address, FL_SITE) {
  Bytes16 words;
  fl_emulator::load_matrices(row_address, words.items, Transposed, site);
  return words;
}
inline void store_matrices(u32 row_address, const Bytes16& words, FL_SITE) {
  fl_emulator::store_matrices(row_address, words.items, false, site);
}

}  // namespace hw
