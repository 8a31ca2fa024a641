// A batch of channels-last images, as the 2-D depthwise kernels read it.
#pragma once
#include <common.cuh>

template <class T> struct Images {
  const T* data;
  int height, width;

  // Only the address is formed, so the row and column may lie outside the image.
  DEVICE const T* at(int sample, int row, int column, int channel, int channels) const {
    return data + (i64(sample * height + row) * width + column) * channels + channel;
  }
};

// The images cut into patches of `rows` x `columns` pixels.
struct Patches {
  struct Patch { int sample, row, column; };

  Divisor across, down;
  int rows, columns, count;

  DEVICE Patch operator[](int index) const {
    const int column = across.peel(index) * columns, row = down.peel(index) * rows;
    return {index, row, column};
  }
};

// Bit i is set if 0 <= first + i < limit, for i below `count`, which is at most 63.
DEVICE u64 bits_within(int first, int count, int limit) {
  const int begin = min(max(-first, 0), count), end = max(min(limit - first, count), 0);
  return ((1ull << end) - 1) & ~((1ull << begin) - 1);
}
