// Loads a matrix operand with TMA, step by step along K. One thread does it all.
#pragma once
#include "hw/tma.cuh"
#include "load/operands.cuh"

template <class Operand>
struct TmaMatrixLoader {
  using Tile = typename Operand::Tile;
  // Each of the blocks that need a tile fetches some of its rows, and multicasts them to all.
  static constexpr int own_rows = Tile::rows / Operand::sharers;

  const TensorMap& map;
  Position next;
  int first_row;
  u16 ranks = 0;

  FL_DEVICE TmaMatrixLoader(const TensorMap& map, const Work& work) : map(map) {
    const int turn = cluster_rank() / Operand::rank_step % Operand::sharers;
    FL_UNROLL
    for (int i = 0; i < Operand::sharers; ++i)
      ranks |= 1 << (cluster_rank() + (i - turn) * Operand::rank_step);
    first_row = turn * own_rows;
    next = stored_position<Operand>(work).moved(first_row, 0);
  }

  // `barrier` receives Tile::bytes in all, from this block and its peers.
  FL_DEVICE void load_step(u32 tile, u32 barrier) {
    FL_UNROLL
    for (int box = 0; box < Tile::boxes; ++box) {
      const u32 to = tile + box * Tile::box_bytes + first_row * Tile::box_width;
      const TmaCoordinates from(next.moved(0, box * Tile::box_columns));
      if constexpr (Operand::sharers == 1)
        hw::tma_load(to, map, from.at, barrier);
      else
        hw::tma_multicast(to, map, from.at, barrier, ranks);
    }
    (Tile::mn_major ? next.row : next.column) += Tile::depth;
  }
};
