// A reshape that merges axes of its operand, read one element at a time.
#pragma once
#include <compiler/codegen/elements.cuh>

// The offset of position `at` on a merged axis, given the stride and size of each part, the innermost first.
template <class Index> DEVICE Index merged_offset(Index at, Index stride) { return at * stride; }
template <class Index, class Size, class... Outer> DEVICE Index merged_offset(Index at, Index stride, Size size, Outer... outer) {
  const Index inner = size.divmod(at);
  return inner * stride + merged_offset<Index>(at, outer...);
}

template <int COUNT, class T, class Offset> DEVICE Vector<T, COUNT> load_lanes(const T* source, Offset offset_of) {
  Vector<T, COUNT> values;
  EACH_LANE values[i] = source[offset_of(i)];
  return values;
}
