// NCHW arrays in a swapped convolution, whose columns run through the pixels of one image after another.
#pragma once
#include "divide.cuh"

// Such an array's `column_stride` is a struct, and `address_of` multiplies a column by it as by any other.
template <class Planes>
FL_DEVICE auto operator*(int column, const Planes& planes) -> decltype(+planes.image_stride) {
  const auto [image, pixel] = divide(column, planes.pixels);
  return image * planes.image_stride + pixel * planes.pixel_stride;
}
