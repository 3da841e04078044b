// The tiles of a direct convolution: a few lines of 16 pixels, for a slab of channels. A tile of the input is
// staged in shared memory once, with its halo, and every tap reads it there.
//
// The generated source defines the struct `Direct`, whose constants codegen/direct.py describes.
#pragma once
#include "divide.cuh"
#include "hw/direct.cuh"

namespace direct {

using T = Direct::Element;
constexpr int tile_pixels = 16, warps = Direct::threads / 32;

// Along one axis, output `o` and tap `r` read input (o * Stride + Skew + r * Dilation) / Phases, if that
// divides. Only strided dgrad has several phases. Both indices count from the tile's corner.
template <int Taps, int Stride, int Dilation, int Phases, int Skew>
struct Axis {
  static constexpr int taps = Taps, stride = Stride, phases = Phases;

  static constexpr int inputs(int outputs) { return input(outputs - 1, Taps - 1) + 1; }
  static constexpr int input(int output, int tap) {
    return (output * Stride + Skew + tap * Dilation) / Phases;
  }
  // The tap that joins the two, or -1.
  static constexpr int tap(int input, int output) {
    const int reach = input * Phases - Skew - output * Stride;
    return reach >= 0 && reach % Dilation == 0 && reach / Dilation < Taps ? reach / Dilation : -1;
  }
  // A phase has every `Phases`th tap.
  static constexpr int tap_of_phase(int phase, int i) {
    return (Phases - Skew - phase) % Phases + i * Phases;
  }
  static constexpr int taps_of_phase(int phase) {
    return (Taps - tap_of_phase(phase, 0) + Phases - 1) / Phases;
  }
};
using Down = Axis<Direct::taps_down, Direct::stride_down, Direct::dilation_down, Direct::phases_down,
                  Direct::skew_down>;
using Across = Axis<Direct::taps_across, Direct::stride_across, Direct::dilation_across,
                    Direct::phases_across, Direct::skew_across>;

// Pixels of an NHWC image in shared memory. Columns `Stride` apart are stored side by side, and blocks of 8
// channels are swizzled, so that a warp reads one block of successive outputs with no bank conflict.
template <int Lines, int Columns, int Stride>
struct SharedImage {
  static constexpr int pixel_bytes = Direct::channels * size_of<T>,
                       per_phase = (Columns + Stride - 1) / Stride;
  static constexpr int line_bytes = (per_phase * Stride * pixel_bytes + 127) / 128 * 128;
  static constexpr int bytes = Lines * line_bytes;

  static FL_DEVICE u32 offset(u32 column, u32 channel) {
    constexpr u32 per_row = greater(1, 128 / pixel_bytes), blocks = lesser(pixel_bytes, 128) / size_of<T> / 8;
    const u32 slot = column % Stride * per_phase + column / Stride;
    return slot * pixel_bytes + (channel ^ slot / per_row % blocks * 8) * size_of<T>;
  }

  // Each warp copies whole lines. What lies outside the image is filled with zeros.
  template <class Image>
  static FL_DEVICE void load(u32 to, const Image& source, int image, int top, int left, int first_channel) {
    constexpr int vector = 16 / size_of<T>, per_pixel = pixel_bytes / 16, per_pass = 32 / per_pixel;
    const u32 thread = hw::thread_index();
    const int line = thread / 32, column = thread % 32 / per_pixel, channel = thread % per_pixel * vector;
    const int present = source.extents[3] - first_channel - channel;
    const int y = top + line, x = left + column;
    const char* const corner =
        reinterpret_cast<const char*>(source.data + image * source.image_stride + first_channel + channel) +
        i64(y) * source.line_bytes + i64(x) * source.pixel_bytes;
    FL_UNROLL
    for (int right = 0; right < Columns; right += per_pass) {
      if (right + per_pass > Columns && column + right >= Columns) continue;
      const bool has_column = (u32(x + right) < u32(source.extents[2])) & (present > 0);
      const u32 address = to + line * line_bytes + offset(column + right, channel);
      FL_UNROLL
      for (int down = 0; down < Lines; down += warps) {
        if (down + warps > Lines && line + down >= Lines) continue;
        const bool inside = has_column & (u32(y + down) < u32(source.extents[1]));
        const char* from = corner + i64(right) * source.pixel_bytes + i64(down) * source.line_bytes;
        if constexpr (Direct::ragged_channels)
          hw::copy_async(address + down * line_bytes, from,
                         inside ? lesser(vector, present) * size_of<T> : 0);
        else
          hw::copy_async_or_zero(address + down * line_bytes, from, inside);
      }
    }
  }
};
using InputTile =
    SharedImage<Down::inputs(Direct::lines), Across::inputs(tile_pixels* Across::phases), Across::stride>;
using GradientTile = SharedImage<Direct::lines, tile_pixels, 1>;  // wgrad's dy.

// The input lines that lie between the first of an output line `line` and that of line 0.
constexpr int input_bytes_above(int line) {
  return line * Down::stride / Down::phases * InputTile::line_bytes;
}

// A tile's corner. `column` counts the pixels of one phase.
struct Tile {
  int image, line, column;

  FL_DEVICE Tile(const Params& p, int index) {
    int at[3];
    unravel(index, p.tiles, at);
    image = at[0], line = at[1] * Direct::lines, column = at[2] * tile_pixels;
  }

  FL_DEVICE void load_input(const Params& p, u32 to, int channel) const {
    const int top = p.origin[0] + line / Down::phases * Down::stride;
    InputTile::load(to, p.input, image, top, p.origin[1] + column * Across::stride, channel);
  }
};

}  // namespace direct
