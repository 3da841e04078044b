// The tiles of A and B that make up one stage of a pipeline.
#pragma once
#include "schedule/work.cuh"
#include "shared_tile.cuh"

using TileA = OperandTile<Config::StoredA, Config::tile_m, Config::tile_k / Config::a_packing,
                          Config::a_mn_major, Config::a_widest_box>;
using TileB =
    OperandTile<Config::B, Config::tile_n, Config::tile_k, Config::b_mn_major, Config::b_widest_box>;

// Every tile starts on a multiple of the swizzle's period.
constexpr int b_offset = (TileA::bytes + 1023) / 1024 * 1024;
constexpr int stage_bytes = b_offset + (TileB::bytes + 1023) / 1024 * 1024;

// The traits in which A and B differ.
struct OperandA {
  using Tile = TileA;
  static constexpr int sharers = Config::cluster_n;    // How many CTAs of a cluster need the same tile,
  static constexpr int rank_step = Config::cluster_m;  // and how far apart their ranks are.
  static FL_DEVICE int start(const Position& tile) { return tile.row; }
};
struct OperandB {
  using Tile = TileB;
  static constexpr int sharers = Config::cluster_m;
  static constexpr int rank_step = 1;
  static FL_DEVICE int start(const Position& tile) { return tile.column; }
};

// Where the first tile of `work` starts in the operand as it is stored, with contiguous rows.
template <class Operand>
FL_DEVICE Position stored_position(const Work& work) {
  const int mn = Operand::start(work.tile), k = work.group.first_k + work.first_step * Operand::Tile::depth;
  Position position = work.tile;
  position.row = Operand::Tile::mn_major ? k : mn;
  position.column = Operand::Tile::mn_major ? mn : k;
  return position;
}
