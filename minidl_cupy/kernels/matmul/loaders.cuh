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
  // Sees a thread's rows together, if it keeps them for all of K.
  template <int COUNT> DEVICE void prepare(Row (&)[COUNT]) const {}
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

// For the interleaved loop: whole vectors of 16 bytes, of a matrix that spans less than 32 GiB. It has no branch, so
// its instructions fill the gaps between MMAs. Eight threads take 128 adjacent bytes. A thread has few indices of K,
// since those must be resolved at every K tile, and as many of M or N as that leaves.
template <class BlockMma, class Matrix, int EXTENT, bool TRANSPOSED> struct VectorLoader {
  using T = typename BlockMma::T;
  using Tile = OperandTile<T, EXTENT, TRANSPOSED, BlockMma::K_BYTES / sizeof(T)>;
  static constexpr int THREADS = BlockMma::THREADS, VECTOR = 16 / sizeof(T), ROW_VECTORS = Tile::COLUMNS / VECTOR;
  static constexpr int WANTED = THREADS > 8 * Tile::ROWS ? THREADS / Tile::ROWS : 8, ACROSS = ROW_VECTORS < WANTED ? ROW_VECTORS : WANTED;
  static constexpr int ROW_STEP = THREADS / ACROSS, OWN_ROWS = (Tile::ROWS + ROW_STEP - 1) / ROW_STEP;
  static constexpr int COLUMN_STEP = ACROSS * VECTOR, OWN_COLUMNS = ROW_VECTORS / ACROSS, COPIES = OWN_ROWS * OWN_COLUMNS;
  // Or else they are taps, and `inside` keeps even those past the last within memory. Their results are never stored.
  static constexpr bool COLUMNS_ADJOIN = same_type<typename Matrix::Column, int>;

  const Matrix matrix;
  const int first_row = threadIdx.x / ACROSS, first_column = threadIdx.x % ACROSS * VECTOR;
  const int first_k = TRANSPOSED ? first_row : first_column, first_mn = TRANSPOSED ? first_column : first_row;
  const int mn_left;  // from the thread's first on, as is `k_left`
  int k_left;
  typename Matrix::Row rows[OWN_ROWS];
  typename Matrix::Column columns[OWN_COLUMNS];
  Vector<u32, 4> held[COPIES];  // on their way, where the card has no cp.async

  DEVICE VectorLoader(const Matrix& matrix, int mn_begin, int mn_end) : matrix(matrix), mn_left(mn_end - mn_begin - first_mn) {
    resolve<!TRANSPOSED>(mn_begin + first_mn);
    if constexpr (!TRANSPOSED) matrix.prepare(rows);
  }
  template <bool ROWS> DEVICE void resolve(int first) {
    if constexpr (ROWS) { UNROLLED for (int r = 0; r < OWN_ROWS; ++r) rows[r] = matrix.row(first + r * ROW_STEP); }
    else { UNROLLED for (int c = 0; c < OWN_COLUMNS; ++c) columns[c] = matrix.column(first + c * COLUMN_STEP); }
  }
  // Turns to the K tile at `k_begin`, which has zeros from `k_end` on.
  DEVICE void seek(int k_begin, int k_end) { resolve<TRANSPOSED>(k_begin + first_k), k_left = k_end - k_begin - first_k; }

  DEVICE bool has_work() const { return ROW_STEP <= Tile::ROWS || first_row < Tile::ROWS; }
  // The swizzle repeats from one of a thread's vectors to the next, so they lie at constant distances.
  DEVICE int offset(int i) const {
    static_assert(OWN_ROWS == 1 || ROW_STEP % 8 == 0);
    return Tile::offset(first_row, first_column) + i / OWN_COLUMNS * ROW_STEP * Tile::PITCH + i % OWN_COLUMNS * ACROSS * 16;
  }
  // A row's share of the distance and a column's are counted apart, in vectors, so that the side of M or N is worked out
  // before the loop and takes one register. They may wrap around, but not their sum.
  DEVICE const T* source(int r, int c) const {
    const u32 pitch = matrix.pitch / VECTOR;
    const auto& column = columns[COLUMNS_ADJOIN ? 0 : c];
    const u32 down = matrix.line(rows[r], {}) * pitch, across = matrix.line({}, column) * pitch + u32(matrix.within(column)) / VECTOR;
    return matrix.data + i64(int(down + across)) * VECTOR + (COLUMNS_ADJOIN ? c * COLUMN_STEP : 0);
  }

  // Starts one of PARTS equal parts of the K tile. Loads into registers all start with the first, to be in time for `land`.
  template <int PARTS> DEVICE void start(char* tile, int part) {
    UNROLLED for (int i = 0; i < COPIES; ++i) {
      if (part != (BlockMma::CP_ASYNC ? i * PARTS / COPIES : 0) || !has_work()) continue;
      const int r = i / OWN_COLUMNS, c = i % OWN_COLUMNS;
      const bool has_row = r * ROW_STEP < (TRANSPOSED ? k_left : mn_left);
      const bool has_column = TRANSPOSED ? !COLUMNS_ADJOIN || c * COLUMN_STEP < mn_left : c * COLUMN_STEP < k_left;
      const bool valid = has_row & has_column & matrix.inside(rows[r], columns[c]);
      if constexpr (BlockMma::CP_ASYNC) cp_async<16>(shared_address(tile) + offset(i), source(r, c), valid);
      else held[i] = valid ? load_vector<4>(reinterpret_cast<const u32*>(source(r, c))) : Vector<u32, 4>{};
    }
  }
  DEVICE void land(char* tile) const {
    if constexpr (!BlockMma::CP_ASYNC) {
      if (!has_work()) return;
      UNROLLED for (int i = 0; i < COPIES; ++i) store_vector(reinterpret_cast<u32*>(tile + offset(i)), held[i]);
    }
  }
};

template <class BlockMma, class Matrix, int EXTENT, bool TRANSPOSED, int VECTOR>
using Loader = Choose<BlockMma::INTERLEAVED, VectorLoader<BlockMma, Matrix, EXTENT, TRANSPOSED>, TileLoader<BlockMma, Matrix, EXTENT, TRANSPOSED, VECTOR>>;
}  // namespace matmul
