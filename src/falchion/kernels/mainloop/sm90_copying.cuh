// The Hopper kernel's producer for operands that TMA cannot load: gathered ones, and those with unaligned
// rows. The whole warpgroup copies them with cp.async, while one of its threads loads the other operand with
// TMA. Both complete on the stage's full barrier, so the consumers are those of sm90.cuh.
#pragma once
#include "hw/async_copy.cuh"
#include "mainloop/sm90.cuh"

namespace sm90 {

constexpr int copying_threads = 128;

// A TMA loader tells the stage's barrier how many `bytes` to expect, and a cp.async loader has no such count.
template <class Loader, class = void>
constexpr bool uses_tma = false;
template <class Loader>
constexpr bool uses_tma<Loader, decltype(void(&Loader::bytes))> = true;

template <class Scheduler, class LoaderA, class LoaderB>
FL_DEVICE void produce_copying(const Params& p, int warp) {
  if constexpr (uses_tma<LoaderA>)
    if (warp == 0 && hw::elect_one()) LoaderA::prefetch_maps(p.a);
  if constexpr (uses_tma<LoaderB>)
    if (warp == 0 && hw::elect_one()) LoaderB::prefetch_maps(p.b);
  Pipeline pipeline = {hw::shared_base()};
  Scheduler scheduler(p);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    LoaderA a(p.a, work);
    LoaderB b(p.b, work);
    int bytes = 0;
    if constexpr (uses_tma<LoaderA>) bytes += a.bytes;
    if constexpr (uses_tma<LoaderB>) bytes += b.bytes;
    FL_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const u32 stage = pipeline.wait_until_empty();
      if (warp == 0 && hw::elect_one()) {
        hw::barrier_arrive_expecting(pipeline.full(), bytes);
        if constexpr (uses_tma<LoaderA>) a.load_step(IntoStage{stage, pipeline.full()});
        if constexpr (uses_tma<LoaderB>) b.load_step(IntoStage{stage + b_offset, pipeline.full()});
      }
      hw::sync_warp();
      if constexpr (!uses_tma<LoaderA>) a.load_step(stage);
      if constexpr (!uses_tma<LoaderB>) b.load_step(stage + b_offset);
      hw::barrier_arrive_after_copies(pipeline.full());
      pipeline.advance();
    }
  }
  // A thread must not exit before its copies have arrived, nor a CTA before its peers' last arrivals.
  hw::commit_copies();
  hw::wait_for_copies<0>();
  if (cluster_size > 1) pipeline.drain();
}

template <class Scheduler, class LoaderA, class LoaderB, class Epilogue, class Transform = void>
FL_DEVICE void run_copying(const Params& p) {
  const int warp = hw::warp_index();
  if (warp == 0) initialise_barriers(1 + copying_threads);
  hw::sync_warp();
  if (cluster_size > 1) hw::sync_cluster();
  hw::sync_block();

  if (warp < 4) {
    if constexpr (Config::consumers > 1) hw::release_registers<producer_registers>();
    produce_copying<Scheduler, LoaderA, LoaderB>(p, warp);
  } else {
    if constexpr (Config::consumers > 1) hw::claim_registers<Config::consumer_registers>();
    consume<Scheduler, Epilogue, Transform>(p, warp - 4);
  }
}

}  // namespace sm90
