// Loads, stores and copies by threads. Shared memory addresses are 32-bit integers.
#pragma once
#include "types.cuh"

namespace hw {

// The CTA's dynamic shared memory, aligned for the widest swizzle.
FL_DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

// Emits no instruction, but stops the compiler from reassociating the expression that made `value`.
FL_DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}
FL_DEVICE u64 opaque(u64 value) {
  asm("" : "+l"(value));
  return value;
}

template <class T>
FL_DEVICE T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}
template <class T>
FL_DEVICE void store_shared(u32 address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Plain accesses, named so that the emulator can check them.
template <class T>
FL_DEVICE T load_global(const T* from) {
  return *from;
}
template <class T>
FL_DEVICE void store_global(T* to, const T& value) {
  *to = value;
}
template <class T>
FL_DEVICE T atomic_add(T* to, T value) {
  return atomicAdd(to, value);
}

FL_DEVICE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// cp.async: fills 16 aligned bytes of shared memory, the first `bytes` from `from` and the rest with zeros.
// Before Ampere the copy is synchronous.
FL_DEVICE void copy_async(u32 to, const void* from, int bytes) {
#if FL_ARCH >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
#else
  store_shared(to, bytes == 16 ? *static_cast<const Bytes16*>(from) : Bytes16{});
  FL_NO_UNROLL
  for (int i = 0; i < bytes % 16; ++i) store_shared(to + i, static_cast<const u8*>(from)[i]);
#endif
}
FL_DEVICE void commit_copies() {
#if FL_ARCH >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
FL_DEVICE void wait_for_copies() {
#if FL_ARCH >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// ldmatrix: a warp loads four 8x8 matrices of 16-bit elements. Lane l addresses row l % 8 of matrix l / 8.
// Its word i holds elements 2 * (l % 4) and the next of row l / 4 of matrix i.
template <bool Transposed>
FL_DEVICE Bytes16 load_matrices(u32 row_address) {
  Bytes16 words;
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row_address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row_address)
                 : "memory");
  return words;
}
// stmatrix, from Hopper on.
FL_DEVICE void store_matrices(u32 row_address, const Bytes16& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace hw
