// Multiply-accumulate instructions with operands in registers: mma.sync and dp4a.
#pragma once
#include "types.cuh"

#define FL_MMA(opcode, constraint)                                                                  \
  asm("mma.sync.aligned." opcode " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

namespace hw {

// d += a * b for 16 rows, 8 columns and 32 bytes of K, from Ampere on. A and B are f32 for TF32.
// With g = lane / 4 and t = lane % 4:
//   d[i] is row g + 8 * (i / 2), column 2 * t + i % 2;
//   a[i] is row g + 8 * (i % 2), and b[j] is column g;
//   they hold four bytes of K, from byte 4 * t + 16 * (i / 2) and 4 * t + 16 * j.
// For f64, two words make an element: a is rows g and g + 8, b is column g, and both are at k = t.
template <class A, class B, class Sum>
FL_DEVICE void mma(Sum* d, const Bytes16& a, const Vector<u32, 2>& b) {
  if constexpr (same<A, f16>) FL_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (same<A, bf16>) FL_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  if constexpr (same<A, f32>) FL_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  if constexpr (same<A, i8> && same<B, i8>) FL_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  if constexpr (same<A, i8> && same<B, u8>) FL_MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  if constexpr (same<A, u8> && same<B, i8>) FL_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  if constexpr (same<A, u8> && same<B, u8>) FL_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
  if constexpr (same<A, f64>) {
    const auto rows = bit_cast<Vector<f64, 2>>(a);
    const auto column = bit_cast<f64>(b);
#if FL_ARCH >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(rows[0]), "d"(rows[1]), "d"(column));
#else
    FL_UNROLL
    for (int half = 0; half < 2; ++half)
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(d[2 * half]), "+d"(d[2 * half + 1])
          : "d"(rows[half]), "d"(column));
#endif
  }
}

// Rounds to TF32's ten fraction bits, ties away from zero. Tensor cores would otherwise truncate.
FL_DEVICE u32 round_to_tf32(f32 value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// sum plus the dot product of four 8-bit integers of type A with four of type B.
template <class A, class B>
FL_DEVICE i32 dot4(u32 a, u32 b, i32 sum) {
#define FL_DOT4(types) asm("dp4a." types " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))
  if constexpr (same<A, i8> && same<B, i8>) FL_DOT4("s32.s32");
  if constexpr (same<A, i8> && same<B, u8>) FL_DOT4("s32.u32");
  if constexpr (same<A, u8> && same<B, i8>) FL_DOT4("u32.s32");
  if constexpr (same<A, u8> && same<B, u8>) FL_DOT4("u32.u32");
  return sum;
}

}  // namespace hw
