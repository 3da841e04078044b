// Loads a matrix operand with TMA, step by step along K. One thread does it all.
#pragma once
#include "hw/tma.cuh"
#include "load/operands.cuh"

// A second map, whose box has just the rows that the first one's last box would find. Blank if that is full.
template <class Source, class = void>
constexpr bool has_edge_map = false;
template <class Source>
constexpr bool has_edge_map<Source, decltype(void(&Source::edge_map))> = true;

// Where a loader's step goes: into a stage's tile, whose barrier counts the bytes, or only as far as L2.
struct IntoStage {
  u32 tile, barrier;
};
struct IntoL2 {};

// What every TMA loader has. Each of the blocks that need a tile fetches some of its rows, and multicasts
// them to all.
template <class Operand>
struct TmaLoader {
  using Tile = typename Operand::Tile;
  static constexpr int own_rows = Tile::rows / Operand::sharers;

  Position next;
  int first_row;
  u16 ranks = 0;
  int bytes = Tile::bytes;  // That a step's barrier receives in all, from this block and its peers.

  FL_DEVICE explicit TmaLoader(const Work& work) {
    const int turn = cluster_rank() / Operand::rank_step % Operand::sharers;
    FL_UNROLL
    for (int i = 0; i < Operand::sharers; ++i)
      ranks |= 1 << (cluster_rank() + (i - turn) * Operand::rank_step);
    first_row = turn * own_rows;
    next = stored_position<Operand>(work).moved(first_row, 0);
  }

  template <class Source>
  static FL_DEVICE void prefetch_maps(const Source& source) {
    hw::prefetch_tensor_map(source.map);
    if constexpr (has_edge_map<Source>)
      if (source.extent % own_rows) hw::prefetch_tensor_map(source.edge_map);
  }

  FL_DEVICE u32 own_part(u32 tile, int box) const {
    return tile + box * Tile::box_bytes + first_row * Tile::box_width;
  }
  template <class Into, int Rank>
  FL_DEVICE void load(Into into, int box, const TensorMap& map, const int (&at)[Rank]) const {
    if constexpr (same<Into, IntoL2>)
      hw::tma_prefetch(map, at);
    else if constexpr (Operand::sharers == 1)
      hw::tma_load(own_part(into.tile, box), map, at, into.barrier);
    else
      hw::tma_multicast(own_part(into.tile, box), map, at, into.barrier, ranks);
  }
};

// TMA takes several times as long over a row that lies outside the array. So what lies past the end of M or N
// is left out where it can be, and the stage keeps whatever it held: those sums are never stored.
template <class Operand, class Source>
struct TmaMatrixLoader : TmaLoader<Operand> {
  using Tile = typename Operand::Tile;
  const TensorMap* map;
  int boxes = Tile::boxes;

  FL_DEVICE TmaMatrixLoader(const Source& source, const Work& work)
      : TmaLoader<Operand>(work), map(&source.map) {
    const int left = greater(0, source.extent - Operand::start(work.tile));
    if constexpr (Tile::mn_major) {
      boxes = lesser<u32>(boxes, (u32(left) + Tile::box_columns - 1) / Tile::box_columns);
      this->bytes = boxes * Tile::box_bytes;
    } else if constexpr (has_edge_map<Source>) {
      if (left < this->first_row + this->own_rows) map = &source.edge_map;
      if (left <= this->first_row) boxes = 0;
      this->bytes = lesser(left, Tile::rows) * Tile::row_bytes;
    }
  }

  template <class Into>
  FL_DEVICE void load_step(Into into) {
    Position& next = this->next;
    FL_UNROLL
    for (int box = 0; box < Tile::boxes; ++box) {
      const TmaCoordinates from(next.moved(0, box * Tile::box_columns));
      if (box < boxes) this->load(into, box, *map, from.at);
    }
    (Tile::mn_major ? next.row : next.column) += Tile::depth;
  }
};
