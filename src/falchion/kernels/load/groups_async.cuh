// Loads one group's range of K with cp.async, and fills in zeros for the neighbouring groups.
#pragma once
#include "load/matrix_async.cuh"

template <class Operand>
struct AsyncGroupLoader : AsyncMatrixLoader<Operand> {
  using Base = AsyncMatrixLoader<Operand>;
  using Tile = typename Base::Tile;
  using T = typename Base::T;

  int early;  // How far this thread is before the group's start, which happens only in the first step.

  template <class Matrix>
  FL_DEVICE AsyncGroupLoader(const Matrix& matrix, const Work& work) : Base(matrix, work) {
    const int k = work.group.first_k + (Tile::mn_major ? this->row : this->column);
    early = work.group.begin - k;
    (Tile::mn_major ? this->rows_left : this->columns_left) = work.group.end - k;
  }

  FL_DEVICE void load_step(u32 tile, bool wanted) {
    if (early <= 0) return Base::load_step(tile, wanted);
    FL_NO_UNROLL
    for (int down = 0; this->row + down < Tile::rows; down += Base::rows_per_pass) {
      const u32 to = tile + Tile::offset(this->row + down, this->column);
      const T* source = this->from + down * this->row_stride;
      const bool inside = down < this->rows_left && early < (Tile::mn_major ? down + 1 : Base::vector);
      const int count = inside ? greater(0, lesser(Base::vector, this->columns_left)) : 0;
      if (Tile::mn_major || count == 0) {
        hw::copy_async(to, source, count * size_of<T>);
      } else {
        // cp.async can zero-fill the end of a vector, but not its start.
        Vector<T, Base::vector> elements;
        FL_UNROLL
        for (int e = 0; e < Base::vector; ++e)
          elements[e] = early <= e && e < count ? hw::load_global(source + e) : T{};
        hw::store_shared(to, bit_cast<Bytes16>(elements));
      }
    }
    early = 0;
    (Tile::mn_major ? this->rows_left : this->columns_left) -= Tile::depth;
    this->from += Tile::depth * (Tile::mn_major ? this->row_stride : 1);
  }
};
