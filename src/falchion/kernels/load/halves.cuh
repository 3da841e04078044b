// Loads B where the epilogue splits N in two. A tile holds the same columns of both halves, side by side, so
// that each thread has both of an element's accumulators.
#pragma once
#include "load/operands.cuh"

struct HalfOfB : OperandB {
  using Tile =
      OperandTile<Config::B, Config::tile_n / 2, Config::tile_k, Config::b_mn_major, Config::b_widest_box>;
  static_assert(Tile::box_width == TileB::box_width && (Tile::mn_major || Tile::boxes == 1));
  static FL_DEVICE int start(const Position& tile) { return u32(tile.column) / 2; }
};

// `Params::b` is an array of two matrices.
template <class Loader>
struct AsyncHalvesLoader {
  Loader first, second;

  template <class Source>
  FL_DEVICE AsyncHalvesLoader(const Source (&halves)[2], const Work& work)
      : first(halves[0], work), second(halves[1], work) {}

  template <class... Others>
  FL_DEVICE void load_step(u32 tile, Others... others) {
    first.load_step(tile, others...);
    second.load_step(tile + HalfOfB::Tile::bytes, others...);
  }
};

// As in load/buffered.cuh, for each half.
template <class Loader>
struct Buffered;
template <class Loader>
struct Buffered<AsyncHalvesLoader<Loader>> : AsyncHalvesLoader<Buffered<Loader>> {
  using AsyncHalvesLoader<Buffered<Loader>>::AsyncHalvesLoader;
};

template <class Source>
Source half_of(const Source (&)[2]);

template <class Loader>
struct TmaHalvesLoader : AsyncHalvesLoader<Loader> {
  using AsyncHalvesLoader<Loader>::AsyncHalvesLoader;
  const int bytes = this->first.bytes + this->second.bytes;

  template <class Source>
  static FL_DEVICE void prefetch_maps(const Source (&halves)[2]) {
    for (const Source& half : halves) Loader::prefetch_maps(half);
  }

  template <class Into>
  FL_DEVICE void load_step(Into into) {
    this->first.load_step(into);
    if constexpr (sizeof(Into) > 1) into.tile += HalfOfB::Tile::bytes;  // IntoL2 has no address.
    this->second.load_step(into);
  }
};
