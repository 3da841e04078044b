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
// A warp adds up `32 * Runs` runs of `Run` columns of one group, in order. Each lane loads one row's number
// and weight for the whole warp, which leaves few instructions beside the loads.
template <class T, class Sum, class Out, int Run, int Runs, int AtOnce, int Threads, class P>
FL_DEVICE void sum_rows(const P& p) {
  const u32 item = u32(hw::block_index()) * (Threads / 32) + hw::warp_index();
  hw::await_earlier_kernels();
  if (item >= u32(p.items)) return;
  const auto [group, part] = divide(item, p.parts);
  const auto offset = [&](int g) {
    const i64 given = g < 0 ? 0 : hw::load_global(p.offsets + g * p.offsets_stride);
    return int(greater<i64>(0, lesser<i64>(given, p.index.count)));
  };
  const int begin = offset(group - 1), end = offset(group), lane = hw::lane_index();
  const int run = part * 32 * Runs + lane;
  const i64 run_stride = Run > 1 ? Run : p.from_strides[1];
  const T* from = p.from + run * run_stride;

  Sum sums[Runs][Run] = {};
  FL_NO_UNROLL
  for (int first = begin, count; (count = lesser(32, end - first)) > 0; first += count) {
    const auto given = load_index(p.index, first + lane, lane < count);
    const int own_row = is_stored(p.index, given) ? int(given) : -1;
    const Sum own_weight =
        widen(lane < count ? hw::load_global(p.weights + (first + lane) * p.weights_stride) : T{});
    FL_NO_UNROLL
    for (int at = 0; at < count; at += AtOnce) {
      Vector<T, Run> values[AtOnce][Runs] = {};
      FL_UNROLL
      for (int i = 0; i < AtOnce; ++i) {
        const int row = hw::shuffle(own_row, at + i);
        FL_UNROLL
        for (int r = 0; r < Runs; ++r) {
          const T* source = from + row * p.from_strides[0] + 32 * r * run_stride;
          if (row >= 0 && run + 32 * r < p.runs)
            values[i][r] = hw::load_global(reinterpret_cast<const Vector<T, Run>*>(source));
        }
      }
      FL_UNROLL
      for (int i = 0; i < AtOnce; ++i) {
        const Sum weight = hw::shuffle(own_weight, at + i);
        FL_UNROLL
        for (int e = 0; e < Runs * Run; ++e)
          sums[e / Run][e % Run] += weight * widen(values[i][e / Run][e % Run]);
      }
    }
  }
  FL_UNROLL
  for (int r = 0; r < Runs; ++r) {
    Out* to = p.to + group * p.to_strides[0] + (run + 32 * r) * p.to_strides[1];
    if (run + 32 * r < p.runs)
      hw::store_global(reinterpret_cast<Vector<Out, Run>*>(to), convert_run<Out, Run>(sums[r]));
  }
}
