// The Hopper kernel. A block stays on its multiprocessor and works through many tiles.
//
// One thread of the first warpgroup, the producer, keeps a ring of stages full with TMA. The other
// warpgroups, the consumers, multiply from the ring with wgmma and run the epilogue, while the producer is
// already loading their next tile. Cooperative consumers each own some rows of every tile. Ping-pong
// consumers own every other tile, so that one's epilogue hides behind the other's multiplies.
#pragma once
#include "hw/wgmma.cuh"
#include "load/matrix_tma.cuh"
#include "mainloop/sm90_pipeline.cuh"

namespace sm90 {

using Sum = Config::Sum;
constexpr int consumer_rows = Config::tile_m / consumers_per_tile;
constexpr int strips = consumer_rows / 64;  // A wgmma covers 64 rows, 16 in each warp.
using Strip = Sum[Config::tile_n / 2];

// A block starts with the register file dealt out evenly, in multiples of 8 to a thread.
constexpr int block_registers = 512 / (Config::consumers + 1) / 8 * 8 * (Config::consumers + 1);
constexpr int producer_registers = block_registers - Config::consumers * Config::consumer_registers;

template <class Tile>
FL_DEVICE u64 descriptor(u32 address) {
  return hw::matrix_descriptor(address, Tile::box_bytes, 8 * Tile::box_width, Tile::box_width);
}

FL_DEVICE void clear(Strip (&sums)[strips]) {
  FL_UNROLL
  for (Strip& strip : sums) {
    FL_UNROLL
    for (Sum& sum : strip) sum = 0;
  }
}

// Starts one step's multiplies for a strip. `a` and `b` describe the stage.
// These functions are templates because a kernel has only the wgmma variant that it uses.
template <class B = Config::B>
FL_DEVICE void multiply(const Params& p, Strip& sums, int strip, u64 a, u64 b, bool accumulate) {
  using Wgmma = hw::Wgmma<Config::tile_n, Sum, Config::A, B, TileA::mn_major, TileB::mn_major>;
  FL_UNROLL
  for (int k = 0; k < Config::tile_k; k += 32 / size_of<Config::A>)
    Wgmma::multiply(sums, a + TileA::at(64 * strip, k) / 16, b + TileB::at(0, k) / 16, accumulate || k > 0);
}

// One step stays in flight while the next is issued, so the tensor cores never wait for this warp.
template <class B = Config::B>
FL_DEVICE void accumulate(const Params& p, Strip (&sums)[strips], Pipeline& pipeline, Turns& turns,
                          int first_row, int steps) {
  if (hw::wgmma_needs_defined_sums) clear(sums);
  int previous = 0, step = 0;
  FL_NO_UNROLL
  do {
    const u32 stage = pipeline.wait_until_full();
    const u64 a = descriptor<TileA>(stage + TileA::at(first_row, 0)), b = descriptor<TileB>(stage + b_offset);
    hw::wgmma_fence();
    FL_UNROLL
    for (int s = 0; s < strips; ++s) multiply<B>(p, sums[s], s, a, b, step > 0);
    hw::wgmma_commit();
    hw::wgmma_wait<1>();
    if (step > 0) pipeline.release(previous);
    previous = pipeline.stage;
    pipeline.advance();
  } while (++step < steps);
  turns.pass();
  hw::wgmma_wait<0>();
  FL_UNROLL
  for (int s = 0; s < strips; ++s) hw::pin_registers(sums[s]);
  pipeline.release(previous);
}

// Tensor cores keep only about 14 bits of an fp8 sum, so each step is summed afresh and then added in f32.
// That needs a wait in every step, during which the other consumer has the tensor cores.
template <class B = Config::B>
FL_DEVICE void accumulate_promoted(const Params& p, Strip (&sums)[strips], Pipeline& pipeline, Turns& turns,
                                   int first_row, int steps) {
  clear(sums);
  Strip fresh;
  FL_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    const u32 stage = pipeline.wait_until_full();
    const u64 a = descriptor<TileA>(stage + TileA::at(first_row, 0)), b = descriptor<TileB>(stage + b_offset);
    FL_UNROLL
    for (int s = 0; s < strips; ++s) {
      hw::pin_registers(fresh);
      hw::wgmma_fence();
      multiply<B>(p, fresh, s, a, b, false);
      hw::wgmma_commit();
      hw::wgmma_wait<0>();
      hw::pin_registers(fresh);
      if (s == strips - 1) pipeline.release(pipeline.stage);
      FL_UNROLL
      for (int i = 0; i < Config::tile_n / 2; ++i) sums[s][i] += fresh[i];
    }
    pipeline.advance();
  }
  turns.pass();
}

// A comes from registers, where a prologue has made it out of what the stage holds. A step has two parts, and
// each is transformed while the tensor cores multiply the other.
template <class Transform, class Parameters, class B = Config::B>
FL_DEVICE void accumulate_transformed(Strip (&all_sums)[strips], Pipeline& pipeline, const Parameters& p,
                                      const Work& work, int warp_row) {
  using Wgmma = hw::RegisterWgmma<Config::tile_n, B, TileB::mn_major>;
  Strip& sums = all_sums[0];  // There is no other.
  clear(all_sums);
  constexpr int slices = Config::tile_k / 32;  // Of 16 along K, in each part.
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
        Wgmma::multiply(sums, a[part][s], b + TileB::at(0, 16 * (slices * part + s)) / 16);
      hw::wgmma_commit();
      hw::wgmma_wait<1>();  // The other part's registers are free again.
      if (part == 0 && step > 0) pipeline.release(previous);
    }
    previous = pipeline.stage;
    pipeline.advance();
  } while (++step < work.steps);
  hw::wgmma_wait<0>();
  hw::pin_registers(sums);
  pipeline.release(previous);
}

// While the kernel before this one ends, the first step can come as far as L2. Fetching further ahead
// is slower. Of the clusters that need a tile, the first fetches it.
template <class Scheduler, class LoaderA, class LoaderB>
FL_DEVICE void prefetch_first_step(const Params& p) {
  Work work;
  if (Scheduler::reads_memory || !Scheduler(p).next(p.schedule, work)) return;
  if (work.tile.column < Config::tile_n * Config::cluster_n) LoaderA(p.a, work).load_step(IntoL2{});
  if (work.tile.row < Config::tile_m * Config::cluster_m) LoaderB(p.b, work).load_step(IntoL2{});
}

template <class Scheduler, class LoaderA, class LoaderB>
FL_DEVICE void produce(const Params& p) {
  LoaderA::prefetch_maps(p.a);
  LoaderB::prefetch_maps(p.b);
  Pipeline pipeline = {hw::shared_base()};
  Scheduler scheduler(p, /* whole_warp */ false);
  if (Scheduler::reads_memory) hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    LoaderA a(p.a, work);
    LoaderB b(p.b, work);
    hw::await_earlier_kernels();  // This late, the first load follows at once. Only the first tile waits.
    FL_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const u32 stage = pipeline.wait_until_empty();
      hw::barrier_arrive_expecting(pipeline.full(), a.bytes + b.bytes);
      a.load_step(IntoStage{stage, pipeline.full()});
      b.load_step(IntoStage{stage + b_offset, pipeline.full()});
      pipeline.advance();
    }
  }
  // A block must outlive its peers' last arrivals on its barriers.
  if (cluster_size > 1) pipeline.drain();
}

template <class Scheduler, class Epilogue, class Transform>
FL_DEVICE void consume(const Params& p, int warp) {
  const int consumer = warp / 4;
  const int first_row = Config::pingpong ? 0 : consumer * consumer_rows;
  Pipeline pipeline = {hw::shuffle(hw::shared_base(), 0)};
  Turns turns(consumer);
  Scheduler scheduler(p);
  Epilogue epilogue(hw::shared_base() + staging_offset + warp * Config::staging_bytes,
                    first_row + warp % 4 * 16, 0);
  hw::await_earlier_kernels();
  for (Work work; scheduler.next(p.schedule, work);) {
    if (!turns.owns_next_tile()) {
      pipeline.skip(work.steps);
      continue;
    }
    epilogue.prepare(p, work);
    Strip sums[strips];
    turns.wait();
    if constexpr (!same<Transform, void>)
      accumulate_transformed<Transform>(sums, pipeline, p, work, first_row + warp % 4 * 16);
    else if constexpr (Config::promotes)
      accumulate_promoted(p, sums, pipeline, turns, first_row, work.steps);
    else
      accumulate(p, sums, pipeline, turns, first_row, work.steps);
    epilogue.run(p, work, sums);
  }
  epilogue.drain();
}

template <class Scheduler, class LoaderA, class LoaderB, class Epilogue, class Transform = void>
FL_DEVICE void run(const Params& p) {
  const int warp = hw::warp_index();
  if (warp == 0) initialise_barriers();
  if (warp == 2 && hw::elect_one()) prefetch_first_step<Scheduler, LoaderA, LoaderB>(p);
  hw::sync_warp();
  // Nobody may touch a barrier, this block's or a peer's, before it is initialised.
  if (cluster_size > 1) hw::sync_cluster();
  hw::sync_block();

  // The producer needs few registers, and hands the rest to the consumers' sums.
  if (warp < 4) {
    if constexpr (Config::consumers > 1) hw::release_registers<producer_registers>();
    if (warp == 0 && hw::elect_one()) produce<Scheduler, LoaderA, LoaderB>(p);
  } else {
    if constexpr (Config::consumers > 1) hw::claim_registers<Config::consumer_registers>();
    consume<Scheduler, Epilogue, Transform>(p, warp - 4);
  }
}

}  // namespace sm90
