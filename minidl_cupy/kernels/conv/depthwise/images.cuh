// A batch of channels-last images, as the 2-D depthwise kernels read it.
#pragma once
#include <kernels/kit/common.cuh>

namespace conv::depthwise {

template <class T> struct Images {
  const T* data;
  int height, width;

  // Only the address is formed, so the row and column may lie outside the image.
  DEVICE const T* at(int sample, int row, int column, int channel, int channels) const {
    return data + (i64(sample * height + row) * width + column) * channels + channel;
  }
};

// In bytes, and from two 32-bit factors, this is one instruction.
template <class T> DEVICE const T* pixels_on(const T* first, int pixels, int pixel_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(first) + i64(pixel_bytes) * pixels);
}

struct Tile { int sample, row, column; };  // of its first pixel

// The images cut into work tiles of `rows` x `columns` pixels.
struct Tiling {
  FastDivmod across, down;
  int rows, columns, tiles;

  DEVICE Tile operator[](int index) const {
    const int column = across.divmod(index) * columns, row = down.divmod(index) * rows;
    return {index, row, column};
  }
};

// The whole block copies `count` elements, WIDTH at a time, with many loads in flight.
template <int WIDTH, class T> DEVICE void copy_to_shared(T* target, const T* source, int count) {
  constexpr int IN_FLIGHT = 8;
  const int step = blockDim.x * WIDTH;
  NOT_UNROLLED for (int first = threadIdx.x * WIDTH; first < count; first += IN_FLIGHT * step) {
    Vector<T, WIDTH> values[IN_FLIGHT];
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) values[i] = load_vector<WIDTH>(source + min(first + i * step, count - WIDTH));
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * step < count) store_vector(target + first + i * step, values[i]);
    }
  }
  __syncthreads();
}

// Calls `visit(i)` for i below both COUNT and `limit`. The usual case has no test for each i.
template <int COUNT, class Visit> DEVICE void for_first(int limit, Visit visit) {
  if (limit >= COUNT) {
    UNROLLED for (int i = 0; i < COUNT; ++i) visit(i);
  } else {
    UNROLLED for (int i = 0; i < COUNT - 1; ++i) {
      if (i < limit) visit(i);
    }
  }
}

// Bit i is set if 0 <= first + i < limit, for i below `count`, which is below the width of Bits.
template <class Bits> DEVICE Bits bits_within(int first, int count, int limit) {
  const int begin = min(max(-first, 0), count), end = max(min(limit - first, count), 0);
  return ((Bits(1) << end) - 1) & ~((Bits(1) << begin) - 1);
}
}  // namespace conv::depthwise
