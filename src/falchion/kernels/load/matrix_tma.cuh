// Loads a matrix operand with TMA, step by step along K. One thread issues all the loads.
#pragma once
#include "hw/tma.cuh"
#include "load/operands.cuh"

// A second tensor map, whose box has only the in-bounds rows of the first map's last box. It is blank if that
// box is full.
template <class Source, class = void>
constexpr bool has_edge_map = false;
template <class Source>
constexpr bool has_edge_map<Source, decltype(void(&Source::edge_map))> = true;

// A load's destination: a stage's tile, whose barrier counts the bytes, or only L2.
struct IntoStage {
  u32 tile, barrier;
};
struct IntoL2 {};

// The base of the TMA loaders. Each CTA that needs a tile loads some of its rows and multicasts them to all.
template <class Operand>
struct TmaLoader {
  using Tile = typename Operand::Tile;
  static constexpr int own_rows = Tile::rows / Operand::sharers;

  Position next;
  int first_row;
  u16 ranks = 0;
  int bytes = Tile::bytes;  // A step's transaction bytes, from this CTA and its peers together.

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

// TMA is several times slower on an out-of-bounds row. So rows past the end of M or N are skipped where
// possible, and the stage keeps its old contents there. Those accumulators are never stored.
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
