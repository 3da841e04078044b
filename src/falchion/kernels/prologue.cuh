// A prologue on packed or blocked arrays, as a kernel of its own. A thread computes a run of
// neighbouring elements in each of a few rows, which share most of their address arithmetic. The generated
// struct `Pass` has `read`, which loads a run's inputs, and `apply`.
#pragma once
#include "epilogue/activations.cuh"
#include "hw/memory.cuh"
#include "schedule/work.cuh"

// An input's values for one run. `Repeat` neighbours share each value, as in a block of scales or a byte of
// nibbles. `IsVector` says that the values are contiguous and aligned.
template <class T, int Run, int Repeat, bool IsVector>
struct RunInput {
  using Values = Vector<T, Run / Repeat>;
  Values values;

  template <class Array>
  FL_DEVICE void read(const Array& array, const Position& at) {
    if constexpr (IsVector) {
      values = hw::load_global(reinterpret_cast<const Values*>(address_of(array, at)));
    } else {
      FL_UNROLL
      for (int i = 0; i < Run / Repeat; ++i)
        values[i] = hw::load_global(address_of(array, at.moved(0, i * Repeat)));
    }
  }
  FL_DEVICE Wide<T> operator[](int i) const { return widen(values[i / Repeat]); }
};

template <class Pass, class T, int Run, int Threads, int Rows>
FL_DEVICE void prologue_pass(const Params& p) {
  const u32 index = u32(own_block_index(p)) * Threads + hw::thread_index();
  if (index >= u32(p.threads)) return;
  int at[Config::batch_rank + 2];
  unravel(index, p.extents, at);
  Position first = {{}, at[Config::batch_rank] * Rows, at[Config::batch_rank + 1] * Run};
  FL_UNROLL
  for (int i = 0; i < Config::batch_rank; ++i) first.batch[i] = at[i];
  Pass passes[Rows];
  hw::await_earlier_kernels();
  // All the loads come first, so that they are in flight together.
  FL_UNROLL
  for (int r = 0; r < Rows; ++r) passes[r].read(p, first.moved(lesser(r, p.m - 1 - first.row), 0));
  T* to = address_of(p.result, first);
  FL_UNROLL
  for (int r = 0; r < Rows; ++r, to += p.result.row_stride) {
    decltype(passes[r].apply(p, first, 0)) values[Run];
    FL_UNROLL
    for (int i = 0; i < Run; ++i) values[i] = passes[r].apply(p, first.moved(r, 0), i);
    constexpr int step = lesser(Run, 2);
    Vector<Vector<T, step>, Run / step> run;
    FL_UNROLL
    for (int i = 0; i < Run; i += step) run[i / step] = convert_run<T, step>(values + i);
    if (first.row + r < p.m) hw::store_global(reinterpret_cast<decltype(run)*>(to), run);
  }
}
