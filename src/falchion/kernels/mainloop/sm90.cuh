// The Hopper GEMM kernel. It is persistent and warp-specialised: a CTA stays on its SM for many tiles.
//
// One thread of the first warpgroup, the producer, keeps a ring of stages full with TMA. The other
// warpgroups, the consumers, run wgmma on the stages and then the epilogue, while the producer loads their
// next tile. Cooperative consumers each own some rows of every tile. Ping-pong consumers own alternate tiles,
// so that one's epilogue overlaps the other's mainloop. For a long epilogue each of those is a team of two.
#pragma once
#include "hw/wgmma.cuh"
#include "load/matrix_tma.cuh"
#include "mainloop/sm90_pipeline.cuh"

namespace sm90 {

using Sum = Config::Sum;
constexpr int consumer_rows = Config::tile_m / consumers_per_tile;
constexpr int strips = consumer_rows / 64;  // A wgmma covers 64 rows, 16 in each warp.
constexpr bool takes_teams = true;          // An older copy of this header does not.
using Strip = Sum[Config::tile_n / 2];

// A CTA starts with the register file divided evenly among its threads, in multiples of 8.
constexpr int block_registers =
    512 / Config::resident / (Config::consumers + 1) / 8 * 8 * (Config::consumers + 1);
constexpr int producer_registers = block_registers - Config::consumers * Config::consumer_registers;

template <class Tile>
FL_DEVICE u64 descriptor(u32 address) {
  return hw::matrix_descriptor(address, Tile::box_bytes, 8 * Tile::box_width, Tile::box_width);
}

FL_DEVICE void clear(Strip (&accum)[strips]) {
  FL_UNROLL
  for (Strip& strip : accum) {
    FL_UNROLL
    for (Sum& sum : strip) sum = 0;
  }
}

// Issues one K step's wgmmas for a 64-row strip. `a` and `b` are the stage's descriptors, and `p` is for
// edits that read `p.bound`. These functions are templates because a kernel defines only the wgmma variant
// that it uses.
template <class B = Config::B>
FL_DEVICE void multiply(const Params& p, Strip& accum, int strip, u64 a, u64 b, bool accumulate) {
  using Wgmma = hw::Wgmma<Config::tile_n, Sum, Config::A, B, TileA::mn_major, TileB::mn_major>;
  FL_UNROLL
  for (int k = 0; k < Config::tile_k; k += 32 / size_of<Config::A>)
    Wgmma::multiply(accum, a + TileA::at(64 * strip, k) / 16, b + TileB::at(0, k) / 16, accumulate || k > 0);
}

// One step's wgmmas stay in flight while the next are issued, so the tensor cores never wait for this warp.
template <class B = Config::B>
FL_DEVICE void accumulate(const Params& p, Strip (&accum)[strips], Pipeline& pipeline, Turns& turns,
                          int first_row, int steps) {
  if (hw::wgmma_needs_defined_sums) clear(accum);
  int previous = 0, step = 0;
  FL_NO_UNROLL
  do {
    const u32 stage = pipeline.wait_until_full();
    const u64 a = descriptor<TileA>(stage + TileA::at(first_row, 0)), b = descriptor<TileB>(stage + b_offset);
    hw::wgmma_fence();
    FL_UNROLL
    for (int s = 0; s < strips; ++s) multiply<B>(p, accum[s], s, a, b, step > 0);
    hw::wgmma_commit();
    hw::wgmma_wait<1>();
    if (step > 0) pipeline.release(previous);
    previous = pipeline.stage;
    pipeline.advance();
  } while (++step < steps);
  turns.pass();
  hw::wgmma_wait<0>();
  FL_UNROLL
  for (int s = 0; s < strips; ++s) hw::pin_registers(accum[s]);
  pipeline.release(previous);
}

// What the promoting loop does without block scales. sm90_scales.cuh has the other case.
struct Unscaled {
  static constexpr int loaders = 0;          // Their arrivals on a stage's barrier.
  static constexpr bool reads_late = false;  // Whether `promote` still reads the stage.

  FL_DEVICE void read(const Pipeline&, const Work&, int) {}
  FL_DEVICE void promote(Strip& accum, const Strip& step_accum) const {
    FL_UNROLL
    for (int i = 0; i < Config::tile_n / 2; ++i) accum[i] += step_accum[i];
  }
};

// Tensor cores accumulate fp8 with only about 14 bits, so each step starts from zero and is then added in f32
// (promotion). That needs a wait in every step, during which the other consumer uses the tensor cores.
template <class Scales, class B = Config::B>
FL_DEVICE void accumulate_promoted(const Params& p, Strip (&accum)[strips], Pipeline& pipeline, Turns& turns,
                                   const Work& work, int first_row, int warp_row) {
  clear(accum);
  Strip step_accum;
  pipeline.wait_until_full();
  FL_NO_UNROLL
  for (int step = 0; step < work.steps; ++step) {
    const u32 stage = pipeline.address();
    const u64 a = descriptor<TileA>(stage + TileA::at(first_row, 0)), b = descriptor<TileB>(stage + b_offset);
    FL_UNROLL
    for (int s = 0; s < strips; ++s) {
      Scales scales;
      scales.read(pipeline, work, warp_row + 64 * s);
      hw::pin_registers(step_accum);
      hw::wgmma_fence();
      multiply<B>(p, step_accum, s, a, b, false);
      hw::wgmma_commit();
      if (s == strips - 1) {  // The warp is idle now, and will not be between this step and the next.
        Pipeline next = pipeline;
        if (step + 1 < work.steps) next.advance();
        next.wait_until_full();
      }
      hw::wgmma_wait<0>();
      hw::pin_registers(step_accum);
      if (s == strips - 1 && !Scales::reads_late) pipeline.release(pipeline.stage);
      scales.promote(accum[s], step_accum);
    }
    if (Scales::reads_late) hw::sync_warp(), pipeline.release(pipeline.stage);
    pipeline.advance();
  }
  turns.pass();
}

// The mainloop with a fused prologue, which converts A in registers. Each step has two halves: one is
// converted while the tensor cores multiply the other.
template <class Transform, class Parameters, class B = Config::B>
FL_DEVICE void accumulate_transformed(Strip (&all_accum)[strips], Pipeline& pipeline, const Parameters& p,
                                      const Work& work, int warp_row) {
  using Wgmma = hw::RegisterWgmma<Config::tile_n, B, TileB::mn_major>;
  Strip& accum = all_accum[0];  // This mainloop has one strip.
  clear(all_accum);
  constexpr int slices = Config::tile_k / 32;  // Slices of 16 along K in each half.
  const int row = warp_row + u32(hw::lane_index()) / 4;
  const u32 place = Transform::Pair::place_of(row);
  Position at = work.tile.moved(row, 0);
  at.column = work.first_step * Config::tile_k;
  Transform transform;
  transform.start(p, at);
  u32 a[2][slices][4];
  int previous = 0, step = 0;
  FL_NO_UNROLL
  do {
    const int k = at.column + step * Config::tile_k;
    const u32 stage = pipeline.wait_until_full();
    transform.step(p, k);
    const u64 b = hw::opaque(descriptor<TileB>(stage + b_offset));
    FL_UNROLL
    for (int part = 0; part < 2; ++part) {
      transform_slices(a[part], transform, p, stage, place, 0, k, 16 * slices * part);
      FL_UNROLL
      for (int s = 0; s < slices; ++s) hw::pin_registers(a[part][s]);
      hw::wgmma_fence();
      FL_UNROLL
      for (int s = 0; s < slices; ++s)
        Wgmma::multiply(accum, a[part][s], b + TileB::at(0, 16 * (slices * part + s)) / 16);
      hw::wgmma_commit();
      hw::wgmma_wait<1>();  // The other half's registers are free again.
      if (part == 0 && step > 0) pipeline.release(previous);
    }
    previous = pipeline.stage;
    pipeline.advance();
  } while (++step < work.steps);
  hw::wgmma_wait<0>();
  hw::pin_registers(accum);
  pipeline.release(previous);
}

// Prefetches the first K step into L2 while the previous kernel finishes. Prefetching further is slower. Only
// the first cluster that needs a tile prefetches it.
template <class Scheduler, class LoaderA, class LoaderB>
FL_DEVICE void prefetch_first_step(const Params& p) {
  Work work;
  if (Scheduler::reads_memory || !Scheduler(p).next(p.schedule, work)) return;
  if (work.tile.column < Config::tile_n * Config::cluster_n) LoaderA(p.a, work).load_step(IntoL2{});
  if (work.tile.row < Config::tile_m * Config::cluster_m) LoaderB(p.b, work).load_step(IntoL2{});
}

// One thread runs this. Swapped groups are short, so there its whole warp helps to search the offsets.
template <class Scheduler, class LoaderA, class LoaderB>
FL_DEVICE void produce(const Params& p) {
  constexpr bool whole_warp = Config::groups_split_n;
  const auto is_issuer = [] { return !whole_warp || hw::elect_one(); };
  if (is_issuer()) LoaderA::prefetch_maps(p.a), LoaderB::prefetch_maps(p.b);
  Pipeline pipeline = {hw::shared_base()};
  Scheduler scheduler(p, whole_warp);
  if (Scheduler::reads_memory) hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    if (!is_issuer()) continue;
    LoaderA a(p.a, work);
    LoaderB b(p.b, work);
    hw::await_earlier_kernels();  // Placed last, so the first load follows at once. Only one tile waits.
    FL_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const u32 stage = pipeline.wait_until_empty();
      hw::barrier_arrive_expecting(pipeline.full(), a.bytes + b.bytes);
      a.load_step(IntoStage{stage, pipeline.full()});
      b.load_step(IntoStage{stage + b_offset, pipeline.full()});
      pipeline.advance();
    }
  }
  // A CTA must not exit before its peers' last arrivals on its barriers.
  if (cluster_size > 1 && is_issuer()) pipeline.drain();
}

template <class Scheduler, class Epilogue, class Transform, class Scales = Unscaled>
FL_DEVICE void consume(const Params& p, int warp) {
  const int consumer = warp / 4;
  const int team = Config::pingpong ? consumer / consumers_per_tile : 0;
  const int first_row = (consumer - team * consumers_per_tile) * consumer_rows;
  const int warp_row = first_row + warp % 4 * 16;
  Pipeline pipeline = {hw::shuffle(hw::shared_base(), 0)};
  Turns turns(team);
  Scheduler scheduler(p);
  Epilogue epilogue(hw::shared_base() + staging_offset + warp * Config::staging_bytes, warp_row, 0);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    if (!turns.owns_next_tile()) {
      pipeline.skip(work.steps);
      continue;
    }
    epilogue.prepare(p, work);
    Strip accum[strips];
    turns.wait();
    if constexpr (!same<Transform, void>)
      accumulate_transformed<Transform>(accum, pipeline, p, work, warp_row);
    else if constexpr (Config::promotes)
      accumulate_promoted<Scales>(p, accum, pipeline, turns, work, first_row, warp_row);
    else
      accumulate(p, accum, pipeline, turns, first_row, work.steps);
    epilogue.run(p, work, accum);
    hw::sync_warp();  // Or masked stores would cost the next mainloop its uniform registers.
  }
  epilogue.drain();
}

template <class Scheduler, class LoaderA, class LoaderB, class Epilogue, class Transform = void,
          class Scales = Unscaled>
FL_DEVICE void run(const Params& p) {
  const int warp = hw::warp_index();
  if (warp == 0) {
    if constexpr (Scales::loaders > 0)  // An older copy of the pipeline's header takes no count.
      initialise_barriers(1 + Scales::loaders);
    else
      initialise_barriers();
  }
  if (warp == 2 && hw::elect_one()) prefetch_first_step<Scheduler, LoaderA, LoaderB>(p);
  hw::sync_warp();
  // Every barrier in the cluster must be initialised before any thread uses one.
  if (cluster_size > 1) hw::sync_cluster();
  hw::sync_block();

  // The producer needs few registers, and gives the rest to the consumers for their accumulators.
  if (warp < 4) {
    if constexpr (Config::consumers > 1) hw::release_registers<producer_registers>();
    if (warp == 0 && (Config::groups_split_n || hw::elect_one())) produce<Scheduler, LoaderA, LoaderB>(p);
  } else {
    if constexpr (Config::consumers > 1) hw::claim_registers<Config::consumer_registers>();
    consume<Scheduler, Epilogue, Transform, Scales>(p, warp - 4);
  }
}

}  // namespace sm90
