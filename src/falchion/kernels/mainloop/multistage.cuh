// The GEMM kernel of the sm80 and simt families. Every warp both loads and multiplies; `Math` supplies the
// multiply. A step is one tile of K. Loads run `stages - 1` steps ahead. Each step is read from shared memory
// into registers in slices, one slice ahead of the math.
#pragma once
#include "load/operands.cuh"

namespace multistage {

constexpr int warp_rows = Config::tile_m / Config::warps_m;
constexpr int warp_columns = Config::tile_n / Config::warps_n;
constexpr int strips = warp_rows / 16;
using Sums = Config::Sum[strips][warp_columns / 2];  // Accumulators, laid out as in epilogue/chunk.cuh.

// The epilogue's staging areas reuse the stages.
static_assert(Config::stages * stage_bytes <= Config::shared_bytes);
static_assert(Config::threads / 32 * Config::staging_bytes <= Config::shared_bytes);

// When a step issues its copies. The compiler keeps shared memory accesses in order, so a burst at the start
// would delay the reads.
constexpr int slice_for_a = Config::spreads_copies ? 2 : 1, slice_for_b = Config::spreads_copies ? 3 : 1;

FL_DEVICE u32 next_stage(u32 offset) {
  return offset == (Config::stages - 1) * stage_bytes ? 0 : offset + stage_bytes;
}

// In users' older copies of simt.cuh and sm80.cuh, `multiply` does not take the parameter block.
template <class Math, class = void>
constexpr bool takes_params = false;
template <class Math>
constexpr bool takes_params<Math, decltype(void(&Math::template multiply<Params>))> = true;

template <class Math, class LoaderA, class LoaderB>
FL_DEVICE void accumulate(const Params& p, Sums& accum, Math math, LoaderA a, LoaderB b, int row, int column,
                          int steps) {
  const u32 base = hw::shared_base();
  u32 writing = 0, reading = 0;
  const auto load_a = [&](int step) { a.load_step(base + writing, step < steps); };
  // A cp.async group is committed even when nothing is left to load, so that the waits can count groups.
  const auto load_b_and_commit = [&](int step) {
    b.load_step(base + writing + b_offset, step < steps);
    hw::commit_copies();
    writing = next_stage(writing);
  };
  // The CTA barrier makes all threads' copies visible, and shows that the previous stage is free.
  const auto wait_for_step = [] {
    hw::wait_for_copies<Config::stages - 2>();
    hw::sync_block();
  };

  FL_NO_UNROLL
  for (int step = 0; step < Config::stages - 1; ++step) load_a(step), load_b_and_commit(step);
  wait_for_step();
  auto next = math.read(base, row, column, 0);
  FL_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    FL_UNROLL
    for (int slice = 1; slice <= Math::slices; ++slice) {
      const auto current = next;
      if (slice == lesser(slice_for_a, Math::slices)) load_a(step + Config::stages - 1);
      if (slice == lesser(slice_for_b, Math::slices)) load_b_and_commit(step + Config::stages - 1);
      if (slice == Math::slices) {
        wait_for_step();
        reading = next_stage(reading);
      }
      next = math.read(base + reading, row, column, slice % Math::slices);
      if constexpr (takes_params<Math>)
        Math::multiply(accum, current, p);
      else
        Math::multiply(accum, current);
    }
  }
}

template <class Math, class Scheduler, class LoaderA, class LoaderB, class Epilogue>
FL_DEVICE void run(const Params& p) {
  const int warp = hw::warp_index();
  const int row = u32(warp) % Config::warps_m * warp_rows,
            column = u32(warp) / Config::warps_m * warp_columns;
  Scheduler scheduler(p);
  Epilogue epilogue(hw::shared_base() + warp * Config::staging_bytes, row, column);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    Sums accum = {};
    accumulate(p, accum, Math(p, work, row), LoaderA(p.a, work), LoaderB(p.b, work), row, column, work.steps);
    // The epilogue reuses the stages' shared memory, so the CTA syncs before and after it.
    hw::wait_for_copies<0>();
    hw::sync_block();
    epilogue.prepare(p, work);
    epilogue.run(p, work, accum);
    hw::sync_block();
  }
}

}  // namespace multistage
