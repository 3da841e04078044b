// Offsets into a mainloop's scales or zero points. They are few enough for 32 bits, which take half the
// instructions that `address_of` does.
#pragma once
#include "schedule/work.cuh"

template <class Array>
FL_DEVICE int block_along(const Array& array, int axis, int at) {
  if constexpr (has_blocks<Array>) return divide(at, array.blocks[axis]).quotient;
  return at;
}

template <class Array>
FL_DEVICE int row_start(const Array& array, const Position& at) {
  int offset = block_along(array, Config::batch_rank, at.row) * int(array.row_stride);
  FL_UNROLL
  for (int i = 0; i < Config::batch_rank; ++i)
    offset += block_along(array, i, at.batch[i]) * int(array.batch_strides[i]);
  return offset;
}

template <class Array>
FL_DEVICE int along_row(const Array& array, int k) {
  return block_along(array, Config::batch_rank + 1, k) * int(array.column_stride);
}
