// The epilogue for folded columns: N is `p.fold.runs` runs of `p.fold.width`, such as attention heads. Its
// arrays have the runs as their last batch axis, so that they are still strided.
//
// With `Config::halves` of 2, each element has two accumulators, `Config::half_distance` columns apart in the
// same thread. A short reduction is over one run, whose `Config::run_chunks` chunks are all in one warp.
#pragma once
#include "epilogue/epilogue.cuh"
#include "epilogue/row_reductions.cuh"

// Chunk `i` of the run that starts with `first`.
FL_DEVICE Chunk chunk_of_run(Chunk first, int i) {
  first.corner.column += i * Config::chunk_columns;
  first.columns_left -= i * Config::chunk_columns;
  first.number += i;
  return first;
}

// A short reduction reads its inputs ahead of the pipeline that `fetch` runs, and so without shared memory.
template <class Input, class Array>
FL_DEVICE auto read_now(const Array& array, const Chunk& chunk) {
  Input input;
  input.fetch(array, chunk);
  return input.read(array, chunk);
}

// Aligned rows, read in the runs that a thread holds.
template <class T, class L>
struct RunInput : DirectInput<T, L> {
  template <class Array>
  FL_DEVICE Fragment<Wide<T>, L> read(const Array& array, const Chunk& chunk) const {
    const Chunk view = L::view(chunk);
    if (view.rows_left < 16 || view.columns_left < L::columns) return DirectInput<T, L>::read(array, chunk);
    const T* first = address_of(array, view.corner.moved(L::row(0), L::column(0)));
    Fragment<Wide<T>, L> values;
    FL_UNROLL
    for (int i = 0; i < L::count; i += L::run) {
      const T* from = first + i / L::run % 2 * 8 * array.row_stride + i / (2 * L::run) * 4 * L::run;
      const auto run = hw::load_global(reinterpret_cast<const Vector<T, L::run>*>(from));
      FL_UNROLL
      for (int e = 0; e < L::run; ++e) values[i + e] = widen(run[e]);
    }
    return values;
  }
};

// A value that is the same all along its run.
template <class T, class L>
struct PerRunOutput {
  template <class Array, class Value>
  FL_DEVICE void write(const Array& array, const Chunk& chunk, const Fragment<Value, L>& values) const {
    if (chunk.corner.column > 0 || hw::lane_index() % 4 > 0) return;
    FL_UNROLL
    for (int i = 0; i <= L::run; i += L::run)
      if (L::holds(chunk, i))
        hw::store_global(address_of(array, chunk.corner.moved(L::row(i), 0)), convert<T>(values[i]));
  }
};

template <class Fusion, int Strips, int StripPitch, int Columns>
struct FoldedEpilogue : WarpEpilogue<Fusion, Strips, StripPitch, Columns> {
  using Base = WarpEpilogue<Fusion, Strips, StripPitch, Columns>;
  using Base::Base;
  using Base::fusion;
  static constexpr int per_strip = Base::per_strip / Config::halves, chunks = Strips * per_strip;

  // A run starts every `pitch` columns, which is its width unless a run has the tiles to itself.
  FL_DEVICE Chunk chunk(const Params& p, const Work& work, int i) const {
    Position corner = work.tile.moved(this->row + i / per_strip * StripPitch, this->column);
    const Division run =
        divide(u32(corner.column) / Config::halves + i % per_strip * Config::chunk_columns, p.fold.pitch);
    corner.batch[Config::batch_rank - 1] = run.quotient;
    corner.column = run.remainder;
    const int columns_left = run.quotient < p.fold.runs ? p.fold.width - run.remainder : 0;
    return {corner, row_end(p, work) - corner.row, columns_left, this->staging, i, work.group.is_vacant};
  }

  FL_DEVICE void prepare(const Params& p, const Work& work) {
    if (work.is_partial) return;
    FL_UNROLL
    for (int i = 1; i < chunks; ++i) fusion.prefetch(p, chunk(p, work, i));
    fusion.fetch(p, chunk(p, work, 0));
  }

  FL_DEVICE void run(const Params& p, const Work& work, const typename Base::Sums& accum) {
    if (work.is_partial) return this->store_partial(p, work, accum);
    typename Fusion::Reduced reduced;
    FL_UNROLL
    for (int i = 0; i < chunks; ++i) {
      const int first = i % per_strip * Config::chunk_columns;
      const int skipped = (Config::halves - 1) * (first - first % Config::half_distance);  // Second halves.
      const Config::Sum* own = accum[i / per_strip] + (first + skipped) / 2;
      if (i % Config::run_chunks == 0) reduced = fusion.reduce(p, chunk(p, work, i), own);
      const auto inputs = fusion.read(p, chunk(p, work, i));
      if (i + 1 < chunks) fusion.fetch(p, chunk(p, work, i + 1));
      fusion.apply(p, chunk(p, work, i), own, inputs, reduced);
    }
  }
};
