// Multiplies two operand tiles with FMAs: for float64, for full float32, and for cards before sm_80. Each of 16 x 16
// threads holds a 4 x 4 patch of a 64 x 64 product, in two pairs of columns.
#pragma once
#include <kernels/kit/tiles.cuh>

template <class T_, bool DIRECT_> struct PlainCores {
  using T = T_;
  using Sum = Compute<T>;
  static constexpr int ROWS = 64, COLUMNS = 64, THREADS = 256, STAGES = 3;
  static constexpr bool DIRECT = DIRECT_;
  static constexpr int TERMS = sizeof(T) == 8 ? 2 : 4;  // read at a time

  const int first_row = threadIdx.x / 16 * 2, first_column = threadIdx.x % 16 * 2;
  Sum sums[4][4] = {};

  static DEVICE int line_of(int first, int i) { return first + i / 2 * 32 + i % 2; }

  template <class Layout> static DEVICE void load_patch(Sum (&patch)[4][TERMS], char* tile, int first, int depth) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (!Layout::TRANSPOSED) {
        const auto terms = convert<Sum>(load_vector<TERMS>(Layout::at(tile, line_of(first, i), depth)));
#pragma unroll
        for (int k = 0; k < TERMS; ++k) patch[i][k] = terms[k];
      } else if (i % 2 == 0) {
#pragma unroll
        for (int k = 0; k < TERMS; ++k) {
          const auto pair = convert<Sum>(load_vector<2>(Layout::at(tile, depth + k, line_of(first, i))));
          patch[i][k] = pair[0], patch[i + 1][k] = pair[1];
        }
      }
    }
  }

  // A step is summed apart and then added, so that rounding errors grow with the steps and not with the terms.
  template <class Left, class Right, class Refill> DEVICE void multiply(char* left_tile, char* right_tile, Refill refill) {
    refill(0), refill(1);
    Sum step[4][4] = {};
#pragma unroll 2
    for (int depth = 0; depth < Left::DEPTH; depth += TERMS) {
      Sum left[4][TERMS], right[4][TERMS];
      load_patch<Left>(left, left_tile, first_row, depth);
      load_patch<Right>(right, right_tile, first_column, depth);
#pragma unroll
      for (int k = 0; k < TERMS; ++k)
#pragma unroll
        for (int cell = 0; cell < 16; ++cell) step[cell / 4][cell % 4] += left[cell / 4][k] * right[cell % 4][k];
    }
#pragma unroll
    for (int cell = 0; cell < 16; ++cell) sums[cell / 4][cell % 4] += step[cell / 4][cell % 4];
  }

  template <class Visit> DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int j = 0; j < 4; j += 2)
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(line_of(first_row, i), line_of(first_column, j), Vector<Sum, 2>{sums[i][j], sums[i][j + 1]});
  }
};
