// Block scales for the Hopper kernel's promoting loop, which multiplies each K step's fp8 results by them.
//
// The producer's three idle warps take turns to copy a step's scales, which may have any strides, to the
// stage's record at the end of shared memory. Their instructions delay the consumers' FMAs, which
// have no time to spare, so the usual order of scales takes few.
#pragma once
#include "hw/vote.cuh"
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

  static FL_DEVICE bool has(int i) { return 32 * i + 32 <= count || 32 * i + hw::lane_index() < count; }

  // Scales past the end of M or N are clamped to the last.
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
  // Whether a lane's scales are 32 apart, so that its loads can share one address.
  FL_DEVICE bool is_contiguous() const {
    bool holds = true;
    FL_UNROLL
    for (int i = 1; i < per_lane; ++i) holds &= places[i] == places[0] + 32 * i || !has(i);
    return holds;
  }
  template <bool IsContiguous, class Array>
  FL_DEVICE void load(const Array& array, int k) {
    const int along = along_row(array, k);
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i)
      if (has(i))
        values[i] = hw::load_global(IsContiguous ? array.data + (places[0] + along) + 32 * i
                                                 : array.data + (places[i] + along));
  }
  FL_DEVICE void store(u32 record) const {
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i)
      if (has(i)) hw::store_shared(record + offset + 4 * hw::lane_index() + 128 * i, values[i]);
  }
};
using RowScales = TileScales<OperandA, Config::tile_m, Config::a_scale_span, 0>;
using ColumnScales = TileScales<OperandB, Config::tile_n, Config::b_scale_span, RowScales::end>;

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
    RowScales rows(a, work.tile, p.m);
    ColumnScales columns(b, work.tile, p.n);
    const bool is_contiguous = !hw::ballot(!rows.is_contiguous() || !columns.is_contiguous());
    FL_NO_UNROLL
    for (; step < work.steps; step += warps) {
      const int k = (work.first_step + step) * Config::tile_k;
      if (is_contiguous)
        rows.load<true>(a, k), columns.load<true>(b, k);
      else
        rows.load<false>(a, k), columns.load<false>(b, k);
      pipeline.wait_until_empty();
      rows.store(scale_record(pipeline)), columns.store(scale_record(pipeline));
      hw::sync_warp();
      if (hw::elect_one()) hw::barrier_arrive(pipeline.full());
      pipeline.skip(warps);
    }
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
  FL_DEVICE void read(const Pipeline& pipeline, int row) {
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
