// The mbarrier pipeline between the Hopper kernel's producer and consumers.
#pragma once
#include "hw/mbarrier.cuh"
#include "load/operands.cuh"

namespace sm90 {

// Under ping-pong, each tile goes to one of two teams of consumers.
constexpr int consumers_per_tile = Config::consumers / (Config::pingpong ? 2 : 1);

// Shared memory holds the stages, each consumer warp's staging area, and the barriers.
constexpr int staging_offset = Config::stages * stage_bytes;
constexpr int barriers_offset =
    staging_offset + (Config::has_whole_tiles ? 4 * Config::consumers * Config::staging_bytes : 0);
static_assert(Config::stages <= 32 && barriers_offset + 16 * Config::stages + 16 <= Config::shared_bytes);

FL_DEVICE u32 full_barrier(int stage, u32 base = hw::shared_base()) {
  return base + barriers_offset + 8 * stage;
}
FL_DEVICE u32 empty_barrier(int stage, u32 base = hw::shared_base()) {
  return full_barrier(Config::stages + stage, base);
}
FL_DEVICE u32 turn_barrier(int consumer) { return full_barrier(2 * Config::stages + consumer); }

// One warp calls this. `producers` is how many arrivals fill a stage.
FL_DEVICE void initialise_barriers(int producers = 1) {
  const int lane = hw::lane_index();
  if (lane < Config::stages) {
    hw::barrier_init(full_barrier(lane), producers);
    // A producer multicasts into its peers' stages too, so it waits for every reading warp in the cluster.
    hw::barrier_init(empty_barrier(lane), 4 * consumers_per_tile * cluster_size);
  }
  if (lane < 2) hw::barrier_init(turn_barrier(lane), 4 * consumers_per_tile);
  hw::fence_barrier_init();
}

// A position in the ring of stages. Each thread keeps its own, and carries it over from tile to tile.
struct Pipeline {
  const u32 base;  // Shared memory's base, kept because reading its special register is slow.
  int stage = 0;
  int parity = 0;  // The phase, which flips on each pass through the ring.

  FL_DEVICE u32 address() const { return base + stage * stage_bytes; }
  FL_DEVICE u32 full() const { return full_barrier(stage, base); }

  FL_DEVICE void advance() {
    if (++stage == Config::stages) stage = 0, parity ^= 1;
  }
  FL_DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / Config::stages % 2;
    stage = (stage + steps) % Config::stages;
  }

  // The producer waits on the previous phase, so its first pass through the ring does not block.
  FL_DEVICE u32 wait_until_empty() const {
    hw::barrier_wait(empty_barrier(stage, base), parity ^ 1);
    return address();
  }
  FL_DEVICE void drain() {
    for (int i = 0; i < Config::stages; ++i, advance()) wait_until_empty();
  }

  FL_DEVICE u32 wait_until_full() const {
    hw::barrier_wait(full(), parity);
    return address();
  }
  // A consumer warp signals that its wgmmas have finished reading a stage.
  FL_DEVICE void release(int read_stage) const {
    if (hw::lane_index() >= cluster_size) return;
    if (cluster_size == 1)
      hw::barrier_arrive(empty_barrier(read_stage, base));
    else
      hw::barrier_arrive_at(empty_barrier(read_stage, base), hw::lane_index());
  }
};

// Ping-pong consumers run their mainloops strictly in turn. That staggers their epilogues. It also stops a
// consumer from waiting on a stage two phases early, which the parity bit cannot tell from the current phase.
struct Turns {
  const int consumer;
  int tiles_seen = 0;
  int parity;

  FL_DEVICE explicit Turns(int consumer) : consumer(consumer), parity(consumer == 0) {}

  FL_DEVICE bool owns_next_tile() { return !Config::pingpong || tiles_seen++ % 2 == consumer; }
  FL_DEVICE void wait() {
    if (Config::pingpong) hw::barrier_wait(turn_barrier(consumer), parity);
    parity ^= 1;
  }
  FL_DEVICE void pass() const {
    if (Config::pingpong && hw::lane_index() == 0) hw::barrier_arrive(turn_barrier(1 - consumer));
  }
};

}  // namespace sm90
