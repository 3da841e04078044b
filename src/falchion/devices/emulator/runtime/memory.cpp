// Checked accesses to global and shared memory, and the copies that threads make.
#include "runtime/machine.h"

namespace fl_emulator {

static const char* verb(Access access) { return access == Access::read ? "reads" : "writes"; }

void check_may_touch_global() {
  if (!self->may_touch_global) fail("touches global memory before await_earlier_kernels");
}

static void check_global(const void* pointer, int bytes, int alignment, Access access) {
  const auto low = reinterpret_cast<std::uintptr_t>(pointer), high = low + bytes;
  const Array* nearest = nullptr;
  std::uintptr_t least_distance = -1;
  for (const Array* array = launch.arrays; array < launch.arrays + launch.array_count; ++array) {
    const auto distance = low < array->low                           ? array->low - low
                          : low >= array->high || high > array->high ? high - array->high
                                                                     : 0;
    if (!distance && !(low & (alignment - 1)) && (array->writable || access == Access::read)) return;
    if (distance < least_distance) nearest = array, least_distance = distance;
  }
  if (!nearest) fail("%s %d bytes at %p, but the launch has no arrays", verb(access), bytes, pointer);
  const char* fault = least_distance ? "out of bounds" : low & (alignment - 1) ? "misaligned" : "read-only";
  fail("%s: %s %d bytes at byte %lld of %s, which spans %llu bytes", fault, verb(access), bytes,
       static_cast<long long>(low - nearest->low), nearest->name, u64(nearest->high - nearest->low));
}

void access_global(const void* address, int bytes, int alignment, Access access, Site site) {
  require(access == Access::read ? "load_global" : "store_global", 0, site);
  check_may_touch_global();
  check_global(address, bytes, alignment, access);
}

void prefetch_to_l2(const void* address, Site site) {
  require("prefetch_to_l2", 0, site);
  check_global(address, 1, 1, Access::read);
}

// As on Hopper, the first KiB is reserved and the high bits hold the CTA's rank.
u32 shared_base() { return 1024 + (self->block->rank << 24); }

u32 shared_offset(u32 address, int bytes, int alignment) {
  const u32 offset = address - shared_base();
  if (u64(offset) + bytes > u64(launch.shared_bytes))
    fail("out of bounds: %d bytes at byte %d of shared memory, which has %d", bytes, int(offset),
         launch.shared_bytes);
  if (offset & (alignment - 1)) fail("misaligned: shared byte %u is no multiple of %d", offset, alignment);
  return offset;
}

static Cell& check_for_race(Block& block, u32 offset, Access access) {
  Cell& cell = block.cells[offset / cell_bytes];
  if (cell.async_writer)
    fail("race: %s shared byte %u of block %d while a %s may still write it", verb(access), offset,
         block.index, cell.async_writer);
  if (cell.async_readers && access == Access::write)
    fail("race: writes shared byte %u of block %d while a %s may still read it", offset, block.index,
         cell.async_reader);
  return cell;
}

static void note_write(Cell& cell) {
  cell.writer = self;
  cell.fences = self->proxy_fences;
}

static u8* touch_shared(u32 address, int bytes, int alignment, Access access) {
  const u32 offset = shared_offset(address, bytes, alignment);
  for (u32 at = offset; at < offset + bytes; at = (at / cell_bytes + 1) * cell_bytes) {
    Cell& cell = check_for_race(*self->block, at, access);
    if (access == Access::write) note_write(cell);
  }
  return self->block->shared + offset;
}

void* access_shared(u32 address, int bytes, int alignment, Access access, Site site) {
  require(access == Access::read ? "load_shared" : "store_shared", 0, site);
  return touch_shared(address, bytes, alignment, access);
}

void fence_async_proxy(Site site) {
  require("fence_async_proxy", 90, site);
  ++self->proxy_fences;
}

void begin_async_read(u32 offset) {
  Cell& cell = check_for_race(*self->block, offset, Access::read);
  if (cell.writer && cell.writer->proxy_fences == cell.fences)
    fail("reads shared byte %u, which thread %d wrote with no fence_async_proxy since", offset,
         cell.writer->index);
  cell.async_reader = self->hw_call.name;
  ++cell.async_readers;
}

void begin_async_write(Block& block, u32 offset) {
  Cell& cell = check_for_race(block, offset, Access::write);
  cell = {};
  cell.async_writer = self->hw_call.name;
}

// One event stands for all of a barrier's remote stores. Those that its phase does not count stay in flight.
static void queue_remote_stores(Barrier& barrier) {
  events.push_back({Event::async_write, self, self->hw_call, &barrier, [&barrier] {
                      for (const int phase = barrier.phase;
                           barrier.phase == phase && !barrier.stores.empty();) {
                        const RemoteStore store = barrier.stores.back();
                        barrier.stores.pop_back();
                        memcpy(barrier.block->shared + store.to, store.bytes, cell_bytes);
                        barrier.block->cells[store.to / cell_bytes].async_writer = nullptr;
                        count_bytes(barrier, cell_bytes);
                      }
                      if (!barrier.stores.empty()) queue_remote_stores(barrier);
                    }});
}

void store_remote(u32 address, const u32* words, u32 barrier_address, int rank, Site site) {
  require("store_remote", 90, site);
  Barrier& barrier = barrier_for_async(barrier_address, rank);
  RemoteStore store = {shared_offset(address, cell_bytes, cell_bytes), {}};
  memcpy(store.bytes, words, cell_bytes);
  begin_async_write(*barrier.block, store.to);
  if (barrier.stores.empty()) queue_remote_stores(barrier);
  barrier.stores.push_back(store);
}

static int words_of(const AsyncCopy& copy) { return ((1 << copy.size / 4) - 1) << copy.to % cell_bytes / 4; }

static void begin_copy(u32 to, const void* from, int bytes, int size) {
  if (bytes < 0 || bytes > size) fail("copies %d bytes; expected 0 to %d", bytes, size);
  if (bytes) {
    check_may_touch_global();
    check_global(from, bytes, size, Access::read);
  }
  const AsyncCopy copy = {shared_offset(to, size, size), from, bytes, size};
  Cell& cell = self->block->cells[copy.to / cell_bytes];
  const bool joins_others = cell.async_words && !(cell.async_words & words_of(copy));
  if (!joins_others) begin_async_write(*self->block, copy.to);
  cell.async_words |= words_of(copy);
  self->copies.operations.push_back(copy);
}

void copy_async(u32 to, const void* from, int bytes, Site site) {
  require("copy_async", 0, site);
  begin_copy(to, from, bytes, cell_bytes);
}

void copy_word_async(u32 to, const void* from, int bytes, Site site) {
  require("copy_word_async", 80, site);
  begin_copy(to, from, bytes, 4);
}

void commit_copies() { self->copies.commit(); }

Cell& finish_copy(const AsyncCopy& copy) {
  memset(self->block->shared + copy.to, 0, copy.size);
  if (copy.bytes) memcpy(self->block->shared + copy.to, copy.from, copy.bytes);
  Cell& cell = self->block->cells[copy.to / cell_bytes];
  cell.async_words &= ~words_of(copy);
  if (!cell.async_words) cell.async_writer = nullptr;
  return cell;
}

void wait_for_copies(int pending) {
  self->copies.finish_all_but(pending, [](const AsyncCopy& copy) { note_write(finish_copy(copy)); });
}

// Calls `move(half of a register, element of a row)` for each element of a warp's four 8x8 matrices.
template <class Move>
static void move_matrices(u32 row_address, const u32* words, bool transposed, Access access, Move move) {
  if (self->warp->present != ~0u) fail("needs a whole warp");
  struct Lane {
    u32 row_address;
    u16 *halves, *row;
  } mine = {row_address, reinterpret_cast<u16*>(const_cast<u32*>(words)), nullptr};
  as_warp(&mine, [&] {
    Thread* const last = self;
    for (int lane = 0; lane < warp_size; ++lane) {
      self = &last->warp->lanes[lane];  // Each row's access is attributed to the lane that addressed it.
      Lane& owner = operands_of<Lane>(lane);
      owner.row = reinterpret_cast<u16*>(touch_shared(owner.row_address, cell_bytes, cell_bytes, access));
    }
    self = last;
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int half = 0; half < 8; ++half) {
        int row = lane / 4, column = 2 * (lane % 4) + half % 2;
        if (transposed) std::swap(row, column);
        move(operands_of<Lane>(lane).halves[half], operands_of<Lane>(half / 2 * 8 + row).row[column]);
      }
    }
  });
}

void load_matrices(u32 row_address, u32* words, bool transposed, Site site) {
  require("load_matrices", 75, site);
  move_matrices(row_address, words, transposed, Access::read, [](u16& half, u16 element) { half = element; });
}

void store_matrices(u32 row_address, const u32* words, bool transposed, Site site) {
  require("store_matrices", 90, site);
  move_matrices(row_address, words, transposed, Access::write,
                [](u16 half, u16& element) { element = half; });
}

}  // namespace fl_emulator
