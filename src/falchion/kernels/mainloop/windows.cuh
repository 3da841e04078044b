// The arguments of a prologue that is fused into the mainloop, such as scales. Each has one value per `Span`
// elements of K.
//
// The mainloop is issue-bound and address arithmetic is costly. So the four lanes that share two rows each
// load different values, up to four steps' worth (a window), and exchange them by shuffles. Loads run one
// window ahead.
#pragma once
#include "convert.cuh"
#include "load/blocks.cuh"

template <int Span>
struct WindowShape {
  static constexpr int count = Config::tile_k / Span;     // A row's values in one step.
  static constexpr int held = 2 * greater(1, count / 4);  // By each lane: value i is for row i % 2.
  static constexpr int steps = greater(1, 4 / count);
};

// Loads a lane's share of each window.
template <class T, int Span>
struct WindowLoader {
  using Shape = WindowShape<Span>;
  int rows[2];
  T next[Shape::held];

  // `at` is the thread's first row and first K. Out-of-bounds reads are clamped to the last value.
  template <class Array>
  FL_DEVICE void start(const Params& p, const Array& array, Position at) {
    const int row = at.row, k = at.column;
    FL_UNROLL
    for (int half = 0; half < 2; ++half) {
      at.row = lesser(row + 8 * half, p.m - 1);
      rows[half] = row_start(array, at);
    }
    fetch(p, array, k - Shape::steps * Config::tile_k);
  }

  // Loads the window after the one that starts at `k`.
  template <class Array>
  FL_DEVICE void fetch(const Params& p, const Array& array, int k) {
    FL_UNROLL
    for (int i = 0; i < Shape::held; ++i) {
      int offset = rows[i % 2];
      if constexpr (has_blocks<Array>) {
        const int own = k + Shape::steps * Config::tile_k + (i / 2 * 4 + hw::lane_index() % 4) * Span;
        offset += along_row(array, lesser(own, p.k - 1));
      }
      next[i] = hw::load_global(array.data + offset);
    }
  }
};

// Holds a lane's share of the window, and gives every lane the values of the current step.
template <class T, int Span>
struct Window {
  using Shape = WindowShape<Span>;
  T held[Shape::held], now[2][Shape::count];
  u32 steps = 0;

  FL_DEVICE bool is_due() const { return steps % Shape::steps == 0; }
  FL_DEVICE void advance() {
    const int first = (hw::lane_index() & ~3) + steps++ % Shape::steps * Shape::count;
    // The plus sign widens a small integer to the 4 bytes that a shuffle moves.
    FL_UNROLL
    for (int i = 0; i < 2 * Shape::count; ++i)
      now[i % 2][i / 2] = T(hw::shuffle(+held[i / 8 * 2 + i % 2], first + i / 2 % 4));
  }
  FL_DEVICE T at(int half, int k) const { return now[half][k / Span]; }
};

template <class T, int Span>
struct WindowedInput : WindowLoader<T, Span>, Window<Wide<T>, Span> {
  template <class Array>
  FL_DEVICE void step(const Params& p, const Array& array, int k) {
    if (this->is_due()) {
      FL_UNROLL
      for (int i = 0; i < WindowShape<Span>::held; ++i) this->held[i] = widen(this->next[i]);
      this->fetch(p, array, k);
    }
    this->advance();
  }
};

// One value for all of K.
template <class T>
struct WindowedInput<T, 0> : WindowLoader<T, Config::tile_k> {
  template <class Array>
  FL_DEVICE void step(const Params&, const Array&, int) {}
  FL_DEVICE Wide<T> at(int half, int) const { return widen(this->next[half]); }
};
