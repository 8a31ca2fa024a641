// The matrix product for every card, type and alignment.
//
//   Tile        BlockMma's, of one matrix of the batch and one split of K. A block takes one.
//   Pipeline    The multistage main loop, on two DenseMatrix operands that are read in vectors of VECTOR_A and VECTOR_B.
//   Bound by    the tensor cores or the FMAs; by L2 in small tiles; and where vectors are short, by the issue of loads.
#pragma once
#include <kernels/kit/epilogue.cuh>
#include <kernels/matmul/multistage.cuh>
#include <kernels/matmul/work.cuh>

namespace matmul {

template <class BlockMma, bool TRANSPOSED_A, bool TRANSPOSED_B, int VECTOR_A, int VECTOR_B, int VECTOR, class Epilogue>
struct General {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  static constexpr int TILE_K = ROW_BYTES / sizeof(T);  // what K is split in

  struct Operand {
    const T* data;
    i64 batch_strides[BATCH_AXES];
    int pitch;
  };
  struct Params {
    Operand a, b;
    Compute<T>* workspace;  // or null, if K is not split
    int m, n, k, m_tiles;
    Work work;
    Epilogue epilogue;
  };

  static DEVICE DenseMatrix<T> matrix_of(const Params& p, const Operand& operand, int batch) {
    const T* data = operand.data;
    UNROLLED for (int axis = 0; axis < BATCH_AXES; ++axis) data += p.work.batch_sizes[axis].divmod(batch) * operand.batch_strides[axis];
    return {data, operand.pitch};
  }

  static DEVICE void run(const Params& p) {
    const TileGrid::WorkTile tile = p.work.grid.locate(blockIdx.x, TILE_M, TILE_N);
    const KRange k_tiles = p.work.k_splits.range(tile.split);
    const Loader<BlockMma, DenseMatrix<T>, TILE_M, TRANSPOSED_A, VECTOR_A> a(matrix_of(p, p.a, tile.batch), tile.first_m, p.m);
    const Loader<BlockMma, DenseMatrix<T>, TILE_N, TRANSPOSED_B, VECTOR_B> b(matrix_of(p, p.b, tile.batch), tile.first_n, p.n);
    BlockMma mma;
    multistage_main_loop(mma, a, b, k_tiles.begin * TILE_K, min(k_tiles.end * TILE_K, p.k), true);

    const int first_row = p.work.result_matrix(tile) * p.m + tile.first_m, rows = p.m - tile.first_m, columns = p.n - tile.first_n;
    if (!p.workspace) {
      const int slot = tile.batch * p.m_tiles + tile.first_m / TILE_M;
      return store_tile<VECTOR, SharedStorage::BYTES>(p.epilogue, mma, [&](int m) { return m < rows ? first_row + m : -1; }, tile.first_n, columns, slot);
    }
    store_partial<VECTOR>(mma, p.workspace, p.n, first_row, tile.first_n, rows, columns);
  }
};
}  // namespace matmul
