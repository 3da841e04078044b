// A stable counting sort of keys from 0 to `p.count - 1`, which turns a router's choices into the groups of a
// grouped GEMM. Any other key goes in one last bucket. There are no atomics: each warp counts its own run of
// keys, and a key's place is the sum of the counts before it.
#pragma once
#include "divide.cuh"
#include "hw/memory.cuh"
#include "hw/thread.cuh"
#include "hw/vote.cuh"
#include "warp_scan.cuh"

namespace sorting {

// How many keys equal to each lane's the warp has met before it. `counters` has a u16 for each bucket. A
// negative key is past the end.
FL_DEVICE int rank_in_warp(int key, int buckets, u32 counters) {
  u32 equal = hw::ballot(key >= 0);
  for (int bit = 1; bit < buckets; bit *= 2) equal &= hw::ballot(key & bit) ^ (key & bit ? 0 : ~0u);
  const int lane = hw::lane_index(), earlier = key < 0 ? 0 : hw::load_shared<u16>(counters + 2 * key);
  const int rank = earlier + hw::count_bits(equal & ((1u << lane) - 1));
  hw::sync_warp();
  if (equal >> lane == 1) hw::store_shared(counters + 2 * key, u16(rank + 1));
  hw::sync_warp();
  return rank;
}

// One warp adds to each bucket's start the sizes of the buckets before it.
template <class P>
FL_DEVICE void scan_buckets(const P& p, u32 sizes, u32 starts) {
  const int lane = hw::lane_index();
  for (int first = 0, carry = 0; first <= p.count; first += 32) {
    const int key = first + lane, size = key <= p.count ? hw::load_shared<int>(sizes + 4 * key) : 0;
    const int end = carry + inclusive_sum(size);
    carry = hw::shuffle(end, 31);
    if (key <= p.count)
      hw::store_shared(starts + 4 * key, hw::load_shared<int>(starts + 4 * key) + end - size);
    if (key < p.count && hw::block_index() == 0) hw::store_global(p.ends + key, end);
  }
}

// Without `Places` it only writes its CTA's counts to `p.table`, which the other CTAs of the next launch
// read.
template <bool Places, int Warps, int Rounds, class P>
FL_DEVICE void run(const P& p) {
  const int buckets = p.count + 1, warp = hw::warp_index(), block = hw::block_index();
  const u32 sizes = hw::shared_base(), starts = sizes + 4 * buckets, counters = starts + 4 * buckets;
  const u32 own = counters + 2 * warp * buckets;
  for (int key = hw::lane_index(); key < buckets; key += 32) hw::store_shared(own + 2 * key, u16(0));
  hw::sync_warp();
  hw::await_earlier_kernels();

  const int first = (block * Warps + warp) * Rounds * 32 + hw::lane_index();
  int keys[Rounds], ranks[Rounds];
  decltype(hw::load_global(p.values)) values[Rounds];
  FL_UNROLL
  for (int r = 0; r < Rounds; ++r) {
    const int i = first + 32 * r;
    keys[r] = i < p.n ? int(lesser<u64>(i64(hw::load_global(p.keys + i)), p.count)) : -1;
    if (Places && i < p.n) values[r] = hw::load_global(p.values + i);
  }
  FL_UNROLL
  for (int r = 0; r < Rounds; ++r) ranks[r] = rank_in_warp(keys[r], buckets, own);
  hw::sync_block();

  for (int key = hw::thread_index(); key < buckets; key += 32 * Warps) {
    int size = 0, start = 0;
    FL_UNROLL
    for (int w = 0; w < Warps; ++w) {
      const u32 counter = counters + 2 * (w * buckets + key);
      const int count = hw::load_shared<u16>(counter);
      hw::store_shared(counter, u16(size));
      size += count;
    }
    if (!Places) hw::store_global(p.table + block * buckets + key, size);
    for (int batch = 0; Places && batch < hw::block_count(); batch += 16) {
      FL_UNROLL
      for (int other = batch; other < batch + 16; ++other) {
        const bool is_other = other != block && other < hw::block_count();
        const int count = is_other ? hw::load_global(p.table + other * buckets + key) : 0;
        size += count;
        start += other < block ? count : 0;
      }
    }
    hw::store_shared(sizes + 4 * key, size);
    hw::store_shared(starts + 4 * key, start);
  }
  if (!Places) return;
  hw::sync_block();
  if (warp == 0) scan_buckets(p, sizes, starts);
  hw::sync_block();

  FL_UNROLL
  for (int r = 0; r < Rounds; ++r) {
    if (keys[r] < 0) continue;
    const int start = hw::load_shared<int>(starts + 4 * keys[r]) + hw::load_shared<u16>(own + 2 * keys[r]);
    const int place = start + ranks[r];
    hw::store_global(p.tokens + place, divide(first + 32 * r, p.choices).quotient);
    hw::store_global(p.sorted_values + place, values[r]);
    hw::store_global(p.places + first + 32 * r, place);
  }
}

}  // namespace sorting

template <int Warps, int Rounds, class P>
FL_DEVICE void count_keys(const P& p) {
  sorting::run<false, Warps, Rounds>(p);
}
template <int Warps, int Rounds, class P>
FL_DEVICE void sort_keys(const P& p) {
  sorting::run<true, Warps, Rounds>(p);
}
