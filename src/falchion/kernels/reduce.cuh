// The second phase of an epilogue's reduction: combines the chunks' results, which form a dense (terms,
// results) matrix of `size` elements. Its last row may be short.
#pragma once
#include "divide.cuh"
#include "epilogue/reducers.cuh"
#include "grid.cuh"
#include "hw/memory.cuh"

template <class T>
FL_DEVICE T finished(const T& total) {
  return total;
}

// A CTA takes `width` results, a power of two. Its threads divide up the terms, then do a tree reduction.
template <class Reducer, class Out, int Threads, class Term = typename Reducer::Value>
FL_DEVICE void reduce(const Params& p) {
  using T = typename Reducer::Value;
  const int thread = hw::thread_index();
  const int result = own_block_index(p) * p.width + thread % p.width, helpers = Threads / p.width;
  const Term* partials = reinterpret_cast<const Term*>(p.partials);
  hw::await_earlier_kernels();

  constexpr int at_once = 8;
  T total = Reducer::identity();
  const i64 step = i64(helpers) * p.results, size = result < p.results ? p.size : 0;
  for (i64 first = i64(thread / p.width) * p.results + result; first < size; first += at_once * step) {
    T terms[at_once];
    FL_UNROLL
    for (int i = 0; i < at_once; ++i) {
      const i64 at = first + i * step;
      terms[i] = at < size ? T(hw::load_global(partials + at)) : Reducer::identity();
    }
    FL_UNROLL
    for (const T term : terms) total = Reducer::combine(total, term);
  }

  const u32 own = hw::shared_base() + thread * size_of<T>;
  for (int half = Threads / 2; half >= p.width; half /= 2) {
    if (thread >= half && thread < 2 * half) hw::store_shared(own, total);
    hw::sync_block();
    if (thread < half) total = Reducer::combine(total, hw::load_shared<T>(own + half * size_of<T>));
  }

  if (thread < p.width && result < p.results) {
    int at[sizeof(p.strides) / sizeof(i64)];
    unravel(result, p.extents, at);
    hw::store_global(p.out + dot(at, p.strides), convert<Out>(finished(total)));
  }
}
