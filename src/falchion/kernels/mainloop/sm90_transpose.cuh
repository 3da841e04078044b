// wgmma reads TF32 only K-major. So the producer warpgroup's three idle warps transpose each MN-major tile in
// place, between TMA and the consumers. A box of 32 x 32 elements takes the same bytes in both layouts.
// This header comes before sm90.cuh, which needs no change for it, and so may be a user's edited copy.
#pragma once
#include "hw/tma.cuh"
#include "mainloop/sm90_pipeline.cuh"

namespace sm90 {

constexpr int transposing_warps = 3;
using Box = SharedTile<f32, 32, 32>;

// An operand as its loader sees it. `TileA` and `TileB` are what the consumers see.
template <class Operand>
struct Transposed : Operand {
  using Tile = OperandTile<f32, Operand::Tile::rows, Operand::Tile::depth, true>;
};

// Each stage has a third barrier, at the end of shared memory, and the consumers wait for that one.
struct TransposingPipeline : Pipeline {
  FL_DEVICE u32 transposed() const { return base + Config::shared_bytes - 8 * (Config::stages - stage); }
  FL_DEVICE u32 wait_until_full() const {
    hw::barrier_wait(transposed(), parity);
    return address();
  }
};
#define Pipeline TransposingPipeline

// The kernel calls this before `run`, which then synchronises the CTA.
FL_DEVICE void initialise_transposed_barriers() {
  const Pipeline own = {{hw::shared_base(), hw::thread_index()}};
  if (own.stage < Config::stages) hw::barrier_init(own.transposed(), transposing_warps);
}

// A lane moves two blocks of 4 x 4 elements to their mirror images, in 16-byte accesses. The eight lanes that
// access shared memory together take a diagonal of blocks, which has no bank conflicts in either direction.
struct Transposer {
  u32 source,
      mirror;  // The offsets of its first block. The shuffles stop the compiler from recomputing them.

  FL_DEVICE Transposer() {
    const u32 lane = hw::lane_index(), column = lane % 8 * 4, row = column ^ (lane & 24);
    source = hw::shuffle(Box::offset(row, column), lane);
    mirror = hw::shuffle(Box::offset(column, row), lane);
  }

  // The swizzle is an XOR, so the other addresses are one away from these.
  FL_DEVICE void transpose(u32 box) const {
    const u32 from = hw::opaque(box + source), to = hw::opaque(box + mirror);
    Bytes16 rows[8];
    FL_UNROLL
    for (int i = 0; i < 8; ++i) rows[i] = hw::load_shared<Bytes16>(from ^ Box::offset(i, 0));
    hw::sync_warp();
    FL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Bytes16* block = rows + i / 4 * 4;
      hw::store_shared(to ^ Box::offset(i % 4, i / 4 * 4),
                       Bytes16{block[0][i % 4], block[1][i % 4], block[2][i % 4], block[3][i % 4]});
    }
  }
};

// The kernel calls this after `run`, from which the idle warps return at once.
template <class Scheduler, bool A, bool B>
FL_DEVICE void transpose_stages(const Params& p) {
  // B's tile starts where A's ends.
  constexpr int first_box = A ? 0 : b_offset, boxes = ((B ? stage_bytes : b_offset) - first_box) / Box::bytes;
  const int warp = hw::warp_index() - 1;
  if (warp < 0 || warp >= transposing_warps) return;
  Pipeline pipeline = {{hw::shared_base()}};
  const Transposer transposer;
  Scheduler scheduler(p);
  for (Work work; scheduler.next(p.schedule, work);) {
    FL_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      hw::barrier_wait(pipeline.full(), pipeline.parity);
      FL_NO_UNROLL
      for (int box = warp; box < boxes; box += transposing_warps)
        transposer.transpose(pipeline.address() + first_box + box * Box::bytes);
      hw::fence_async_proxy();
      hw::sync_warp();
      if (hw::lane_index() == 0) hw::barrier_arrive(pipeline.transposed());
      pipeline.advance();
    }
  }
}

}  // namespace sm90
