// The index of an `fl.gathered` operand: `count` row numbers, into a matrix of `extent` rows.
#pragma once
#include "hw/memory.cuh"

// Entry `i`, or -1 unless it is `wanted`.
template <class Index>
FL_DEVICE auto load_index(const Index& index, int i, bool wanted = true) {
  return wanted ? hw::load_global(index.data + i * index.stride) : -1;
}

// Any other row reads as zeros.
template <class Index, class Row>
FL_DEVICE bool is_stored(const Index& index, Row row) {
  return size_of<Row> == 4 ? u32(row) < u32(index.extent) : u64(row) < u64(index.extent);
}
