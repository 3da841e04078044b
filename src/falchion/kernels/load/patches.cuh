// Coordinates in an image's im2col matrix, which is never materialised. It has a row for each position of the
// filter and, for each tap, a run of channels that is padded to whole tiles or boxes.
#pragma once
#include "load/operands.cuh"

// A column of that matrix.
struct Tap {
  int at[2], channel;  // Down, then across.

  template <class Source>
  FL_DEVICE Tap(const Source& source, int column) {
    int all[3];
    unravel(column, source.taps, all);
    at[0] = all[0], at[1] = all[1], channel = all[2];
  }

  // Advances by one K step, with no division.
  template <class Source>
  FL_DEVICE void advance(const Source& source) {
    channel += Config::tile_k;
    const bool next_tap = channel >= source.taps[2].value;
    const bool next_row = next_tap && at[1] + 1 == source.taps[1].value;
    channel -= next_tap ? source.taps[2].value : 0;
    at[1] = next_row ? 0 : at[1] + next_tap;
    at[0] += next_row;
  }

  // The offset from a patch's corner, in pixels.
  template <class Source>
  FL_DEVICE int offset(const Source& source, int axis) const {
    return source.windows[axis].first_tap + at[axis] * source.windows[axis].dilation;
  }
};

// A row of that matrix: the pixel at the patch's top left, which may lie in the padding.
struct Corner {
  int image, at[2];

  template <class Source>
  FL_DEVICE Corner(const Source& source, int row) {
    int all[3];
    unravel(row, source.positions, all);
    image = all[0];
    FL_UNROLL
    for (int axis = 0; axis < 2; ++axis)
      at[axis] = source.windows[axis].lowest + all[1 + axis] * source.windows[axis].stride;
  }
};

// The pixel that a row and a tap select, for loaders that do not use TMA.
struct Pixel {
  i64 offset;
  bool inside;

  template <class Source>
  FL_DEVICE Pixel(const Source& source, const Corner& corner, const Tap& tap) {
    const int y = corner.at[0] + tap.offset(source, 0), x = corner.at[1] + tap.offset(source, 1);
    offset = corner.image * source.strides[0] + y * source.strides[1] + x * source.strides[2];
    inside = (tap.at[0] < source.taps[0].value) & (corner.image < source.extents[0]) &
             (u32(y) < u32(source.extents[1])) & (u32(x) < u32(source.extents[2]));
  }
};
