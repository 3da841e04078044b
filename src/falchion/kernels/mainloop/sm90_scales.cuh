// Block scales for the Hopper kernel's promoting loop, which multiplies each K step's fp8 results by them.
//
// The producer's three idle warps take turns to copy a step's scales, which may have any strides, to the
// stage's record at the end of shared memory. Each of their loads and stores delays the tensor cores, so A's
// scales go as vectors where they can.
#pragma once
#include "load/blocks.cuh"
#include "mainloop/sm90.cuh"

namespace sm90 {

// A tile has one scale for each `Span` of its rows or columns. A span of 0 stands for no scales. An object is
// a lane's share of copying them.
template <class Operand, int Extent, int Span, int Offset>
struct TileScales {
  static constexpr int span = Span, count = Span ? Extent / greater(Span, 1) : 0,
                       per_lane = (count + 31) / 32;
  static constexpr int offset = Offset, end = Offset + (4 * count + 15) / 16 * 16;
  int places[greater(1, per_lane)];
  f32 values[greater(1, per_lane)];

  // Scales past the end of M or N are clamped to the last. The array is small enough for 32-bit offsets.
  template <class Array>
  FL_DEVICE TileScales(const Array& array, Position at, int extent) {
    const int start = Operand::start(at);
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i) {
      const int own = lesser(32 * i + hw::lane_index(), count - 1) * span, half = Extent / 2;
      const bool has_halves = same<Operand, OperandB> && Config::loads_halves;
      at.row =
          lesser(has_halves ? start / 2 + own % half + own / half * (extent / 2) : start + own, extent - 1);
      places[i] = row_start(array, at);
    }
  }
  template <class Array>
  FL_DEVICE void load(const Array& array, int k) {
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i)
      values[i] = hw::load_global(array.data + (places[i] + along_row(array, k)));
  }
  FL_DEVICE void store(u32 record) const {
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i)
      if (const int own = 32 * i + hw::lane_index(); own < count)
        hw::store_shared(record + offset + 4 * own, values[i]);
  }
};
using RowScales = TileScales<OperandA, Config::tile_m, Config::a_scale_span, 0>;
using ColumnScales = TileScales<OperandB, Config::tile_n, Config::b_scale_span, RowScales::end + 16>;

// A group's tile may start inside a vector of scales. A record then starts with that vector, and has one
// more.
constexpr bool rows_start_anywhere = Config::groups_split_m && RowScales::span == 1;
FL_DEVICE int skipped_rows(const Work& work) { return rows_start_anywhere ? work.tile.row & 3 : 0; }

// Takes the place of `RowScales` if they are contiguous, aligned and in bounds.
struct RowVectors {
  static constexpr int count = Config::tile_m / 4 + rows_start_anywhere, per_lane = (count + 31) / 32;
  const f32* first;
  Bytes16 vectors[per_lane];

  template <class Array>
  FL_DEVICE RowVectors(const Array& array, const Position& at) : first(array.data + row_start(array, at)) {}
  template <class Array>
  FL_DEVICE bool suit(const Array& array, int rows_left) const {
    const bool is_contiguous = array.row_stride == 1 && array.blocks[Config::batch_rank].value == 1;
    const bool is_aligned = u64(first) % 16 == 0 && array.column_stride % 4 == 0;
    return RowScales::span == 1 && is_contiguous && is_aligned && 4 * count <= rows_left;
  }
  static FL_DEVICE bool has(int i) { return 32 * i + 32 <= count || 32 * i + hw::lane_index() < count; }

  template <class Array>
  FL_DEVICE void load(const Array& array, int k) {
    const Bytes16* from = reinterpret_cast<const Bytes16*>(first + along_row(array, k)) + hw::lane_index();
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i)
      if (has(i)) vectors[i] = hw::load_global(from + 32 * i);
  }
  FL_DEVICE void store(u32 record) const {
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i)
      if (has(i)) hw::store_shared(record + 16 * hw::lane_index() + 512 * i, vectors[i]);
  }
};

FL_DEVICE u32 scale_record(const Pipeline& pipeline) {
  return pipeline.base + Config::shared_bytes - (Config::stages - pipeline.stage) * ColumnScales::end;
}

// The kernel calls this after `run`, from which the idle warps return at once.
template <class Scheduler, class A, class B>
FL_DEVICE void load_scales(const Params& p, const A& a, const B& b) {
  // With more warps than stages, one could wait two phases early, which the parity bit cannot tell.
  constexpr int warps = lesser(3, Config::stages);
  hw::sync_warp();
  int step = hw::warp_index() - 1;  // Its next one, counted from the start of the tile.
  if (step < 0 || step >= warps) return;
  Pipeline pipeline = {hw::shared_base(), step};
  Scheduler scheduler(p, /* whole_warp */ Config::groups_split_n);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work); step -= work.steps) {
    ColumnScales columns(b, work.tile, p.n);
    const auto copy_steps = [&](auto rows, int skipped) {
      FL_NO_UNROLL
      for (; step < work.steps; step += warps) {
        const int k = (work.first_step + step) * Config::tile_k;
        rows.load(a, k), columns.load(b, k);
        pipeline.wait_until_empty();
        rows.store(scale_record(pipeline) + 4 * skipped), columns.store(scale_record(pipeline));
        hw::sync_warp();
        if (hw::elect_one()) hw::barrier_arrive(pipeline.full());
        pipeline.skip(warps);
      }
    };
    const Position first = work.tile.moved(-skipped_rows(work), 0);
    if (const RowVectors vectors(a, first); vectors.suit(a, p.m - first.row))
      copy_steps(vectors, 0);
    else
      copy_steps(RowScales(a, work.tile, p.m), skipped_rows(work));
  }
}

// Takes the place of `Unscaled` in the promoting loop.
struct BlockScales {
  static constexpr int loaders = 1;
  // A scale for each column would take too many registers, so those are read as they are needed.
  static constexpr bool reads_late = ColumnScales::span == 1;
  u32 record;
  f32 rows[2], columns[reads_late ? 1 : greater(1, ColumnScales::count)];

  // `row` is the first of the warp's 16.
  FL_DEVICE void read(const Pipeline& pipeline, const Work& work, int row) {
    row += skipped_rows(work);
    record = scale_record(pipeline);
    FL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 own = RowScales::span == 1 ? row + u32(hw::lane_index()) / 4 + 8 * half
                                           : u32(row) / greater(RowScales::span, 1);
      rows[half] = RowScales::span ? hw::load_shared<f32>(record + RowScales::offset + 4 * own) : 1;
    }
    FL_UNROLL
    for (int i = 0; i < (reads_late ? 0 : ColumnScales::count); ++i)
      columns[i] = hw::load_shared<f32>(record + ColumnScales::offset + 4 * i);
  }

  FL_DEVICE void promote(Strip& accum, const Strip& step_accum) const {
    FL_UNROLL
    for (int block = 0; block < Config::tile_n / 8; ++block) {
      Vector<f32, 2> pair = {1, 1};
      if constexpr (reads_late)
        pair = hw::load_shared<Vector<f32, 2>>(record + ColumnScales::offset + hw::lane_index() % 4 * 8 +
                                               32 * block);
      else if constexpr (ColumnScales::span > 0)
        pair[0] = pair[1] = columns[8 * block / greater(ColumnScales::span, 1)];
      FL_UNROLL
      for (int i = 4 * block; i < 4 * block + 4; ++i)
        accum[i] = fmaf(step_accum[i], rows[i / 2 % 2] * pair[i % 2], accum[i]);
    }
  }
};

}  // namespace sm90
