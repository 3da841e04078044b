// Memory-bound kernels for `fl.gathered` operands.
#pragma once
#include "convert.cuh"
#include "divide.cuh"
#include "hw/thread.cuh"
#include "row_index.cuh"

// The staging copy of an operand that no loader can gather. Any strides and types, element by element.
template <class From, class To, int Axis, int Threads, class P>
FL_DEVICE void gather(const P& p) {
  const i64 element = i64(hw::block_index()) * Threads + hw::thread_index();
  const int at[2] = {int(element / p.columns), int(element % p.columns)};
  hw::await_earlier_kernels();
  if (element >= p.elements) return;
  const auto row = load_index(p.index, at[Axis]);
  From value = {};
  if (is_stored(p.index, row))
    value = hw::load_global(p.from + row * p.from_strides[Axis] + at[1 - Axis] * p.from_strides[1 - Axis]);
  hw::store_global(p.to + dot(at, p.to_strides), convert<To>(value));
}

// A grouped GEMM with one row of A and a few gathered rows of B in each group: a weighted sum of those rows.
// A thread adds up `Run` columns of one group, in order, with several rows' loads in flight.
template <class T, class Sum, class Out, int Run, int Threads, class P>
FL_DEVICE void sum_rows(const P& p) {
  constexpr int at_once = 8;
  const u32 item = u32(hw::block_index()) * Threads + hw::thread_index();
  hw::await_earlier_kernels();
  if (item >= u32(p.items)) return;
  const auto [group, run] = divide(item, p.runs);
  const auto offset = [&](int g) {
    const i64 given = g < 0 ? 0 : hw::load_global(p.offsets + g * p.offsets_stride);
    return int(greater<i64>(0, lesser<i64>(given, p.index.count)));
  };
  const int begin = offset(group - 1), end = offset(group);
  const T* from = p.from + run * p.from_strides[1];

  Sum sums[Run] = {};
  for (int first = begin; first < end; first += at_once) {
    decltype(load_index(p.index, 0)) rows[at_once];
    T weights[at_once] = {};
    Vector<T, Run> values[at_once] = {};
    FL_UNROLL
    for (int i = 0; i < at_once; ++i) rows[i] = load_index(p.index, first + i, first + i < end);
    FL_UNROLL
    for (int i = 0; i < at_once; ++i) {
      if (first + i < end) weights[i] = hw::load_global(p.weights + (first + i) * p.weights_stride);
      if (is_stored(p.index, rows[i]))
        values[i] =
            hw::load_global(reinterpret_cast<const Vector<T, Run>*>(from + rows[i] * p.from_strides[0]));
    }
    FL_UNROLL
    for (int i = 0; i < at_once; ++i) {
      FL_UNROLL
      for (int e = 0; e < Run; ++e) sums[e] += widen(weights[i]) * widen(values[i][e]);
    }
  }
  Out* to = p.to + group * p.to_strides[0] + run * p.to_strides[1];
  hw::store_global(reinterpret_cast<Vector<Out, Run>*>(to), convert_run<Out, Run>(sums));
}
