// A prologue on packed or blocked arrays, as a kernel of its own. A thread computes a few runs of
// neighbouring elements, and stores each as one vector. The generated struct `Pass` has `read`, which loads a
// run's inputs, and `apply`.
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

template <class Pass, class T, int Run, int Threads, int RunsPerThread>
FL_DEVICE void prologue_pass(const Params& p) {
  const u32 first = u32(own_block_index(p)) * (Threads * RunsPerThread) + hw::thread_index();
  Pass passes[RunsPerThread];
  Position places[RunsPerThread];
  hw::await_earlier_kernels();
  // All the loads come first, so that they are in flight together.
  FL_UNROLL
  for (int r = 0; r < RunsPerThread; ++r) {
    int at[Config::batch_rank + 2];
    unravel(lesser<u32>(first + r * Threads, p.runs - 1), p.extents, at);
    FL_UNROLL
    for (int i = 0; i < Config::batch_rank; ++i) places[r].batch[i] = at[i];
    places[r].row = at[Config::batch_rank], places[r].column = at[Config::batch_rank + 1] * Run;
    passes[r].read(p, places[r]);
  }
  FL_UNROLL
  for (int r = 0; r < RunsPerThread; ++r) {
    decltype(passes[r].apply(p, places[r], 0)) values[Run];
    FL_UNROLL
    for (int i = 0; i < Run; ++i) values[i] = passes[r].apply(p, places[r], i);
    constexpr int step = lesser(Run, 2);
    Vector<Vector<T, step>, Run / step> run;
    FL_UNROLL
    for (int i = 0; i < Run; i += step) run[i / step] = convert_run<T, step>(values + i);
    if (const u32 index = first + r * Threads; index < u32(p.runs))
      hw::store_global(reinterpret_cast<decltype(run)*>(p.result) + index, run);
  }
}
