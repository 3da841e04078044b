// An epilogue's input with aligned rows, on Hopper. Each consumer warp loads its own chunks with TMA, into a
// ring of buffers with an mbarrier each. Waiting for cp.async would also wait for the TMA stores.
#pragma once
#include "epilogue/staged.cuh"
#include "hw/mbarrier.cuh"
#include "hw/tma.cuh"

// The warp has `Chunks` in a tile. All the warps' barriers start `Barriers` bytes into shared memory.
template <class T, class L, int Offset, int Chunks, int Barriers>
struct TmaInput {
  static constexpr int depth = Config::load_buffers, bytes = StagedChunk<T, L>::bytes;
  static constexpr u32 per_strip = Config::tile_n / Config::chunk_columns;

  const u32 barriers = hw::shared_base() + Barriers + (hw::warp_index() - 4) * depth * 8;
  u32 parities = 0;  // A bit for each buffer.

  FL_DEVICE TmaInput() {
    if (hw::lane_index() < depth) hw::barrier_init(barriers + 8 * hw::lane_index(), 1);
    hw::fence_barrier_init();
    hw::sync_warp();
  }

  // Of the chunk with this number, in the same tile.
  static FL_DEVICE TmaCoordinates place(Chunk chunk, u32 number) {
    const u32 own = chunk.number;
    chunk.corner = chunk.corner.moved((number / per_strip - own / per_strip) * 64,
                                      (number % per_strip - own % per_strip) * Config::chunk_columns);
    return TmaCoordinates(L::view(chunk).corner);
  }
  FL_DEVICE void load(const TensorMap& map, const Chunk& chunk, u32 number) const {
    if (!hw::elect_one()) return;
    const u32 buffer = number % depth, barrier = barriers + 8 * buffer;
    hw::barrier_arrive_expecting(barrier, bytes);
    hw::tma_load(chunk.staging + Offset + buffer * bytes, map, place(chunk, number).at, barrier);
  }

  // Under ping-pong a ring hides DRAM's latency, and prefetches would only delay the mainloop's loads.
  FL_DEVICE void prefetch(const TensorMap& map, const Chunk& chunk) const {
    if (chunk.number < depth)
      load(map, chunk, chunk.number);
    else if ((!Config::pingpong || depth == 1) && hw::elect_one())
      hw::tma_prefetch(map, place(chunk, chunk.number).at);
  }
  // Refills the buffer of the chunk before this one, which has just been read.
  FL_DEVICE void fetch(const TensorMap& map, const Chunk& chunk) const {
    const int number = chunk.number ? chunk.number - 1 + depth : 0;
    if (number < Chunks) load(map, chunk, number);
  }
  FL_DEVICE Fragment<Wide<T>, L> read(const TensorMap&, const Chunk& chunk) {
    const u32 buffer = u32(chunk.number) % depth;
    hw::barrier_wait(barriers + 8 * buffer, parities >> buffer & 1);
    parities ^= 1 << buffer;
    return read_staged<T, L>(chunk, Offset + buffer * bytes);
  }
};

// Follows a chunk's reads. Without the fence, the TMA load that refills a buffer can overtake them.
FL_DEVICE void release_tma_inputs() {
  hw::fence_async_proxy();
  hw::sync_warp();
}
