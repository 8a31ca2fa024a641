// Tensor cores need one channel's pixels side by side, so a patch of channels-last pixels is turned into one plane for
// each channel in shared memory. Planes are made of 16-byte units of 8 pixels. A thread moves 8 pixels of 8 channels at
// a time and transposes them in its registers, so that every access, on both sides, is 16 bytes wide.
#pragma once
#include <conv/depthwise/image.cuh>

using Unit = Vector<u32, 4>;

// Row `index` of the transpose of an 8x8 matrix of 16-bit elements.
DEVICE Unit transposed_row(const Unit (&rows)[8], int index) {
  Unit result;
#pragma unroll
  for (int i = 0; i < 4; ++i) result[i] = __byte_perm(rows[2 * i][index / 2], rows[2 * i + 1][index / 2], index % 2 ? 0x7632 : 0x5410);
  return result;
}

// Where a unit's first pixel lies in its patch.
struct UnitPlace { int row, column; };

// The pixels of a sample that a plane shows. Beyond `rows` x `columns`, and outside the image, it holds zeros.
struct View { int sample, top, left, rows, columns; };

// Layout has UNITS, and `place(unit)`. Block x takes channels x * CHANNELS on.
template <class Layout, int CHANNELS, int THREADS> struct Planes {
  static constexpr int OCTETS = CHANNELS / 8, UNITS_AT_ONCE = THREADS / OCTETS;
  static constexpr int SIZE = CHANNELS * Layout::UNITS + 8;  // in units
  Unit* start;

  // Each octet of channels is skewed, so that the threads that move one unit of all octets use different banks.
  DEVICE Unit* operator[](int channel) const { return start + channel * Layout::UNITS + channel / 8 * (8 / OCTETS); }

  static DEVICE int my_octet() { return threadIdx.x % OCTETS; }
  static DEVICE int my_first_unit() { return threadIdx.x / OCTETS; }
  static DEVICE int my_channel() { return blockIdx.x * CHANNELS + 8 * my_octet(); }

  template <class T> static DEVICE void read_unit(Unit (&pixels)[8], const Images<T>& images, int channels, const View& view, int unit) {
    const UnitPlace place = Layout::place(unit);
    const int row = view.top + place.row, column = view.left + place.column;
    const bool wanted = unit < Layout::UNITS && place.row < view.rows && u32(row) < u32(images.height) && my_channel() < channels;
    const u32 inside = wanted ? bits_within<u32>(column, 8, min(images.width, view.left + view.columns)) : 0;
    const T* first = images.at(view.sample, row, column, my_channel(), channels);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Unit* source = reinterpret_cast<const Unit*>(pixels_on(first, i, channels * sizeof(T)));
      pixels[i] = {};
      if (inside >> i & 1) pixels[i] = *source;
    }
  }

  // Each thread keeps BATCH units of 8 channels in flight.
  template <int BATCH, class T> DEVICE void load(const Images<T>& images, int channels, const View& view) const {
#pragma unroll 1
    for (int first = my_first_unit(); first < Layout::UNITS; first += BATCH * UNITS_AT_ONCE) {
      Unit pixels[BATCH][8];
#pragma unroll
      for (int turn = 0; turn < BATCH; ++turn) read_unit(pixels[turn], images, channels, view, first + turn * UNITS_AT_ONCE);
#pragma unroll
      for (int turn = 0; turn < BATCH; ++turn) {
        const int unit = first + turn * UNITS_AT_ONCE;
        if (unit >= Layout::UNITS) break;
#pragma unroll
        for (int i = 0; i < 8; ++i) (*this)[8 * my_octet()][i * Layout::UNITS + unit] = transposed_row(pixels[turn], i);
      }
    }
  }

  template <class T> static DEVICE void prefetch(const Images<T>& images, int channels, const View& view) {
    constexpr int SECTORS = (OCTETS + 1) / 2, MAX_COLUMNS = 64, ROWS_AT_ONCE = THREADS / (SECTORS * MAX_COLUMNS);
    const int channel = blockIdx.x * CHANNELS + threadIdx.x % SECTORS * 16;
    const int column = max(view.left, 0) + threadIdx.x / SECTORS % MAX_COLUMNS;
    if (channel >= channels || column >= min(images.width, view.left + view.columns)) return;
    int row = max(view.top, 0) + threadIdx.x / (SECTORS * MAX_COLUMNS);
    const T* source = images.at(view.sample, row, column, channel, channels);
#pragma unroll 1
    for (; row < min(images.height, view.top + view.rows); row += ROWS_AT_ONCE) {
      prefetch_to_l2(source);
      source = pixels_on(source, ROWS_AT_ONCE * images.width, channels * sizeof(T));
    }
  }
};
