// Reductions that start within a thread's two rows: short ones, whose results the epilogue computes with, and
// those whose partial results are pairs.
#pragma once
#include "epilogue/reduced_output.cuh"

// Combines a thread's elements in its upper or lower row.
template <class Reducer, class L, class T>
FL_DEVICE T reduce_row(const Fragment<T, L>& values, int half) {
  T total = values[half * L::run];
  FL_UNROLL
  for (int j = 1; j < L::count / 2; ++j)
    total = Reducer::combine(total, values[(j / L::run * 2 + half) * L::run + j % L::run]);
  return total;
}

// The four lanes that share a row all get the same bits.
template <class Reducer, class L, class T>
FL_DEVICE T across_row(T value) {
  return ReducedOutput<Reducer, L, false, true>::across_lanes(value, 1, 2);
}

// How a row's elements become a thread's partial result, and those of four lanes the row's.
template <class Reducer, class L>
struct RowSteps {
  using T = typename Reducer::Value;
  static FL_DEVICE T nothing() { return Reducer::identity(); }
  static FL_DEVICE T partial(const Fragment<T, L>& values, int half) {
    return reduce_row<Reducer, L, T>(values, half);
  }
  static FL_DEVICE T total(T partial) { return across_row<Reducer, L>(partial); }
};

// The four lanes first agree on the maximum, so that each element takes one exponential.
template <class Element, bool Shifted, class L>
struct RowSteps<LogSumExpOf<Element, Shifted>, L> {
  using T = Exponential<Element, Shifted>;
  static FL_DEVICE Element nothing() { return MaxOf<Element>::identity(); }
  static FL_DEVICE T partial(Fragment<Element, L> values, int half) {
    const Element top = across_row<MaxOf<Element>, L>(reduce_row<MaxOf<Element>, L, Element>(values, half));
    const Element shift = top - top == 0 ? top : 0;
    FL_UNROLL
    for (int i = 0; i < L::count; ++i) values[i] = exp_of_gap(values[i] - shift);
    return {top, reduce_row<SumOf<Element>, L, Element>(values, half)};
  }
  static FL_DEVICE T total(T partial) { return {partial.shift, across_row<SumOf<Element>, L>(partial.sum)}; }
};

// Reduces the chunks that it is given along their rows. `Element` is the type of a fragment's values.
template <class Reducer, class L, class Element>
struct RowReduction {
  using T = typename Reducer::Value;
  using Steps = RowSteps<Reducer, L>;
  T rows[2] = {Reducer::identity(), Reducer::identity()};

  FL_DEVICE void add(const Chunk& chunk, Fragment<Element, L> values, bool is_first) {
    const Chunk view = L::view(chunk);
    if (view.columns_left < L::columns) {
      FL_UNROLL
      for (int i = 0; i < L::count; ++i)
        values[i] = L::column(i) < view.columns_left ? values[i] : Steps::nothing();
    }
    FL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const T own = Steps::partial(values, half);
      rows[half] = is_first ? own : Reducer::combine(rows[half], own);
    }
  }

  FL_DEVICE T total(int half) const { return Steps::total(rows[half]); }
  template <class Result>
  FL_DEVICE void finish(Result (&results)[2]) const {
    FL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (same<T, Result>)
        results[half] = total(half);
      else
        results[half] = finished(total(half));
    }
  }
};

// As ReducedOutput, for argmax, argmin and logsumexp.
template <class Reducer, class L, bool OverRows, bool OverColumns>
struct PairReducedOutput : ReducedOutput<Reducer, L, OverRows, OverColumns> {
  using T = typename Reducer::Value;

  template <class Array, class Element>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Element, L>& values) const {
    const Chunk view = L::view(chunk);
    if constexpr (OverColumns) {
      RowReduction<Reducer, L, Element> own;
      own.add(chunk, values, true);
      FL_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (OverRows && L::row(half * L::run) >= view.rows_left) own.rows[half] = Reducer::identity();
        if (chunk.is_vacant) own.rows[half] = {};
      }
      if constexpr (OverRows)
        this->store_rows(array, view, own.rows);
      else
        this->store_totals(array, view, {own.total(0), own.total(1)});
    } else {
      Fragment<T, L> partials;
      FL_UNROLL
      for (int i = 0; i < L::count; ++i) {
        if constexpr (same<T, Element>)
          partials[i] = values[i];
        else
          partials[i] = {values[i], Element(!chunk.is_vacant)};
        if (!OverRows) this->store(array, view, L::row(i), L::column(i), partials[i]);
      }
      if constexpr (OverRows) ReducedOutput<Reducer, L, true, false>::write(array, chunk, partials);
    }
  }
};
