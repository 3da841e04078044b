// Reductions that start within a thread's two rows: short ones, whose results the epilogue computes with, and
// those whose partial results are pairs.
#pragma once
#include "epilogue/math.cuh"
#include "epilogue/reduced_output.cuh"

// Reduces the chunks that it is given along their rows. `Element` is the type of a fragment's values.
template <class Reducer, class L, class Element>
struct RowReduction {
  using T = typename Reducer::Value;
  static constexpr bool is_logsumexp = !same<T, Element>;
  T rows[2] = {Reducer::identity(), Reducer::identity()};

  static FL_DEVICE Element nothing() {
    if constexpr (is_logsumexp)
      return Reducer::identity().shift;
    else
      return Reducer::identity();
  }
  static FL_DEVICE int in_row(int half, int j) { return (j / L::run * 2 + half) * L::run + j % L::run; }

  static FL_DEVICE T of_row(const Fragment<Element, L>& values, int half) {
    Element first = values[in_row(half, 0)];
    FL_UNROLL
    for (int j = 1; j < L::count / 2; ++j) {
      if constexpr (is_logsumexp)
        first = math::maximum(first, values[in_row(half, j)]);
      else
        first = Reducer::combine(first, values[in_row(half, j)]);
    }
    if constexpr (is_logsumexp) {  // With the maximum known, each element takes one exponential.
      first = ReducedOutput<MaxOf<Element>, L, false, true>::across_lanes(first, 1, 2);
      const Element shift = first - first == 0 ? first : 0;
      Element sum = 0;
      FL_UNROLL
      for (int j = 0; j < L::count / 2; ++j) sum += exp_of_gap(values[in_row(half, j)] - shift);
      return {first, sum};
    } else {
      return first;
    }
  }

  FL_DEVICE void add(const Chunk& chunk, Fragment<Element, L> values, bool is_first) {
    const Chunk view = L::view(chunk);
    if (view.columns_left < L::columns) {
      FL_UNROLL
      for (int i = 0; i < L::count; ++i) values[i] = L::column(i) < view.columns_left ? values[i] : nothing();
    }
    FL_UNROLL
    for (int half = 0; half < 2; ++half)
      rows[half] = is_first ? of_row(values, half) : Reducer::combine(rows[half], of_row(values, half));
  }

  // The four lanes that share a row all get the same bits. For logsumexp they have one shift already.
  FL_DEVICE T total(int half) const {
    if constexpr (is_logsumexp)
      return {rows[half].shift,
              ReducedOutput<SumOf<Element>, L, false, true>::across_lanes(rows[half].sum, 1, 2)};
    else
      return ReducedOutput<Reducer, L, false, true>::across_lanes(rows[half], 1, 2);
  }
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
