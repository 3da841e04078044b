// Staging copies, which put an array in a layout that the mainloops can read.
#pragma once
#include "convert.cuh"
#include "divide.cuh"
#include "epilogue/reducers.cuh"
#include "grid.cuh"
#include "hw/memory.cuh"

constexpr int copy_rank = sizeof(Params::from_strides) / sizeof(i64);

// A funnel shift: the 16 bytes that start `skip` bytes into `low` and continue in `high`.
FL_DEVICE Bytes16 shifted(const Bytes16& low, const Bytes16& high, int skip) {
  u32 words[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  // Two rounds of selects keep the words in registers; indexing at run time would not.
  FL_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = skip & 8 ? words[i + 2] : words[i];
  FL_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = skip & 4 ? words[i + 1] : words[i];
  Bytes16 result;
  FL_UNROLL
  for (int i = 0; i < 4; ++i) result[i] = u32((u64(words[i + 1]) << 32 | words[i]) >> (skip & 3) * 8);
  return result;
}

// Copies contiguous rows of any alignment to aligned rows, padded to whole vectors. The last axis counts
// vectors. Each is extracted from the two aligned vectors that it straddles, so all accesses are 16 bytes.
template <class T, int Threads, int PerThread, class P>
FL_DEVICE void realign(const P& p) {
  constexpr int vector = 16 / size_of<T>;
  const int first = own_block_index(p) * Threads * PerThread + hw::thread_index();
  hw::await_earlier_kernels();

  Bytes16 low[PerThread], high[PerThread];
  int skip[PerThread];
  T* to[PerThread];
  FL_UNROLL
  for (int i = 0; i < PerThread; ++i) {
    int at[copy_rank];
    unravel(lesser(first + i * Threads, p.vectors - 1), p.extents, at);
    const int column = at[copy_rank - 1] * vector;
    const T* from = p.from + dot(at, p.from_strides);
    to[i] = p.to + dot(at, p.to_strides);
    skip[i] = int(reinterpret_cast<u64>(from) % 16);
    if (column > 0 && column + 2 * vector <= p.columns) {
      const auto* aligned = reinterpret_cast<const Bytes16*>(from - skip[i] / size_of<T>);
      low[i] = hw::load_global(aligned);
      high[i] = hw::load_global(aligned + 1);
    } else {
      // At a row's ends, those two vectors would be out of bounds.
      Vector<T, vector> elements;
      FL_UNROLL
      for (int e = 0; e < vector; ++e) elements[e] = column + e < p.columns ? hw::load_global(from + e) : T{};
      low[i] = bit_cast<Bytes16>(elements);
      high[i] = {};
      skip[i] = 0;
    }
  }
  FL_UNROLL
  for (int i = 0; i < PerThread; ++i)
    if (first + i * Threads < p.vectors)
      hw::store_global(reinterpret_cast<Bytes16*>(to[i]), shifted(low[i], high[i], skip[i]));
}

// Copies image rows with few channels to aligned rows, with zero padding after each pixel's channels and at
// both ends. The last of `extents` counts vectors.
template <class T, int Threads, class P>
FL_DEVICE void pad_rows(const P& p) {
  constexpr int vector = 16 / size_of<T>;
  const int index = own_block_index(p) * Threads + hw::thread_index();
  hw::await_earlier_kernels();
  if (index >= p.vectors) return;
  int at[3];
  unravel(index, p.extents, at);
  const T* row = p.from + at[0] * p.from_strides[0] + at[1] * p.from_strides[1];
  Vector<T, vector> elements;
  FL_UNROLL
  for (int e = 0; e < vector; ++e) {
    const Division place = divide(at[2] * vector + e, p.padded_channels);
    const int x = place.quotient - p.left, channel = place.remainder;
    const bool inside = u32(x) < u32(p.width) && channel < p.channels;
    elements[e] = inside ? hw::load_global(row + x * p.from_strides[2] + channel * p.from_strides[3]) : T{};
  }
  hw::store_global(reinterpret_cast<Bytes16*>(p.to) + index, bit_cast<Bytes16>(elements));
}

// col2im along a row: the gradient of reading it in overlapping windows. Each thread sums one element's
// terms.
template <class T, int Pixels, int Channels, class P>
FL_DEVICE void fold_rows(const P& p) {
  constexpr int at_once = 4;
  const int pixel = own_block_index(p) * Pixels + hw::thread_index() / Channels;
  const int channel = hw::thread_index() % Channels;
  hw::await_earlier_kernels();
  if (pixel >= p.pixels) return;
  const auto [row, x] = divide(pixel, p.width);
  // The last filter position that covers the pixel. In each earlier one, the tap is one stride further on.
  auto [position, tap] = divide(x + p.left, p.stride);
  const T* from = p.from + row * p.from_strides[0] + position * p.from_strides[1] + tap * Channels + channel;
  T sum = 0;
  FL_NO_UNROLL
  while (tap < p.taps) {
    T terms[at_once];
    FL_UNROLL
    for (int i = 0; i < at_once; ++i, --position, tap += p.stride.value, from += p.step)
      terms[i] = tap < p.taps && u32(position) < u32(p.positions) ? hw::load_global(from) : T{};
    FL_UNROLL
    for (const T term : terms) sum = SumOf<T>::combine(sum, term);
  }
  hw::store_global(p.to + i64(pixel) * Channels + channel, sum);
}
