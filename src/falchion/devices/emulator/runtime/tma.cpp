// TMA. A box's shared memory is claimed when the copy is issued, and its data moves when it is awaited.
#include "runtime/machine.h"

namespace fl_emulator {

// The emulator's encoding, mirrored in tensor_maps.py, which also enforces the driver's limits.
struct TensorMap {
  u8* base;
  u64 extents[5], strides[5];  // Innermost first; strides in bytes.
  int signature, array, rank, box_rows, row_bytes, round_to_tf32;
  signed char lower[2], upper[2], traversal[2];  // Im2col mode's, across and down; zero in tiled mode.
  unsigned short box_depth;
};
static_assert(sizeof(TensorMap) <= 128);

constexpr int map_signature = 0x70616D54;

static const TensorMap& find_map(const void* address) {
  const auto* map = static_cast<const TensorMap*>(address);
  const u64 offset = static_cast<const u8*>(address) - launch.params;
  bool known = offset < u64(launch.params_bytes) && offset % 64 == 0;
  for (const void* acquired : self->block->acquired_maps) known |= acquired == address;
  if (!known || map->signature != map_signature)
    fail("the tensor map is not one of the kernel's parameters, nor acquired; pass maps by reference");
  return *map;
}

static int bytes_of(const Box& box) { return box.map->box_depth * box.map->box_rows * box.map->row_bytes; }
static const char* name_of(const Box& box) { return launch.arrays[box.map->array].name; }

static Box find_box(const void* map, const int* at, int rank, bool im2col = false) {
  Box box = {&find_map(map), {}, 0, {}};
  if (im2col != (box.map->traversal[0] > 0))
    fail("uses %s in a mode that it was not encoded for", name_of(box));
  if (rank != box.map->rank)
    fail("gives %d coordinates for %s, which has rank %d", rank, name_of(box), box.map->rank);
  if (at[0] * box.map->strides[0] % cell_bytes)
    fail("misaligned: column %d of %s is not on 16 bytes", at[0], name_of(box));
  memcpy(box.at, at, rank * sizeof(int));
  return box;
}

// A box that is to move between global memory and this address in shared memory.
static Box placed(Box box, u32 address) {
  check_may_touch_global();
  box.shared = shared_offset(address, bytes_of(box), 128);
  return box;
}

static long long last_corner(const TensorMap& map, int axis) {
  return static_cast<long long>(map.extents[1 + axis]) - 1 + map.upper[axis];
}

static Box find_patches(const void* map, const int* at, int across, int down) {
  Box box = find_box(map, at, 4, true);
  box.tap[0] = across, box.tap[1] = down;
  for (int axis = 0; axis < 2; ++axis) {
    if (box.tap[axis] > 255)
      fail("reads %s at the tap offset %d; expected 0 to 255", name_of(box), box.tap[axis]);
    if (at[1 + axis] < box.map->lower[axis] || at[1 + axis] > last_corner(*box.map, axis))
      fail("starts at %d, outside the corners of %s", at[1 + axis], name_of(box));
  }
  return box;
}

// Im2col mode goes across, then down, then to the next image.
static void next_row(const TensorMap& map, long long (&at)[5]) {
  int axis = 0;
  for (; axis < 2 && map.traversal[axis]; ++axis) {
    if ((at[1 + axis] += map.traversal[axis]) <= last_corner(map, axis)) return;
    at[1 + axis] = map.lower[axis];
  }
  ++at[1 + axis];
}

// Calls `visit(shared offset, global address, bytes inside the tensor)` for each cell of the box.
template <class Visit>
static void for_each_cell(const Box& box, Visit visit) {
  const TensorMap& map = *box.map;
  const long long width = map.extents[0] * map.strides[0];
  long long at[5] = {box.at[0], box.at[1], box.at[2], box.at[3], box.at[4]};
  for (int row = 0; row < map.box_depth * map.box_rows; ++row, next_row(map, at)) {
    if (row && row % map.box_rows == 0) at[1] = box.at[1], ++at[2];
    bool row_inside = true;
    u64 row_start = 0;
    for (int axis = 1; axis < map.rank; ++axis) {
      const long long index = at[axis] + (axis < 3 ? box.tap[axis - 1] : 0);
      row_inside &= u64(index) < map.extents[axis];
      row_start += index * map.strides[axis];
    }
    for (int byte = 0; byte < map.row_bytes; byte += cell_bytes) {
      const long long column = box.at[0] * map.strides[0] + byte;
      const bool inside = row_inside && column >= 0 && column < width;
      visit(swizzled(box.shared + row * map.row_bytes + byte, map.row_bytes),
            inside ? map.base + row_start + column : nullptr,
            !inside                       ? 0
            : width - column < cell_bytes ? int(width - column)
                                          : cell_bytes);
    }
  }
}

static void land_load(const Box& box, Barrier& barrier) {
  Block& block = *barrier.block;
  for_each_cell(box, [&](u32 offset, const u8* from, int bytes) {
    u32 words[4] = {};
    if (bytes) memcpy(words, from, bytes);
    if (box.map->round_to_tf32)
      for (u32& word : words) word = narrow(Element::tf32, reinterpret_cast<float&>(word));
    memcpy(block.shared + offset, words, cell_bytes);
    block.cells[offset / cell_bytes].async_writer = nullptr;
  });
  count_bytes(barrier, bytes_of(box));
}

static void start_load(const Box& box, u32 barrier_address, int rank) {
  Barrier* barrier = &barrier_for_async(barrier_address, rank);
  for_each_cell(box, [&](u32 offset, const u8*, int) { begin_async_write(*barrier->block, offset); });
  events.push_back(
      {Event::async_write, self, self->hw_call, barrier, [box, barrier] { land_load(box, *barrier); }});
}

static void start_multicast(const Box& box, u32 barrier, u32 ranks) {
  if (!ranks) fail("multicasts to no block");
  for (; ranks; ranks &= ranks - 1) start_load(box, barrier, __builtin_ctz(ranks));
}

void acquire_tensor_map(const void* map, Site site) {
  access_global(map, 128, 64, Access::read, site);
  require("acquire_tensor_map", 90, site);
  self->block->acquired_maps.push_back(map);
}

void prefetch_tensor_map(const void* map, Site site) {
  require("prefetch_tensor_map", 90, site);
  find_map(map);
}

void tma_load(u32 to, const void* map, const int* at, int rank, u32 barrier, Site site) {
  require("tma_load", 90, site);
  start_load(placed(find_box(map, at, rank), to), barrier, self->block->rank);
}

void tma_multicast(u32 to, const void* map, const int* at, int rank, u32 barrier, u32 ranks, Site site) {
  require("tma_multicast", 90, site);
  start_multicast(placed(find_box(map, at, rank), to), barrier, ranks);
}

void tma_load_im2col(u32 to, const void* map, const int* at, int across, int down, u32 barrier, Site site) {
  require("tma_load_im2col", 90, site);
  start_load(placed(find_patches(map, at, across, down), to), barrier, self->block->rank);
}

void tma_multicast_im2col(u32 to, const void* map, const int* at, int across, int down, u32 barrier,
                          u32 ranks, Site site) {
  require("tma_multicast_im2col", 90, site);
  start_multicast(placed(find_patches(map, at, across, down), to), barrier, ranks);
}

// A prefetch changes nothing that a kernel can see, so only its box is checked.
void tma_prefetch(const void* map, const int* at, int rank, Site site) {
  require("tma_prefetch", 90, site);
  find_box(map, at, rank);
}

void tma_prefetch_im2col(const void* map, const int* at, int across, int down, Site site) {
  require("tma_prefetch_im2col", 90, site);
  find_patches(map, at, across, down);
}

static void start_store(const Box& box) {
  for (int coordinate : box.at)
    if (coordinate < 0) fail("stores to %s at the negative coordinate %d", name_of(box), coordinate);
  if (box.map->extents[0] * box.map->strides[0] % cell_bytes)
    fail("stores to %s, whose rows do not end on 16 bytes", name_of(box));
  for_each_cell(box, [](u32 offset, const u8*, int) { begin_async_read(offset); });
  self->stores.operations.push_back(box);
}

void tma_store(const void* map, const int* at, int rank, u32 from, Site site) {
  require("tma_store", 90, site);
  start_store(placed(find_box(map, at, rank), from));
}

void tma_store_im2col(const void* map, const int* at, u32 from, Site site) {
  require("tma_store_im2col", 90, site);
  start_store(placed(find_patches(map, at, 0, 0), from));
}

void commit_tma_stores(Site site) {
  require("commit_tma_stores", 90, site);
  self->stores.commit();
}

static void finish_store(const Box& box) {
  for_each_cell(box, [](u32 offset, u8* to, int bytes) {
    if (bytes) memcpy(to, self->block->shared + offset, bytes);
    --self->block->cells[offset / cell_bytes].async_readers;
  });
}

void wait_for_tma_stores(int pending, Site site) {
  require("wait_for_tma_stores", 90, site);
  if (self->stores.ends.size() <= size_t(pending)) return;
  events.push_back({Event::end_of_wait, self, self->hw_call, nullptr, [pending] {
                      self->stores.finish_all_but(pending, finish_store);
                      std::vector<Thread*> waiting = {self};
                      wake(waiting);
                    }});
  suspend();
}

}  // namespace fl_emulator
