// Assigns the tiles of a grouped GEMM to clusters, round robin. The group is the GEMM's only batch axis. Its
// range along M or K, or along N after a swap, comes from offsets that only the device reads.
//
// Each offset is clamped between the previous one and the total, so even with bad offsets the ranges are in
// bounds and disjoint.
#pragma once
#include "hw/memory.cuh"
#include "hw/vote.cuh"
#include "schedule/tiles.cuh"
#include "warp_scan.cuh"

// A cluster's extent along the axis that the groups split.
constexpr u32 group_tile_side =
    Config::groups_split_n ? Config::tile_n * Config::cluster_n : Config::tile_m * Config::cluster_m;

struct GroupScheduler {
  static constexpr bool reads_memory = true;

  // Walking to a group is faster than the warp's search if about this many lie before it, at most.
  static constexpr u32 nearby_groups = 6;

  u32 item = u32(hw::block_index()) / cluster_size;
  // Work items only increase, so one pass over the offsets serves all of a CTA's tiles.
  int group = -1, begin = 0, end = 0;
  u32 first_item = 0;     // The group's first work item, where groups split M or N.
  const bool whole_warp;  // Whether all its lanes make the same calls.

  FL_DEVICE explicit GroupScheduler(const Params&, bool whole_warp = true) : whole_warp(whole_warp) {}

  // Of a later group, if those between were empty.
  template <class Schedule>
  FL_DEVICE int end_of(const Schedule& s, u32 later) const {
    if (later >= u32(s.groups)) return s.total;
    return greater<i64>(end, lesser<i64>(hw::load_global(s.offsets + later * s.offsets_stride), s.total));
  }

  template <class Schedule>
  FL_DEVICE void enter_next_group(const Schedule& s) {
    begin = end;
    end = end_of(s, ++group);
  }

  // Walking costs about 200 clocks a group, so each lane takes one of the next 32. The warp enters the one
  // that has the tile, or else the last.
  template <class Schedule>
  FL_DEVICE void enter_later_group(const Schedule& s, u32 tile) {
    const int lane = hw::lane_index();
    const u32 own = group + 1 + lane;
    const u32 own_end = inclusive_scan(end_of(s, own), [](u32 a, u32 b) { return greater(a, b); });
    const u32 before = hw::shuffle(own_end, lane - 1 & 31), own_begin = lane ? before : end;
    const u32 items = (own_end - own_begin + group_tile_side - 1) / group_tile_side * s.columns;
    const u32 next_item = first_item + inclusive_sum(items);
    const int passed = hw::count_bits(hw::ballot(lane < 31 && own < u32(s.groups) && tile >= next_item));
    group += 1 + passed;
    begin = hw::shuffle(own_begin, passed), end = hw::shuffle(own_end, passed);
    first_item = hw::shuffle(next_item - items, passed);
  }

  // A group's tiles start at its own first row. Rows past the last offset form one extra, vacant group.
  // Where groups split N, the rows here are the GEMM's columns, and the host's schedule is transposed too.
  template <class Schedule>
  FL_DEVICE bool find_among_rows(const Schedule& s, u32 tile, int rank, Work& work) {
    constexpr u32 height = group_tile_side;
    u32 rows = (end - begin + height - 1) / height;
    FL_NO_UNROLL
    while (group < s.groups && tile - first_item >= rows * s.columns) {
      first_item += rows * s.columns;
      if (whole_warp && tile - first_item >= nearby_groups * greater(rows, 1u) * s.columns)
        enter_later_group(s, tile);
      else
        enter_next_group(s);
      rows = (end - begin + height - 1) / height;
    }
    if (tile - first_item >= rows * s.columns) return false;
    // Rasterised in bands, as in TileScheduler. The host does not know the last band's height.
    const Division band = divide(tile - first_item, s.tiles_per_band);
    const u32 first_row = band.quotient * s.band_rows.value;
    const u32 band_rows = lesser<u32>(s.band_rows.value, rows - first_row);
    const u32 across = band_rows > 1 ? band.remainder / band_rows : band.remainder;
    const int row = first_row + band.remainder - across * band_rows;
    const int column = band.quotient % 2 ? s.columns - 1 - across : across;

    const bool vacant = group == s.groups;
    constexpr bool swapped = Config::groups_split_n;
    const int m = swapped ? column : row, n = swapped ? row : column;
    Position position = {{group - vacant}, swapped ? 0 : begin, swapped ? begin : 0};
    position = position.moved((m * Config::cluster_m + rank % Config::cluster_m) * Config::tile_m,
                              (n * Config::cluster_n + rank / Config::cluster_m) * Config::tile_n);
    work = {position, 0, vacant ? 1 : s.steps, false, 0, {begin, end, 0, vacant}};
    return true;
  }

  // K steps are aligned to the group's end, so the first is the partial one. An empty group has one step, of
  // zeros.
  template <class Schedule>
  FL_DEVICE bool find_along_k(const Schedule& s, u32 tile, int rank, Work& work) {
    if (tile >= u32(s.whole_tiles)) return false;
    const Position position = TileScheduler::locate(s, tile, rank);
    FL_NO_UNROLL
    while (group < position.batch[0]) enter_next_group(s);
    const int last = (end + Config::k_alignment - 1) / Config::k_alignment * Config::k_alignment;
    const int steps = greater(1u, u32(last - begin + Config::tile_k - 1) / Config::tile_k);
    work = {position, 0, steps, false, 0, {begin, end, last - steps * Config::tile_k, false}};
    return true;
  }

  template <class Schedule>
  FL_DEVICE bool find(const Schedule& s, u32 tile, int rank, Work& work) {
    constexpr bool splits_k = !Config::groups_split_m && !Config::groups_split_n;
    return splits_k ? find_along_k(s, tile, rank, work) : find_among_rows(s, tile, rank, work);
  }

  template <class Schedule>
  FL_DEVICE bool next(const Schedule& s, Work& work) {
    const bool found = find(s, item, cluster_rank(), work);
    item += u32(hw::block_count()) / cluster_size;
    if (!whole_warp) return found;
    // Shuffles tell the compiler that the values are warp-uniform, so the mainloop uses uniform registers.
    work.steps = hw::shuffle(found ? work.steps : 0, 0);
    return work.steps > 0;
  }
};
