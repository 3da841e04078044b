// The mma.sync shapes of Volta and Turing. Later GPUs run them too.
#pragma once
#include "types.cuh"

namespace hw {

// Turing: d += a * b for 8 columns and 16 bytes of K, in the layout of hw::mma. f16 has 16 rows, and so takes
// d[0] to d[3], a[0] and a[1]. 8-bit integers have 8 rows, and take d[0], d[1] and a[0].
template <class A, class B, class Sum>
FL_DEVICE void mma_turing(Sum* d, const u32* a, u32 b) {
#define FL_MMA_TURING(types)                                                               \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(d[0]), "+r"(d[1])                                                             \
      : "r"(a[0]), "r"(b))
  if constexpr (same<A, f16>)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
  if constexpr (same<A, i8> && same<B, i8>) FL_MMA_TURING("s8.s8");
  if constexpr (same<A, i8> && same<B, u8>) FL_MMA_TURING("s8.u8");
  if constexpr (same<A, u8> && same<B, i8>) FL_MMA_TURING("u8.s8");
  if constexpr (same<A, u8> && same<B, u8>) FL_MMA_TURING("u8.u8");
}

// Volta: four independent f16 products of 8 rows, 8 columns and 4 of K. Each belongs to a quad pair, the
// eight lanes with one value of lane / 4 % 4. With h = lane / 16 and t = lane % 4:
//   d[i] is row 4 * h + (i & 2) + (t & 1), column (i & 5) + (t & 2);
//   a K-major operand holds all K of row or column 4 * h + t;
//   an MN-major one holds rows or columns 4 * h to 4 * h + 3, at k = t.
template <bool AIsMnMajor, bool BIsMnMajor>
FL_DEVICE void mma_volta(f32* d, const Vector<u32, 2>& a, const Vector<u32, 2>& b) {
#define FL_MMA_VOLTA(layouts)                                                                          \
  asm("mma.sync.aligned.m8n8k4." layouts                                                               \
      ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, "                      \
      "{%0, %1, %2, %3, %4, %5, %6, %7};"                                                              \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]) \
      : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))
  if constexpr (!AIsMnMajor && !BIsMnMajor) FL_MMA_VOLTA("row.col");
  if constexpr (!AIsMnMajor && BIsMnMajor) FL_MMA_VOLTA("row.row");
  if constexpr (AIsMnMajor && !BIsMnMajor) FL_MMA_VOLTA("col.col");
  if constexpr (AIsMnMajor && BIsMnMajor) FL_MMA_VOLTA("col.row");
}

}  // namespace hw
