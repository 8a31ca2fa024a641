// Copies windows of row-major matrices to shared memory, as they are: no channel is padded and nothing is reordered.
#pragma once
#include <common.cuh>

struct Window {
  const char* matrix;
  int matrix_rows, matrix_bytes;  // its extent; what lies outside arrives as zeros
  int first_row, first_byte;      // may be negative
  int rows, bytes;
};

// UNIT divides `matrix_bytes`, `first_byte` and `bytes`, so that each copy is wholly inside the matrix or wholly
// outside. A thread stays in one column, which leaves two additions for each copy. The caller commits the copies.
template <int UNIT, int THREADS> DEVICE void copy_window(char* target, int pitch, const Window& window) {
  constexpr int BATCH = UNIT == 2 ? 8 : 1;  // two bytes cannot move asynchronously, so several loads share one wait
  const u32 units = window.bytes / UNIT, lanes = min(units, u32(THREADS));
  const int rows_at_once = THREADS / lanes, own_row = threadIdx.x / lanes;
  if (THREADS % lanes && own_row >= rows_at_once) return;
  for (u32 done = 0; done < units; done += lanes) {
    const int byte = (done + threadIdx.x % lanes) * UNIT;
    if (byte >= window.bytes) return;
    const u32 readable_rows = u32(window.first_byte + byte) < u32(window.matrix_bytes) ? window.matrix_rows : 0;
    const char* source = window.matrix + i64(window.first_row + own_row) * window.matrix_bytes + (window.first_byte + byte);
    char* column = target + own_row * pitch + byte;
    for (int base = 0; base < window.rows; base += BATCH * rows_at_once) {
      u16 held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int row = base + i * rows_at_once + own_row;
        const bool readable = u32(window.first_row + row) < readable_rows;
        if constexpr (UNIT == 2) held[i] = readable ? *reinterpret_cast<const u16*>(source) : 0;
        else if (row < window.rows) copy_async<UNIT>(shared_address(column) + base * pitch, source, readable);
        source += i64(rows_at_once) * window.matrix_bytes;
      }
      if constexpr (UNIT == 2) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int above = base + i * rows_at_once;
          if (above + own_row < window.rows) *reinterpret_cast<u16*>(column + above * pitch) = held[i];
        }
      }
    }
  }
}

// A word as the tensor cores should get it.
template <class T> DEVICE u32 as_operand(u32 word) { return same_type<T, float> ? round_to_tf32(word) : word; }

// An element's bits, or zero without a read if it does not exist.
template <class T> DEVICE u32 element_bits(const T* element, bool exists = true) {
  return exists ? *reinterpret_cast<const Choose<sizeof(T) == 2, u16, u32>*>(element) : 0;
}
