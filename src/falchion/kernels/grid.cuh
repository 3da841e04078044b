// The CTAs that belong to one GEMM: the whole grid, unless the launch runs a list (see schedule/list.cuh).
#pragma once
#include "hw/thread.cuh"

template <class P, class = void>
constexpr bool is_listed = false;
template <class P>
constexpr bool is_listed<P, decltype(void(&P::first_block))> = true;

template <class P>
FL_DEVICE int own_block_index(const P& p) {
  if constexpr (is_listed<P>)
    return hw::block_index() - p.first_block;
  else
    return hw::block_index();
}

template <class P>
FL_DEVICE int own_block_count(const P& p) {
  if constexpr (is_listed<P>)
    return p.blocks;
  else
    return hw::block_count();
}
