// Tensor cores need one channel's pixels side by side, so a tile of channels-last pixels is transposed into one plane
// for each channel in shared memory. Planes are made of 16-byte vectors of 8 pixels. A thread moves 8 pixels of an octet
// of channels at a time, and transposes them in its registers, so that every access on both sides is 16 bytes wide.
#pragma once
#include <kernels/conv/depthwise/images.cuh>
#include <kernels/kit/fragments.cuh>

namespace conv::depthwise {

using Vector16 = Vector<u32, 4>;

// Row `index` of the transpose of an 8x8 matrix of 16-bit elements.
DEVICE Vector16 transposed_row(const Vector16 (&rows)[8], int index) {
  Vector16 result;
  const u32 halves = index % 2 ? 0x7632 : 0x5410;  // the high ones, or the low
  UNROLLED for (int i = 0; i < 4; ++i) result[i] = __byte_perm(rows[2 * i][index / 2], rows[2 * i + 1][index / 2], halves);
  return result;
}

// Where a vector's first pixel lies in its plane.
struct Position { int row, column; };

// The pixels of a sample that a plane shows. Beyond `rows` x `columns`, and outside the image, it holds zeros.
struct View { int sample, top, left, rows, columns; };

// Layout has VECTORS, and `place(vector)`. The last 8 are for the skew of `Planes`.
template <class Layout, int CHANNELS> constexpr int PLANES_VECTORS = CHANNELS * Layout::VECTORS + 8;

// Block x takes the channels from x * CHANNELS on.
template <class Layout, int CHANNELS, int THREADS, bool EARLY> struct Planes {
  static constexpr int OCTETS = CHANNELS / 8, AT_ONCE = THREADS / OCTETS;
  static constexpr int LATE_LOADS = (Layout::VECTORS + AT_ONCE - 1) / AT_ONCE - EARLY;
  using Pixels = Vector16[8];

  Vector16* start;
  Pixels early;

  // Each octet of channels is skewed, so that the threads that move one vector of all octets use different banks.
  DEVICE Vector16* operator[](int channel) const { return start + channel * Layout::VECTORS + channel / 8 * (8 / OCTETS); }

  static DEVICE int my_octet() { return threadIdx.x % OCTETS; }
  static DEVICE int my_first_vector() { return threadIdx.x / OCTETS; }
  static DEVICE int my_channel() { return blockIdx.x * CHANNELS + 8 * my_octet(); }

  template <class T>
  static DEVICE void read(Pixels& pixels, const Images<T>& images, int channels, const View& view, int vector) {
    vector = opaque(vector);
    const Position place = Layout::place(vector);
    const int row = view.top + place.row, column = view.left + place.column;
    const bool row_exists = vector < Layout::VECTORS && place.row < view.rows && u32(row) < u32(images.height);
    const bool wanted = row_exists && my_channel() < channels;
    const u32 inside = wanted ? bits_within<u32>(column, 8, min(images.width, view.left + view.columns)) : 0;
    const T* first = images.at(view.sample, row, column, my_channel(), channels);
    UNROLLED for (int i = 0; i < 8; ++i) {
      const Vector16* source = reinterpret_cast<const Vector16*>(pixels_on(first, i, channels * sizeof(T)));
      pixels[i] = {};
      if (inside >> i & 1) pixels[i] = *source;
    }
  }

  DEVICE void write(const Pixels& pixels, int vector) const {
    if (vector >= Layout::VECTORS) return;
    UNROLLED for (int i = 0; i < 8; ++i) (*this)[8 * my_octet()][i * Layout::VECTORS + vector] = transposed_row(pixels, i);
  }

  // A load has two halves. If EARLY, the first brings each thread's first vector to its registers, while the planes are
  // still in use. The rest is prefetched to L2: the blocks along x, which work on the same tile, take some rows
  // each, with all their channels.
  template <class T> DEVICE void begin_load(const Images<T>& images, int channels, const View& view) {
    if constexpr (EARLY) read(early, images, channels, view, my_first_vector());
    if constexpr (LATE_LOADS > 0) {
      const int left = max(view.left, 0), columns = min(images.width, view.left + view.columns) - left;
      const int first_row = max(view.top, 0) + warp_index() * gridDim.x + blockIdx.x;
      if (columns <= 0) return;
      NOT_UNROLLED for (int row = first_row; row < min(images.height, view.top + view.rows); row += THREADS / WARP * gridDim.x)
        prefetch_bytes_to_l2(images.at(view.sample, row, left, 0, channels), columns * channels * sizeof(T));
    }
  }

  // A thread keeps up to MAX_IN_FLIGHT vectors of 8 channels in flight.
  template <int MAX_IN_FLIGHT, class T> DEVICE void finish_load(const Images<T>& images, int channels, const View& view) const {
    constexpr int IN_FLIGHT = LATE_LOADS > 1 ? MAX_IN_FLIGHT : 1;
    if constexpr (EARLY) write(early, my_first_vector());
    const int first_late = my_first_vector() + EARLY * AT_ONCE;
    NOT_UNROLLED for (int first = first_late; LATE_LOADS && first < Layout::VECTORS; first += IN_FLIGHT * AT_ONCE) {
      Pixels pixels[IN_FLIGHT];
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) read(pixels[i], images, channels, view, first + i * AT_ONCE);
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) write(pixels[i], first + i * AT_ONCE);
    }
  }
};
}  // namespace conv::depthwise
