// Split-K in one launch. The CTAs that share a tile's K form a cluster, and add up their accumulators through
// distributed shared memory. Where such clusters would not all run at once, `p.cluster_slices` is 0, and
// epilogue/finish.cuh does it in a second launch. Both add the slices in order, so they give the same bits.
//
// A warp exchanges only with the same warp of the other CTAs. Their chunks are dealt out round robin, so
// every CTA runs a part of the epilogue. A CTA has only one tile, so its stages are free to be the mailboxes.
#pragma once
#include "epilogue/epilogue.cuh"
#include "hw/cluster.cuh"
#include "mainloop/sm90.cuh"

namespace sm90 {

template <class Fusion>
struct SplitEpilogue : WarpEpilogue<Fusion, strips, 64, Config::tile_n> {
  using Base = WarpEpilogue<Fusion, strips, 64, Config::tile_n>;
  using Base::Base;

  // A chunk is in fragment order: a block of 8 columns is one vector from each lane.
  static constexpr int blocks = Config::chunk_columns / 8, block_bytes = 32 * size_of<PartialSums>;
  static constexpr int chunk_bytes = blocks * block_bytes;

  FL_DEVICE void run(const Params& p, const Work& work, const typename Base::Sums& accum) {
    const int slices = p.cluster_slices;
    if (!slices) return Base::run(p, work, accum);

    const int warp = hw::warp_index() - 4, rank = u32(hw::block_index()) % slices;
    const u32 staging = hw::shared_base() + warp * Config::warp_exchange_bytes;
    const u32 mailbox = staging + Config::staging_bytes + hw::lane_index() * size_of<PartialSums>;
    const u32 barrier = turn_barrier(2) + 8 * warp;  // They follow the pipeline's.
    if (hw::lane_index() == 0) hw::barrier_init(barrier, 1), hw::fence_barrier_init();
    hw::sync_warp();
    hw::sync_cluster();  // No wgmma in the cluster reads a stage any more. The producers have exited.

    // Each round deals one chunk to each CTA, whose mailbox takes all the slices of it, side by side.
    const int first_owner = u32(warp * Base::chunks) % slices;
    int owner = first_owner, round = 0, kept = 0;
    FL_UNROLL
    for (int i = 0; i < Base::chunks; ++i) {
      if (is_inside(p, work, i)) {
        const Sum* sums = accum[i / Base::per_strip] + i % Base::per_strip * Full::count;
        const u32 to = mailbox + (round + rank) * chunk_bytes;
        if (owner == rank) {
          FL_UNROLL
          for (int b = 0; b < blocks; ++b) hw::store_shared(to + b * block_bytes, block_of(sums, b));
          ++kept;
        } else {
          FL_UNROLL
          for (int b = 0; b < blocks; ++b)
            hw::store_remote(to + b * block_bytes, block_of(sums, b), barrier, owner);
        }
      }
      if (++owner == slices) owner = 0;
      if (owner == first_owner) round += slices;
    }
    if (hw::lane_index() == 0) hw::barrier_arrive_expecting(barrier, kept * (slices - 1) * chunk_bytes);

    WarpEpilogue<Fusion, 1, 0, Config::chunk_columns> epilogue(staging, 0, 0);
    Work whole = work;
    whole.is_partial = false;
    const int first_own = rank - first_owner + (rank < first_owner ? slices : 0);
    FL_NO_UNROLL
    for (int i = first_own; i < Base::chunks; i += slices) {
      if (!is_inside(p, work, i)) continue;
      whole.tile = work.tile.moved(row_of(i), column_of(i));
      epilogue.prepare(p, whole);
      hw::barrier_wait(barrier, 0);
      Sum total[1][Full::count] = {};
      add_slices(total[0], mailbox + (i - first_own) * chunk_bytes, slices);
      epilogue.run(p, whole, total);
    }
  }

 private:
  FL_DEVICE int row_of(int chunk) const { return this->row + chunk / Base::per_strip * 64; }
  FL_DEVICE int column_of(int chunk) const { return chunk % Base::per_strip * Config::chunk_columns; }
  FL_DEVICE bool is_inside(const Params& p, const Work& work, int chunk) const {
    return row_of(chunk) < p.m - work.tile.row && column_of(chunk) < p.n - work.tile.column;
  }

  static FL_DEVICE Bytes16 block_of(const Sum* sums, int block) {
    const Sum* four = sums + 4 * block;
    return bit_cast<Bytes16>(PartialSums{four[0], four[1], four[2], four[3]});
  }

  static FL_DEVICE void add_slices(Sum (&total)[Full::count], u32 from, int slices) {
    FL_NO_UNROLL
    for (int slice = 0; slice < slices; ++slice, from += chunk_bytes) {
      FL_UNROLL
      for (int block = 0; block < blocks; ++block) {
        const auto four = hw::load_shared<PartialSums>(from + block * block_bytes);
        FL_UNROLL
        for (int i = 0; i < 4; ++i) total[4 * block + i] = SumOf<Sum>::combine(total[4 * block + i], four[i]);
      }
    }
  }
};

}  // namespace sm90
