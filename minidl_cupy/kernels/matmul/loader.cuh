// Fills an operand's tile, one step of the sum at a time. A thread owns one 16-byte chunk in each of several rows,
// and reads it in vectors of VECTOR elements, the most that the channel count keeps aligned.
//
// If DIRECT, cp.async carries the vectors from global to shared memory while the thread goes on computing. Otherwise,
// and always for 2-byte vectors, which cp.async cannot move, they pass through registers.
#pragma once
#include <kernels/kit/tiles.cuh>

template <class Matrix, class Layout, int VECTOR, bool DIRECT, int THREADS> struct Loader {
  using T = typename Matrix::Element;
  static constexpr bool TRANSPOSED = Layout::TRANSPOSED, ASYNC = DIRECT && VECTOR * sizeof(T) >= 4;
  static constexpr int CHUNK = 16 / sizeof(T), VECTORS = CHUNK / VECTOR;
  static constexpr int CHUNKS_IN_A_ROW = Layout::COLUMNS / CHUNK, ROW_STEP = THREADS / CHUNKS_IN_A_ROW, ROWS = Layout::ROWS / ROW_STEP;
  static_assert(ROWS * ROW_STEP == Layout::ROWS);

  const Matrix matrix;
  const int lines;
  const int first_row = threadIdx.x / CHUNKS_IN_A_ROW, first_column = threadIdx.x % CHUNKS_IN_A_ROW * CHUNK;
  // The side of the matrix that belongs to the product's tile is resolved once; the summed side at every step.
  Choose<TRANSPOSED, typename Matrix::Column, typename Matrix::Row> fixed[TRANSPOSED ? VECTORS : ROWS];

  // The tile begins at `first` of the product's `extent`. What overhangs it is zeros.
  DEVICE Loader(const Matrix& matrix, int first, int extent) : matrix(matrix), lines(extent - first) {
#pragma unroll
    for (int i = 0; i < (TRANSPOSED ? VECTORS : ROWS); ++i) {
      if constexpr (TRANSPOSED) fixed[i] = matrix.column(first + first_column + i * VECTOR);
      else fixed[i] = matrix.row(first + first_row + i * ROW_STEP);
    }
  }

  // Loads the terms from `first` on. Those from `end` on are zeros. `in_bounds` is the plan's proof that no tap of
  // any cell falls in the padding.
  DEVICE void load(char* tile, int first, int end, bool in_bounds) const {
    if (VECTORS == 1 && in_bounds && lines >= (TRANSPOSED ? Layout::COLUMNS : Layout::ROWS) && first + Layout::DEPTH <= end) copy<false>(tile, first, end);
    else copy<true>(tile, first, end);
  }

  template <bool CHECKED> DEVICE void copy(char* tile, int first, int end) const {
    Vector<Vector<T, VECTOR>, VECTORS> held[ROWS];
    const auto move = [&](int r, int v, const auto& row, const auto& column, bool exists) {
      const bool valid = !CHECKED || (exists & matrix.inside(row, column));
      const u32 target = shared_address(tile) + Layout::offset(first_row + r * ROW_STEP, first_column) + v * VECTOR * sizeof(T);
      if constexpr (ASYNC) copy_async<VECTOR * sizeof(T)>(target, matrix.at(row, column), valid);
      else held[r][v] = valid ? load_vector<VECTOR>(matrix.at(row, column)) : Vector<T, VECTOR>{};
    };
#pragma unroll
    for (int outer = 0; outer < (TRANSPOSED ? ROWS : VECTORS); ++outer) {
      if constexpr (TRANSPOSED) {
        const int term = first + first_row + outer * ROW_STEP;
        const auto row = matrix.row(term);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) move(outer, v, row, fixed[v], term < end && first_column + v * VECTOR < lines);
      } else {
        const int term = first + first_column + outer * VECTOR;
        const auto column = matrix.column(term);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) move(r, outer, fixed[r], column, term < end && first_row + r * ROW_STEP < lines);
      }
    }
    if constexpr (!ASYNC) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) store_vector(Layout::at(tile, first_row + r * ROW_STEP, first_column), bit_cast<Vector<T, CHUNK>>(held[r]));
    }
  }
};
