// Lays many launches of one kernel end to end in one grid. Their parameter blocks are the entries of a table
// in global memory, and `listed::Params` says where that is. The kernel itself is unchanged.
#pragma once
#include "grid.cuh"
#include "hw/memory.cuh"

FL_DEVICE const Params& own_entry(const listed::Params& list) {
  hw::await_earlier_kernels();
  int low = 0, high = list.entries;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (hw::load_global(list.first_blocks + middle) <= hw::block_index())
      low = middle;
    else
      high = middle;
  }
  const Params& entry = reinterpret_cast<const Params*>(list.table)[low];
  if (hw::thread_index() == 0) listed::acquire_maps(reinterpret_cast<const u8*>(&entry));
  hw::sync_block();
  return entry;
}

#define FL_LISTED_KERNEL(name, threads, resident)                    \
  FL_DEVICE void name##_entry(const Params& p);                      \
  namespace listed {                                                 \
  FL_KERNEL(name, threads, resident) { name##_entry(own_entry(p)); } \
  }                                                                  \
  FL_DEVICE void name##_entry(const Params& p)
