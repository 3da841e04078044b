// Loads a convolution's operands with TMA: an image through its im2col mode, and filters tap by tap.
#pragma once
#include "load/matrix_tma.cuh"
#include "load/patches.cuh"

// K runs over the taps and their channels or, if the tile is MN-major, over the positions. Each of the tile's
// boxes then has a tap of its own.
template <class Operand, class Source>
struct TmaPatchLoader : TmaLoader<Operand> {
  using Tile = typename Operand::Tile;
  // Where a box lies within a patch.
  struct Place {
    int channel;
    u32 offsets;  // Across in the lower half, and down in the upper.
  };
  // An MN-major tile's boxes stay in place from step to step. Finding each takes two divisions, with which
  // the producer cannot keep up. So it keeps as many as its registers allow.
  static constexpr int kept = Tile::mn_major ? lesser(Tile::boxes, size_of<Config::A> == 4 ? 8 : 4) : 0;

  const Source& source;
  Corner corner;
  Tap tap;
  Place places[greater(1, kept)];

  FL_DEVICE TmaPatchLoader(const Source& source, const Work& work)
      : TmaLoader<Operand>(work),
        source(source),
        corner(source, this->next.row),
        tap(source, this->next.column) {
    FL_UNROLL
    for (int box = 0; box < kept; ++box) places[box] = place_of(box);
  }

  FL_DEVICE Place place_of(int box) const {
    Tap own = tap;
    if constexpr (Tile::mn_major) {
      // Columns past the last tap are never stored, but their offsets must stay in range.
      own = Tap(source, this->next.column + box * Tile::box_columns);
      own.at[0] = lesser(own.at[0], source.taps[0].value - 1);
    } else {
      own.channel += box * Tile::box_columns;
    }
    return {this->next.batch[0] * source.group_step + own.channel,
            u32(own.offset(source, 1) + (own.offset(source, 0) << 16))};
  }

  template <class Into>
  FL_DEVICE void load_step(Into into) {
    Position& next = this->next;
    FL_UNROLL
    for (int box = 0; box < Tile::boxes; ++box) {
      const Place place = box < kept ? places[box] : place_of(box);
      const int at[4] = {place.channel, corner.at[1], corner.at[0], corner.image};
      const u16 across = place.offsets, down = place.offsets >> 16;
      if constexpr (same<Into, IntoL2>)
        hw::tma_prefetch_im2col(source.map, at, across, down);
      else if constexpr (Operand::sharers == 1)
        hw::tma_load_im2col(this->own_part(into.tile, box), source.map, at, across, down, into.barrier);
      else
        hw::tma_multicast_im2col(this->own_part(into.tile, box), source.map, at, across, down, into.barrier,
                                 this->ranks);
    }
    if constexpr (Tile::mn_major)
      corner = Corner(source, next.row += Tile::depth);
    else
      tap.advance(source);
  }
};

// Channels are a separate axis of the tensor map, so a tap's last step reads zeros past the last channel.
template <class Operand, class Source>
struct TmaFilterLoader : TmaLoader<Operand> {
  using Tile = typename Operand::Tile;
  const Source& source;
  Tap tap;

  FL_DEVICE TmaFilterLoader(const Source& source, const Work& work)
      : TmaLoader<Operand>(work), source(source), tap(source, work.first_step * Config::tile_k) {}

  template <class Into>
  FL_DEVICE void load_step(Into into) {
    const Position& first = this->next;
    const int row = Tile::mn_major ? tap.channel + this->first_row : first.row;
    const int column = Tile::mn_major ? first.column : tap.channel;
    FL_UNROLL
    for (int box = 0; box < Tile::boxes; ++box) {
      const int at[5] = {column + box * Tile::box_columns, row, tap.at[1], tap.at[0], first.batch[0]};
      this->load(into, box, source.map, at);
    }
    tap.advance(source);
  }
};
