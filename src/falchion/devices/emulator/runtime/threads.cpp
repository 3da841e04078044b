// Shuffles, synchronisation, setmaxnreg, and the checks when a thread exits.
#include "runtime/machine.h"

namespace fl_emulator {

int thread_index() { return self->index; }
int block_index() { return self->block->index; }
int block_count() { return launch.blocks; }
void await_earlier_kernels() { self->may_touch_global = true; }

u64 shuffle(u64 bits, int from_lane, Site site) {
  require("shuffle", 0, site);
  struct Exchange {
    u64 given, taken;
    int from_lane;
  } exchange = {bits, 0, from_lane & (warp_size - 1)};
  if (!(self->warp->present >> exchange.from_lane & 1))
    fail("reads lane %d, which the warp lacks", exchange.from_lane);
  as_warp(&exchange, [] {
    for (int lane = 0; lane < __builtin_popcount(self->warp->present); ++lane)
      operands_of<Exchange>(lane).taken = operands_of<Exchange>(operands_of<Exchange>(lane).from_lane).given;
  });
  return exchange.taken;
}

void sync_warp(Site site) {
  require("sync_warp", 0, site);
  as_warp(nullptr, [] {});
}

bool elect_one(Site site) {
  require("elect_one", 90, site);
  as_warp(nullptr, [] {});
  return u64(self->index % warp_size) == launch.seed % __builtin_popcount(self->warp->present);
}

static void end_if_complete(Meeting& meeting) {
  if (meeting.waiting.empty() || meeting.waiting.size() < meeting.running) return;
  if (&meeting == &cluster_meeting) land_remote_arrivals();
  wake(meeting.waiting);
}

static void attend(Meeting& meeting) {
  meeting.waiting.push_back(self);
  end_if_complete(meeting);
  suspend();
}

void sync_block(Site site) {
  require("sync_block", 0, site);
  attend(self->block->meeting);
}

void sync_cluster(Site site) {
  require("sync_cluster", 90, site);
  attend(cluster_meeting);
}

static void check_register_count(int per_thread, bool right_way) {
  if (per_thread < 24 || per_thread > 256 || per_thread % 8)
    fail("%d registers is no multiple of 8 from 24 to 256", per_thread);
  if (!right_way) fail("cannot go from %d registers to %d", self->warp->registers, per_thread);
}

void release_registers(int per_thread, Site site) {
  require_hopper("release_registers", site);
  check_register_count(per_thread, per_thread <= self->warp->registers);
  as_warp(nullptr, [&] {
    self->block->spare_registers += self->warp->registers - per_thread;
    self->warp->registers = per_thread;
    wake(self->block->short_of_registers);
  });
}

void claim_registers(int per_thread, Site site) {
  require_hopper("claim_registers", site);
  check_register_count(per_thread, per_thread >= self->warp->registers);
  as_warp(nullptr, [&] {
    while (self->block->spare_registers < per_thread - self->warp->registers) {
      self->block->short_of_registers.push_back(self);
      suspend();
    }
    self->block->spare_registers -= per_thread - self->warp->registers;
    self->warp->registers = per_thread;
  });
}

static void check_block_exit(const Block& block) {
  for (const Event& event : events)
    if (event.barrier && event.barrier->block == &block)
      fail(
          "its block exits while the barrier at shared byte %u can still be signalled by block %d, thread "
          "%d: %s",
          event.barrier->address, event.issuer->block->index, event.issuer->index,
          describe(event.hw_call).c_str());
  for (size_t warp = 0; warp < block.warps.size(); ++warp)
    if (block.warps[warp].wgmma_history != block.warps[warp / 4 * 4].wgmma_history)
      fail("warps %zu and %zu of one warpgroup issued different wgmmas", warp / 4 * 4, warp);
}

void exit_thread() {
  self->hw_call = {};
  self->exited = true;
  if (!self->stores.operations.empty()) fail("exits while its TMA store may still read shared memory");
  if (!self->warp->wgmmas.operations.empty()) fail("exits while its wgmma is unfinished");
  if (--self->block->meeting.running == 0) check_block_exit(*self->block);
  --cluster_meeting.running;
  end_if_complete(self->block->meeting);
  end_if_complete(cluster_meeting);
}

}  // namespace fl_emulator
