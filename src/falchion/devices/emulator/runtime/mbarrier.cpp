// mbarriers. Their 8 bytes of shared memory hold the address of their state, so an overwrite is detected.
#include "runtime/machine.h"

namespace fl_emulator {

constexpr int most_pending = (1 << 20) - 1;  // Arrivals or bytes.

static Barrier& find_barrier(u32 address, Block& block) {
  const u32 offset = shared_offset(address, 8, 8);
  const Barrier* stored;
  memcpy(&stored, block.shared + offset, sizeof stored);
  for (Barrier& barrier : block.barriers)
    if (&barrier == stored && barrier.address == offset) return barrier;
  fail("the barrier at shared byte %u of block %d is not initialised, or was overwritten", offset,
       block.index);
}

// A barrier that TMA or another CTA will signal.
Barrier& barrier_for_async(u32 address, int rank) {
  if (rank < 0 || rank >= launch.cluster) fail("signals rank %d in a cluster of %d", rank, launch.cluster);
  Block& block = cluster[rank];
  Barrier& barrier = find_barrier(address, block);
  if (!block.meeting.running)
    fail("signals the barrier at shared byte %u of block %d, which has exited", barrier.address, block.index);
  if (!barrier.fenced)
    fail("the barrier at shared byte %u of block %d had no fence_barrier_init", barrier.address, block.index);
  return barrier;
}

// Returns whether that ended the phase.
static bool update(Barrier& barrier, int arrivals, int expected_bytes) {
  barrier.missing_arrivals -= arrivals;
  barrier.missing_bytes += expected_bytes;
  if (barrier.missing_arrivals < 0)
    fail("the barrier at shared byte %u gets more than its %d arrivals in phase %d", barrier.address,
         barrier.arrivals, barrier.phase);
  if (barrier.missing_bytes > most_pending || barrier.missing_bytes < -most_pending)
    fail("the barrier at shared byte %u cannot count %d bytes", barrier.address, barrier.missing_bytes);
  if (barrier.missing_arrivals || barrier.missing_bytes) return false;
  barrier.missing_arrivals = barrier.arrivals;
  ++barrier.phase;
  return true;
}

void count_bytes(Barrier& barrier, int bytes) {
  if (update(barrier, 0, -bytes)) wake(barrier.waiting);
}

static void arrive(u32 address, int expected_bytes) {
  Barrier& barrier = find_barrier(address, *self->block);
  if (update(barrier, 1, expected_bytes)) yield_to(barrier.waiting);
}

void barrier_init(u32 address, int arrivals, Site site) {
  void* bytes = access_shared(address, 8, 8, Access::write, site);
  require("barrier_init", 80, site);
  if (arrivals < 1 || arrivals > most_pending) fail("a barrier cannot count %d arrivals", arrivals);
  Barrier* barrier = &self->block->barriers.emplace_back();
  barrier->block = self->block;
  barrier->address = address - shared_base();
  barrier->arrivals = barrier->missing_arrivals = arrivals;
  memcpy(bytes, &barrier, sizeof barrier);
}

void fence_barrier_init(Site site) {
  require("fence_barrier_init", 90, site);
  for (Barrier& barrier : self->block->barriers) barrier.fenced = true;
}

void barrier_arrive(u32 address, Site site) {
  require("barrier_arrive", 80, site);
  arrive(address, 0);
}

void barrier_arrive_expecting(u32 address, int bytes, Site site) {
  require("barrier_arrive_expecting", 90, site);
  arrive(address, bytes);
}

void barrier_arrive_at(u32 address, int rank, Site site) {
  require("barrier_arrive_at", 90, site);
  if (rank == self->block->rank) return arrive(address, 0);
  Barrier* barrier = &barrier_for_async(address, rank);
  events.push_back({Event::remote_arrival, self, self->hw_call, barrier, [barrier] {
                      if (update(*barrier, 1, 0)) wake(barrier->waiting);
                    }});
}

// The copies land with the arrival, and wgmma may then read them.
void barrier_arrive_after_copies(u32 address, Site site) {
  require("barrier_arrive_after_copies", 80, site);
  Barrier* barrier = &find_barrier(address, *self->block);
  events.push_back({Event::async_write, self, self->hw_call, barrier, [barrier, copies = self->copies] {
                      for (const AsyncCopy& copy : copies.operations) finish_copy(copy);
                      if (update(*barrier, 1, 0)) wake(barrier->waiting);
                    }});
  self->copies = {};
}

void barrier_wait(u32 address, int parity, Site site) {
  require("barrier_wait", 90, site);
  if (parity != 0 && parity != 1) fail("the parity is %d; expected 0 or 1", parity);
  Barrier& barrier = find_barrier(address, *self->block);
  self->awaited = &barrier;
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(self);
    suspend();
  }
  self->awaited = nullptr;
}

}  // namespace fl_emulator
