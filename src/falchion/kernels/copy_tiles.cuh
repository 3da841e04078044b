// The general staging copy, between any strides and types. It also transposes, as from NCHW to NHWC.
#pragma once
#include "convert.cuh"
#include "divide.cuh"
#include "grid.cuh"
#include "hw/memory.cuh"

// How a CTA covers a tile's lines in passes. Adjacent threads take adjacent runs of a line.
template <int Threads, int Lines, int Length, int Run>
struct TileWalk {
  static constexpr int lines_per_pass = Threads / (Length / Run), passes = Lines / lines_per_pass;
  const int along = u32(hw::thread_index()) % (Length / Run) * Run;
  const int first_line = u32(hw::thread_index()) / (Length / Run);

  FL_DEVICE int line(int pass) const { return first_line + pass * lines_per_pass; }
};

// The last two axes count tiles. Threads write along the last axis and, if `Transposes`, read along
// the one before, so that both sides are coalesced. Each access is a run of elements, which the host has
// found to be contiguous and aligned.
template <class From, class To, int Threads, int Rows, int Columns, bool Transposes, int ReadRun,
          int WriteRun, class P>
FL_DEVICE void copy_tiles(const P& p) {
  static_assert(Transposes || ReadRun == WriteRun);
  constexpr int rank = sizeof(p.from_strides) / sizeof(i64);
  constexpr int pitch = Columns * size_of<To> + greater(4, size_of<To>);  // Padded against bank conflicts.
  using Read = Vector<From, ReadRun>;
  using Written = Vector<To, WriteRun>;
  const TileWalk<Threads, Transposes ? Columns : Rows, Transposes ? Rows : Columns, ReadRun> read;
  const TileWalk<Threads, Rows, Columns, WriteRun> write;

  int at[rank];
  unravel(own_block_index(p), p.extents, at);
  const int rows = p.rows - (at[rank - 2] *= Rows), columns = p.columns - (at[rank - 1] *= Columns);
  const i64 read_stride = p.from_strides[rank - 2 + Transposes], write_stride = p.to_strides[rank - 2];
  const From* from = p.from + dot(at, p.from_strides) + read.first_line * read_stride +
                     read.along * p.from_strides[rank - 1 - Transposes];
  To* to =
      p.to + dot(at, p.to_strides) + write.first_line * write_stride + write.along * p.to_strides[rank - 1];
  const int read_lines = Transposes ? (read.along < rows) * columns : (read.along < columns) * rows;
  const int written_lines = (write.along < columns) * rows;
  hw::await_earlier_kernels();

  Read values[read.passes];
  FL_UNROLL
  for (int pass = 0; pass < read.passes; ++pass, from += read.lines_per_pass * read_stride)
    values[pass] =
        read.line(pass) < read_lines ? hw::load_global(reinterpret_cast<const Read*>(from)) : Read{};
  const auto in_shared = [](int row, int column) {
    return hw::shared_base() + row * pitch + column * size_of<To>;
  };
  if constexpr (Transposes) {
    FL_UNROLL
    for (int i = 0; i < read.passes * ReadRun; ++i)
      hw::store_shared(in_shared(read.along + i % ReadRun, read.line(i / ReadRun)),
                       convert<To>(values[i / ReadRun][i % ReadRun]));
    hw::sync_block();
  }
  FL_UNROLL
  for (int pass = 0; pass < write.passes; ++pass, to += write.lines_per_pass * write_stride) {
    Written run;
    FL_UNROLL
    for (int e = 0; e < WriteRun; ++e) {
      if constexpr (Transposes)
        run[e] = hw::load_shared<To>(in_shared(write.line(pass), write.along + e));
      else
        run[e] = convert<To>(values[pass][e]);
    }
    if (write.line(pass) < written_lines) hw::store_global(reinterpret_cast<Written*>(to), run);
  }
}
