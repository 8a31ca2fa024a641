// Tensor cores need one channel's pixels side by side, so a patch of channels-last pixels is turned into one plane for
// each channel in shared memory. Planes are made of 16-byte units of 8 pixels. A thread moves 8 pixels of 8 channels at
// a time and transposes them in its registers, so that every access, on both sides, is 16 bytes wide.
#pragma once
#include <kernels/conv/depthwise/image.cuh>

namespace conv::depthwise {

using Unit = Vector<u32, 4>;

// Row `index` of the transpose of an 8x8 matrix of 16-bit elements.
DEVICE Unit transposed_row(const Unit (&rows)[8], int index) {
  Unit result;
  UNROLLED for (int i = 0; i < 4; ++i) result[i] = __byte_perm(rows[2 * i][index / 2], rows[2 * i + 1][index / 2], index % 2 ? 0x7632 : 0x5410);
  return result;
}

// Where a unit's first pixel lies in its patch.
struct UnitPlace { int row, column; };

// The pixels of a sample that a plane shows. Beyond `rows` x `columns`, and outside the image, it holds zeros.
struct View { int sample, top, left, rows, columns; };

// Layout has UNITS, and `place(unit)`. Block x takes channels x * CHANNELS on.
template <class Layout, int CHANNELS, int THREADS, bool EARLY> struct Planes {
  static constexpr int OCTETS = CHANNELS / 8, UNITS_AT_ONCE = THREADS / OCTETS;
  static constexpr int SIZE = CHANNELS * Layout::UNITS + 8;  // in units
  static constexpr int LATE_TURNS = (Layout::UNITS + UNITS_AT_ONCE - 1) / UNITS_AT_ONCE - EARLY;
  using Pixels = Unit[8];

  Unit* start;
  Pixels early;

  // Each octet of channels is skewed, so that the threads that move one unit of all octets use different banks.
  DEVICE Unit* operator[](int channel) const { return start + channel * Layout::UNITS + channel / 8 * (8 / OCTETS); }

  static DEVICE int my_octet() { return threadIdx.x % OCTETS; }
  static DEVICE int my_first_unit() { return threadIdx.x / OCTETS; }
  static DEVICE int my_channel() { return blockIdx.x * CHANNELS + 8 * my_octet(); }

  template <class T> static DEVICE void read(Pixels& pixels, const Images<T>& images, int channels, const View& view, int unit) {
    unit = opaque(unit);
    const UnitPlace place = Layout::place(unit);
    const int row = view.top + place.row, column = view.left + place.column;
    const bool wanted = unit < Layout::UNITS && place.row < view.rows && u32(row) < u32(images.height) && my_channel() < channels;
    const u32 inside = wanted ? bits_within<u32>(column, 8, min(images.width, view.left + view.columns)) : 0;
    const T* first = images.at(view.sample, row, column, my_channel(), channels);
    UNROLLED for (int i = 0; i < 8; ++i) {
      const Unit* source = reinterpret_cast<const Unit*>(pixels_on(first, i, channels * sizeof(T)));
      pixels[i] = {};
      if (inside >> i & 1) pixels[i] = *source;
    }
  }

  DEVICE void write(const Pixels& pixels, int unit) const {
    if (unit >= Layout::UNITS) return;
    UNROLLED for (int i = 0; i < 8; ++i) (*this)[8 * my_octet()][i * Layout::UNITS + unit] = transposed_row(pixels, i);
  }

  // A load has two halves. If EARLY, the first brings each thread's first unit to its registers, while the planes are
  // still in use. What that leaves is sent for to L2: there the blocks of all slabs, which work on the same patch,
  // take some rows each, with all their channels.
  template <class T> DEVICE void begin_load(const Images<T>& images, int channels, const View& view) {
    if constexpr (EARLY) read(early, images, channels, view, my_first_unit());
    if constexpr (LATE_TURNS > 0) {
      const int left = max(view.left, 0), columns = min(images.width, view.left + view.columns) - left;
      const int first_row = max(view.top, 0) + warp_index() * gridDim.x + blockIdx.x;
      if (lane_index() || columns <= 0) return;
      NOT_UNROLLED for (int row = first_row; row < min(images.height, view.top + view.rows); row += THREADS / WARP * gridDim.x) {
        prefetch_bytes_to_l2(images.at(view.sample, row, left, 0, channels), columns * channels * sizeof(T));
      }
    }
  }

  // A thread keeps up to MAX_IN_FLIGHT units of 8 channels in flight.
  template <int MAX_IN_FLIGHT, class T> DEVICE void finish_load(const Images<T>& images, int channels, const View& view) const {
    constexpr int IN_FLIGHT = LATE_TURNS > 1 ? MAX_IN_FLIGHT : 1;
    if constexpr (EARLY) write(early, my_first_unit());
    NOT_UNROLLED for (int first = my_first_unit() + EARLY * UNITS_AT_ONCE; LATE_TURNS && first < Layout::UNITS; first += IN_FLIGHT * UNITS_AT_ONCE) {
      Pixels pixels[IN_FLIGHT];
      UNROLLED for (int turn = 0; turn < IN_FLIGHT; ++turn) read(pixels[turn], images, channels, view, first + turn * UNITS_AT_ONCE);
      UNROLLED for (int turn = 0; turn < IN_FLIGHT; ++turn) write(pixels[turn], first + turn * UNITS_AT_ONCE);
    }
  }
};
}  // namespace conv::depthwise
