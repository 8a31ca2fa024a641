// The plain main loop, for every card, type and alignment, in which all threads both load and multiply: D (M x N) += A (M x K) * B (K x N).
//
//   Tile        BlockMma::TILE_M x TILE_N, by a K tile of K_BYTES. BlockMma is MmaSync, Fma or FmaFloat.
//   Pipeline    CpAsyncPipeline, with BlockMma::STAGES stages and one barrier a K tile.
//   Operands    Any matrix with DenseMatrix's interface. That is all that an implicit GEMM replaces.
#pragma once
#include <kernels/kit/pipelines.cuh>
#include <kernels/matmul/loaders.cuh>

namespace matmul {

// Where several taps share a tile of A, it has so many more rows.
constexpr int BOX_MARGIN = 32;

// After the plain loop, `store_tile` lays the result out in the place of the stages. The interleaved loop needs only those.
template <class BlockMma> struct SharedStorage {
  static constexpr int A_ROWS = BlockMma::TAPS > 1 ? BlockMma::TILE_M + BOX_MARGIN : BlockMma::TILE_M, B_AT = A_ROWS * BlockMma::K_BYTES;
  static constexpr int STAGE_BYTES = B_AT + BlockMma::TAPS * BlockMma::TILE_N * BlockMma::K_BYTES;
  static constexpr int PIPELINE_BYTES = BlockMma::STAGES * STAGE_BYTES;
  static constexpr int RESULT_BYTES = BlockMma::INTERLEAVED ? 0 : BlockMma::TILE_M * BlockMma::TILE_N * sizeof(typename BlockMma::T);
  static constexpr int BYTES = PIPELINE_BYTES < RESULT_BYTES ? RESULT_BYTES : PIPELINE_BYTES;
  char bytes[BYTES];
};

// Adds K indices `k_begin` to `k_end - 1` of A * B to the accumulators of `mma`. The loads branch around the end of K, and
// around what they need not check: `all_inside` is the plan's proof that the matrices' `inside` always holds.
template <class BlockMma, class LoaderA, class LoaderB>
DEVICE void plain_loop(BlockMma& mma, const LoaderA& a, const LoaderB& b, int k_begin, int k_end, bool all_inside) {
  using Shared = SharedStorage<BlockMma>;
  constexpr int TILE_K = LoaderA::Tile::TILE_K;
  static_assert(BlockMma::K_BYTES == ROW_BYTES);
  int next_k = k_begin;
  CpAsyncPipeline<BlockMma::STAGES, BlockMma::CP_ASYNC> pipeline{Shared::STAGE_BYTES};
  const auto load_a = [&] {
    if (next_k < k_end) a.load(shared_memory() + pipeline.writing, next_k, k_end, all_inside);
  };
  const auto load_b = [&] {
    if (next_k < k_end) b.load(shared_memory() + pipeline.writing + Shared::B_AT, next_k, k_end, all_inside);
    pipeline.producer_commit(), next_k += TILE_K;
  };
  NOT_UNROLLED for (int stage = 0; stage < BlockMma::STAGES - 1; ++stage) load_a(), load_b();
  NOT_UNROLLED for (int k = k_begin; k < k_end; k += TILE_K) {
    pipeline.consumer_wait();
    char* const stage = shared_memory() + pipeline.reading;
    mma.template multiply<typename LoaderA::Tile, typename LoaderB::Tile>(stage, stage + Shared::B_AT, load_a, load_b);
    pipeline.consumer_release();
  }
}

// Stores the `rows` x `columns` of a block's accumulators that exist, unrounded, for SplitKReduce.
template <int VECTOR, class BlockMma, class Accumulator>
DEVICE void store_partial(const BlockMma& mma, Accumulator* workspace, int pitch, int first_row, int first_column, int rows, int columns) {
  mma.for_each_pair([&](int m, int n, Vector<Accumulator, 2> pair) {
    Accumulator* const target = workspace + ((first_row + m) * pitch + first_column + n);
    if (m >= rows || n >= columns) return;
    if constexpr (VECTOR > 1) return store_vector(target, pair);
    target[0] = pair[0];
    if (n + 1 < columns) target[1] = pair[1];
  });
}
}  // namespace matmul
