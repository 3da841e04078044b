// Concatenates many launches of one kernel into one grid. The kernel itself is unchanged. Their parameter
// blocks form a table, which `listed::Params` holds or, if it is too long, points to.
#pragma once
#include "grid.cuh"
#include "hw/memory.cuh"

#ifdef FL_TABLE_IN_PARAMETERS
FL_DEVICE const Params& own_entry(const listed::Params& list) {
  int started = 0;
  FL_UNROLL
  for (const int first : list.first_blocks) started += first <= hw::block_index();
  return list.entries[started - 1];
}
#else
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
#endif

#define FL_LISTED_KERNEL(name, threads, resident)                    \
  FL_DEVICE void name##_entry(const Params& p);                      \
  namespace listed {                                                 \
  FL_KERNEL(name, threads, resident) { name##_entry(own_entry(p)); } \
  }                                                                  \
  FL_DEVICE void name##_entry(const Params& p)
