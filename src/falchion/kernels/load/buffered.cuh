// Volta and Turing have no cp.async. There a thread loads its part of a K step into registers, and stores it
// to shared memory one step later, so that the math in between hides the load's latency.
#pragma once
#include "load/matrix_async.cuh"

// An operand with such a tile makes any of the cp.async loaders fill registers instead.
template <class Tile>
struct RegisterTile : Tile {};
template <class Operand>
struct InRegisters : Operand {
  using Tile = RegisterTile<typename Operand::Tile>;
};

template <class Tile>
struct AsyncLoader<RegisterTile<Tile>> : AsyncLoader<Tile> {
  using Base = AsyncLoader<Tile>;
  using T = typename Tile::Element;
  static constexpr int passes = greater(1, Tile::rows / Base::rows_per_pass);

  Bytes16 held[passes];
  int skipped = 0;  // This much of K, from the thread's position on, reads as zeros.

  FL_DEVICE bool takes_part() const { return Base::rows_per_pass <= Tile::rows || this->row < Tile::rows; }

  FL_DEVICE void copy(u32, int down, const T* from, bool inside, int columns_left) {
    Bytes16& words = held[down / Base::rows_per_pass];
    const bool is_whole = !Config::ragged_rows || columns_left >= Base::vector;
    inside = inside && takes_part() && skipped < (Tile::mn_major ? down + 1 : Base::vector);
    words = {};
    if (inside && is_whole) words = hw::load_global(reinterpret_cast<const Bytes16*>(from));
    if (inside && !is_whole) words = load_start(from, columns_left * size_of<T>);
    FL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int bytes = Tile::mn_major ? 0 : skipped * size_of<T> - 4 * i;
      words[i] &= bytes >= 4 ? 0 : ~0u << 8 * greater(bytes, 0);
    }
  }

  // A vector that reaches past the end of its row. Registers cannot be indexed, so its bytes are shifted in.
  static FL_DEVICE Bytes16 load_start(const T* from, int bytes) {
    u64 low = 0, high = 0;
    FL_NO_UNROLL
    while (bytes-- > 0) {
      high = high << 8 | low >> 56;
      low = low << 8 | hw::load_global(reinterpret_cast<const u8*>(from) + bytes);
    }
    return bit_cast<Bytes16>(Vector<u64, 2>{low, high});
  }

  FL_DEVICE void store(u32 tile) const {
    FL_UNROLL
    for (int i = 0; i < passes; ++i)
      if (takes_part())
        hw::store_shared(Tile::address(tile, this->row, this->column, i * Base::rows_per_pass), held[i]);
  }
};

// Runs a cp.async loader one step ahead of the mainloop.
template <class Loader>
struct Buffered;
template <template <class...> class Loader, class Operand, class... Rest>
struct Buffered<Loader<Operand, Rest...>> : Loader<InRegisters<Operand>, Rest...> {
  using Base = Loader<InRegisters<Operand>, Rest...>;

  int steps_left;

  template <class Source>
  FL_DEVICE Buffered(const Source& source, const Work& work) : Base(source, work), steps_left(work.steps) {
    load_first(*this, 0);
  }

  FL_DEVICE void load_step(u32 tile, bool) {
    this->store(tile);
    load_next();
  }

 private:
  FL_DEVICE void load_next() { Base::load_step(0, steps_left-- > 0); }

  // AsyncGroupLoader would write its first step straight to shared memory, to leave out the group before.
  template <class Self>
  static FL_DEVICE auto load_first(Self& self, int) -> decltype(void(self.early)) {
    self.skipped = self.early, self.early = 0;
    self.load_next();
    self.skipped = 0;
  }
  static FL_DEVICE void load_first(Buffered& self, long) { self.load_next(); }
};
