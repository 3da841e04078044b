// Loads one group's range of K with TMA, from an operand that has a row for each K.
//
// The tensor map has two axes over the same rows: the outer one selects the row that the inner one counts
// from. Counted from the group's start, earlier rows have negative coordinates, which TMA fills with zeros.
// The last step ends at the group's end. So no other group is read, and no tensor map is modified.
#pragma once
#include "load/matrix_tma.cuh"

template <class Operand, class Source>
struct TmaGroupLoader : TmaMatrixLoader<Operand, Source> {
  static_assert(Operand::Tile::mn_major && Config::k_alignment == 1);

  FL_DEVICE TmaGroupLoader(const Source& source, const Work& work)
      : TmaMatrixLoader<Operand, Source>(source, work) {
    this->next.batch[0] = work.group.begin;
    this->next.row -= work.group.begin;
  }
};
