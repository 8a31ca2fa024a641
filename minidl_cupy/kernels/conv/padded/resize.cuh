// Copies matrices into wider or narrower ones, filling up with zeros. It pads channels to whole 16-byte vectors, and
// crops them again. A thread writes one vector, and gathers its elements one at a time through L1.
#pragma once
#include <kernels/kit/common.cuh>

namespace conv::padded {

template <class T> struct Resize {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1, COUNT = 16 / sizeof(T), MAX_COPIES = 3;

  struct Copy {
    const T* source;
    T* target;
    int source_rows, source_columns, target_size, end_block;
    FastDivmod target_columns;
  };
  struct Params { Copy copies[MAX_COPIES]; };

  static DEVICE void run(const Params& p) {
    int index = 0, first_block = 0;
    while (blockIdx.x >= p.copies[index].end_block) first_block = p.copies[index++].end_block;
    const Copy& copy = p.copies[index];
    const int first = ((blockIdx.x - first_block) * THREADS + threadIdx.x) * COUNT;
    int row = first, column = copy.target_columns.divmod(row);
    Vector<T, COUNT> values = {};
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      if (row < copy.source_rows && column < copy.source_columns) values[i] = copy.source[row * copy.source_columns + column];
      if (++column == copy.target_columns.value) column = 0, ++row;
    }
    if (first + COUNT <= copy.target_size) return store_vector(copy.target + first, values);
    UNROLLED for (int i = 0; i < COUNT; ++i)
      if (first + i < copy.target_size) copy.target[first + i] = values[i];
  }
};
}  // namespace conv::padded
