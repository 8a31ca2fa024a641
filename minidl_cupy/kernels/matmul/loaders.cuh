// How the threads of a block fill an operand's tile, which has EXTENT of M or N, from a matrix. K runs along the matrix's
// rows, or if TRANSPOSED down its columns.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

// A matrix resolves a row's number and a column's once. The element where they cross lies `within` a `line` of memory,
// and lines are `pitch` elements apart. Adjacent columns are adjacent in memory. An element that is not `inside` is zero.
template <class T> struct DenseMatrix {
  using Row = int;
  using Column = int;
  const T* data;
  int pitch;

  DEVICE Row row(int index) const { return index; }
  DEVICE Column column(int index) const { return index; }
  DEVICE bool inside(Row, Column) const { return true; }
  DEVICE int line(Row row, Column) const { return row; }
  DEVICE int within(Column column) const { return column; }
};

template <class Matrix> DEVICE auto element_of(const Matrix& matrix, const typename Matrix::Row& row, const typename Matrix::Column& column) {
  return matrix.data + matrix.within(column) + i64(matrix.line(row, column)) * matrix.pitch;
}

// For any alignment. A thread owns 16 bytes in each of several rows, and reads them in vectors of VECTOR elements, the
// most that stay aligned. They go by cp.async where the card has it, and else through registers, as 2-byte vectors must.
template <class BlockMma, class Matrix, int EXTENT, bool TRANSPOSED, int VECTOR> struct TileLoader {
  using T = typename BlockMma::T;
  using Tile = OperandTile<T, EXTENT, TRANSPOSED>;
  static constexpr bool ASYNC = BlockMma::CP_ASYNC && VECTOR * sizeof(T) >= 4;
  static constexpr int OWN_COLUMNS = 16 / sizeof(T), VECTORS = OWN_COLUMNS / VECTOR, ACROSS = Tile::COLUMNS / OWN_COLUMNS;
  static constexpr int ROW_STEP = BlockMma::THREADS / ACROSS, OWN_ROWS = Tile::ROWS / ROW_STEP;
  static_assert(OWN_ROWS * ROW_STEP == Tile::ROWS);

  const Matrix matrix;
  const int mn_left;  // of the matrix's M or N, from the tile's first on
  const int first_row = threadIdx.x / ACROSS, first_column = threadIdx.x % ACROSS * OWN_COLUMNS;
  // The M or N side is resolved once, and the K side at every K tile.
  Choose<TRANSPOSED, typename Matrix::Column, typename Matrix::Row> fixed[TRANSPOSED ? VECTORS : OWN_ROWS];

  // What overhangs `mn_end` is zeros.
  DEVICE TileLoader(const Matrix& matrix, int mn_begin, int mn_end) : matrix(matrix), mn_left(mn_end - mn_begin) {
    UNROLLED for (int i = 0; i < (TRANSPOSED ? VECTORS : OWN_ROWS); ++i) {
      if constexpr (TRANSPOSED) fixed[i] = matrix.column(mn_begin + first_column + i * VECTOR);
      else fixed[i] = matrix.row(mn_begin + first_row + i * ROW_STEP);
    }
  }

  // Loads the K tile at `k_begin`, with zeros from `k_end` on.
  DEVICE void load(char* tile, int k_begin, int k_end, bool all_inside) const {
    if (VECTORS == 1 && all_inside && mn_left >= EXTENT && k_begin + Tile::TILE_K <= k_end) copy<false>(tile, k_begin, k_end);
    else copy<true>(tile, k_begin, k_end);
  }

  template <bool CHECKED> DEVICE void copy(char* tile, int k_begin, int k_end) const {
    Vector<Vector<T, VECTOR>, VECTORS> held[OWN_ROWS];
    const auto move = [&](int r, int v, const auto& row, const auto& column, bool exists) {
      const bool valid = !CHECKED || (exists & matrix.inside(row, column));
      const u32 target = shared_address(tile) + Tile::offset(first_row + r * ROW_STEP, first_column) + v * VECTOR * sizeof(T);
      if constexpr (ASYNC) cp_async<VECTOR * sizeof(T)>(target, element_of(matrix, row, column), valid);
      else held[r][v] = valid ? load_vector<VECTOR>(element_of(matrix, row, column)) : Vector<T, VECTOR>{};
    };
    if constexpr (TRANSPOSED) {
      UNROLLED for (int r = 0; r < OWN_ROWS; ++r) {
        const int k = k_begin + first_row + r * ROW_STEP;
        const auto row = matrix.row(k);
        UNROLLED for (int v = 0; v < VECTORS; ++v)
          move(r, v, row, fixed[v], k < k_end && first_column + v * VECTOR < mn_left);
      }
    } else {
      UNROLLED for (int v = 0; v < VECTORS; ++v) {
        const int k = k_begin + first_column + v * VECTOR;
        const auto column = matrix.column(k);
        UNROLLED for (int r = 0; r < OWN_ROWS; ++r)
          move(r, v, fixed[r], column, k < k_end && first_row + r * ROW_STEP < mn_left);
      }
    }
    if constexpr (!ASYNC) {
      UNROLLED for (int r = 0; r < OWN_ROWS; ++r)
        store_vector(Tile::at(tile, first_row + r * ROW_STEP, first_column), bit_cast<Vector<T, OWN_COLUMNS>>(held[r]));
    }
  }
};
}  // namespace matmul
