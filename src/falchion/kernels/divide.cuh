// Fast division by a number that the host knows. The GPU has no integer divider, and a true division would
// stall the tensor cores between tiles.
#pragma once
#include "types.cuh"

struct Division {
  int quotient, remainder;
};

// For a dividend from 0 to 2^31 - 1. `by` is made by `divisor` in codegen/params.py.
template <class Divisor>
FL_DEVICE Division divide(int dividend, const Divisor& by) {
  const int quotient = int(u64(u32(dividend)) * by.multiplier >> by.shift);
  return {quotient, dividend - quotient * by.value};
}

// The coordinates of element number `index`, in C order.
template <class Divisor, int Rank>
FL_DEVICE void unravel(int index, const Divisor (&extents)[Rank], int (&coordinates)[Rank]) {
  FL_UNROLL
  for (int axis = Rank - 1; axis > 0; --axis) {
    const Division split = divide(index, extents[axis]);
    coordinates[axis] = split.remainder;
    index = split.quotient;
  }
  coordinates[0] = index;
}

template <int Rank>
FL_DEVICE i64 dot(const int (&coordinates)[Rank], const i64 (&strides)[Rank]) {
  i64 offset = 0;
  FL_UNROLL
  for (int axis = 0; axis < Rank; ++axis) offset += coordinates[axis] * strides[axis];
  return offset;
}
