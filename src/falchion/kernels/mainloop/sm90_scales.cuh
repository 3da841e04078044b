// Block scales for the Hopper kernel's promoting loop, which multiplies each K step's fp8 results by them.
//
// Two of the producer's idle warps copy A's and B's scales into shared memory with cp.async, so the scales
// may have any strides. Each stage has a record of them at the end of shared memory, and the copies
// complete on the stage's own barrier.
#pragma once
#include "hw/async_arrive.cuh"
#include "mainloop/sm90.cuh"

namespace sm90 {

// A tile has one scale for each `Span` of its rows or columns. A span of 0 stands for no scales.
template <int Extent, int Span, int Offset>
struct TileScales {
  static constexpr int span = Span, count = Span ? Extent / greater(Span, 1) : 0, lanes = lesser(count, 32);
  static constexpr int offset = Offset, end = Offset + (4 * count + 15) / 16 * 16;
};
using RowScales = TileScales<Config::tile_m, Config::a_scale_span, 0>;
using ColumnScales = TileScales<Config::tile_n, Config::b_scale_span, RowScales::end>;

FL_DEVICE u32 scale_record(const Pipeline& pipeline) {
  return pipeline.base + Config::shared_bytes - (Config::stages - pipeline.stage) * ColumnScales::end;
}

// The kernel calls this after `run`, from which the idle warps return at once. Scales past the end of M or N
// are clamped to the last, and the array is small enough for 32-bit offsets.
template <class Scheduler, class Operand, class Array>
FL_DEVICE void load_scales(const Params& p, const Array& array) {
  constexpr bool is_a = same<Operand, OperandA>;
  constexpr int span = is_a ? RowScales::span : ColumnScales::span;
  constexpr int count = is_a ? RowScales::count : ColumnScales::count, per_lane = (count + 31) / 32;
  const int lane = hw::lane_index();
  if (hw::thread_index() / 32 != (is_a ? 2 : 3)) return;
  Pipeline pipeline = {hw::shared_base()};
  Scheduler scheduler(p);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    if (lane >= count) continue;
    int offsets[per_lane];
    FL_UNROLL
    for (int i = 0; i < per_lane; ++i) {
      Position at = work.tile;
      constexpr int half = Config::tile_n / 2;
      const int start = Operand::start(work.tile), own = (32 * i + lane) * span;
      at.row = !is_a && Config::loads_halves ? start / 2 + own % half + own / half * (p.n / 2) : start + own;
      at.row = lesser(at.row, (is_a ? p.m : p.n) - 1);
      at.column = 0;
      offsets[i] = int(address_of(array, at) - array.data);
    }
    FL_NO_UNROLL
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
      const int block = divide(step * Config::tile_k, array.blocks[Config::batch_rank + 1]).quotient;
      const int along_k = block * int(array.column_stride);
      const u32 to = scale_record(pipeline) + (is_a ? RowScales::offset : ColumnScales::offset) + 4 * lane;
      pipeline.wait_until_empty();
      FL_UNROLL
      for (int i = 0; i < per_lane; ++i)
        if (32 * i + lane < count) hw::copy_word_async(to + 128 * i, array.data + (offsets[i] + along_k));
      hw::barrier_arrive_after_copies(pipeline.full());
      pipeline.advance();
    }
  }
  hw::commit_copies();
  hw::wait_for_copies<0>();
}

// Takes the place of `Unscaled` in the promoting loop.
struct BlockScales {
  static constexpr int loading_lanes = RowScales::lanes + ColumnScales::lanes;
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
