// The matrix product for every card, type and alignment.
//
//   Tile        BlockMma's, of one matrix of the batch and one split of K.
//   Pipeline    The interleaved loop, or the plain one on operands that are read in vectors of VECTOR_A and VECTOR_B.
//   Bound by    the tensor cores or the FMAs; by L2 in small tiles; and where vectors are short, by the issue of loads.
#pragma once
#include <kernels/matmul/warp_stores.cuh>
#include <kernels/matmul/work.cuh>

namespace matmul {

template <class BlockMma, bool TRANSPOSED_A, bool TRANSPOSED_B, int VECTOR_A, int VECTOR_B, int VECTOR, class Epilogue>
struct General {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  static constexpr int TILE_K = ROW_BYTES / sizeof(T);  // what K is split in
  static constexpr bool MAY_BE_EMPTY = false, GATHERS_STATISTICS = Epilogue::GATHERS_STATISTICS;

  struct Params {
    StridedMatrices<T> a, b;
    Compute<T>* workspace;  // or null, if K is not split
    int m, n, k, m_tiles;
    Work work;
    PersistentScheduler scheduler;
    Epilogue epilogue;
  };

  struct WorkTile : TileGrid::WorkTile { KRange k; int k_tiles; };

  static DEVICE WorkTile locate(const Params& p, int number) {
    const TileGrid::WorkTile tile = p.work.grid.locate(number, TILE_M, TILE_N);
    const KRange k_tiles = p.work.k_splits.range(tile.split), k{k_tiles.begin * TILE_K, min(k_tiles.end * TILE_K, p.k)};
    return {tile, k, int(ceil_div(u32(max(k.end - k.begin, 1)), BlockMma::K_BYTES / sizeof(T)))};
  }

  static DEVICE void finish(const Params& p, const WorkTile& tile, BlockMma& mma, char* scratch) {
    const int first_row = p.work.result_matrix(tile) * p.m + tile.first_m, rows = p.m - tile.first_m, columns = p.n - tile.first_n;
    if (p.workspace) return store_partial_tile<VECTOR>(mma, scratch, p.workspace, p.n, first_row, tile.first_n, rows, columns);
    const int slot = tile.batch * p.m_tiles + tile.first_m / TILE_M;
    store_result_tile<VECTOR>(p.epilogue, mma, scratch, AdjacentRows{first_row, rows}, tile.first_n, columns, slot);
  }

  static DEVICE void run_plain(const Params& p) {
    const WorkTile tile = locate(p, blockIdx.x);
    const TileLoader<BlockMma, DenseMatrix<T>, TILE_M, TRANSPOSED_A, VECTOR_A> a({p.work.matrix_of(p.a, tile.batch), p.a.pitch}, tile.first_m, p.m);
    const TileLoader<BlockMma, DenseMatrix<T>, TILE_N, TRANSPOSED_B, VECTOR_B> b({p.work.matrix_of(p.b, tile.batch), p.b.pitch}, tile.first_n, p.n);
    BlockMma mma;
    plain_loop(mma, a, b, tile.k.begin, tile.k.end, true);
    finish(p, tile, mma, shared_memory());
  }

  static DEVICE void run_interleaved(const Params& p) {
    DenseLoader<BlockMma, TILE_M, TRANSPOSED_A> a(p.a.pitch);
    DenseLoader<BlockMma, TILE_N, TRANSPOSED_B> b(p.b.pitch);
    const auto aim = [&](const WorkTile& tile) {
      a.aim(p.work.matrix_of(p.a, tile.batch), {tile.first_m, p.m, tile.k.begin, tile.k.end});
      b.aim(p.work.matrix_of(p.b, tile.batch), {tile.first_n, p.n, tile.k.begin, tile.k.end});
    };
    const auto store = [&](const WorkTile& tile, BlockMma& mma, char* scratch) { finish(p, tile, mma, scratch); };
    interleaved_loop<BlockMma>(p.scheduler, a, b, [&](int number) { return locate(p, number); }, aim, store);
  }

  static DEVICE void run(const Params& p) {
    if constexpr (BlockMma::INTERLEAVED) run_interleaved(p);
    else run_plain(p);
  }
};
}  // namespace matmul
