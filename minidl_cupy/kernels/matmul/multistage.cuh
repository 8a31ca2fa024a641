// The main loop for every card, in which all threads both load and multiply: D (M x N) += A (M x K) * B (K x N).
//
//   Tile        BlockMma::TILE_M x TILE_N, by a K tile of K_BYTES. BlockMma is MmaSync, Fma or FmaFloat.
//   Pipeline    CpAsyncPipeline, with BlockMma::STAGES stages and one barrier a K tile.
//   Operands    Any matrix with DenseMatrix's interface. That is all that an implicit GEMM replaces.
#pragma once
#include <kernels/kit/pipelines.cuh>
#include <kernels/matmul/loaders.cuh>

namespace matmul {

// `store_tile` lays the result out in the place of the stages.
template <class BlockMma> struct SharedStorage {
  static constexpr int B_AT = BlockMma::TILE_M * BlockMma::K_BYTES, STAGE_BYTES = B_AT + BlockMma::TILE_N * BlockMma::K_BYTES;
  static constexpr int PIPELINE_BYTES = BlockMma::STAGES * STAGE_BYTES;
  static constexpr int RESULT_BYTES = BlockMma::TILE_M * BlockMma::TILE_N * sizeof(typename BlockMma::T);
  static constexpr int BYTES = PIPELINE_BYTES < RESULT_BYTES ? RESULT_BYTES : PIPELINE_BYTES;
  char bytes[BYTES];
};

// Tensor cores on aligned operands. Each K step reads its fragments, starts its share of the loads, and multiplies the
// fragments of the step before. So the MMAs of a K tile's last step lie past the barrier, where they hide the latency of
// the next tile's first fragments. The loop is one basic block: past the end of K it loads zeros.
template <class BlockMma, class LoaderA, class LoaderB>
DEVICE void interleaved_loop(BlockMma& mma, LoaderA a, LoaderB b, int k_begin, int k_end) {
  using Shared = SharedStorage<BlockMma>;
  constexpr int TILE_K = LoaderA::Tile::TILE_K, STEPS = BlockMma::K_BYTES / K_STEP_BYTES;
  static_assert(STEPS % 2 == 0);
  CpAsyncPipeline<BlockMma::STAGES, BlockMma::CP_ASYNC> pipeline{shared_memory(), Shared::STAGE_BYTES};
  const auto load = [&](int k, int step) {
    char* const stage = pipeline.producer_stage();
    if (step == 0) a.seek(k, k_end), b.seek(k, k_end);
    a.template start<STEPS>(stage, step), b.template start<STEPS>(stage + Shared::B_AT, step);
  };
  const auto commit = [&] {
    a.land(pipeline.producer_stage()), b.land(pipeline.producer_stage() + Shared::B_AT);
    pipeline.producer_commit(), pipeline.producer_advance();
  };
  int k = k_begin;
  NOT_UNROLLED for (int stage = 0; stage < BlockMma::STAGES - 1; ++stage, k += TILE_K) {
    UNROLLED for (int step = 0; step < STEPS; ++step) load(k, step);
    commit();
  }
  typename BlockMma::Fragments fragments[2] = {};
  NOT_UNROLLED for (; k < k_end + (BlockMma::STAGES - 1) * TILE_K; k += TILE_K) {
    char* const stage = pipeline.consumer_wait();
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      mma.template read<typename LoaderA::Tile, typename LoaderB::Tile>(fragments[step % 2], stage, stage + Shared::B_AT, step);
      load(k, step);
      mma.multiply(fragments[1 - step % 2]);
    }
    commit(), pipeline.consumer_advance();
  }
  mma.multiply(fragments[1]);
  if constexpr (BlockMma::CP_ASYNC) cp_async_wait<0>();  // or late zeros would land on what the epilogue lays out
}

// Any BlockMma and any alignment. The loads branch around what they need not check, and around the end of K.
template <class BlockMma, class LoaderA, class LoaderB>
DEVICE void plain_loop(BlockMma& mma, const LoaderA& a, const LoaderB& b, int k_begin, int k_end, bool all_inside) {
  using Shared = SharedStorage<BlockMma>;
  constexpr int TILE_K = LoaderA::Tile::TILE_K;
  static_assert(BlockMma::K_BYTES == ROW_BYTES);
  int next_k = k_begin;
  CpAsyncPipeline<BlockMma::STAGES, BlockMma::CP_ASYNC> pipeline{shared_memory(), Shared::STAGE_BYTES};
  const auto load_a = [&] {
    if (next_k < k_end) a.load(pipeline.producer_stage(), next_k, k_end, all_inside);
  };
  const auto load_b = [&] {
    if (next_k < k_end) b.load(pipeline.producer_stage() + Shared::B_AT, next_k, k_end, all_inside);
    pipeline.producer_commit();
    next_k += TILE_K, pipeline.producer_advance();
  };
  NOT_UNROLLED for (int stage = 0; stage < BlockMma::STAGES - 1; ++stage) load_a(), load_b();
  NOT_UNROLLED for (int k = k_begin; k < k_end; k += TILE_K) {
    char* const stage = pipeline.consumer_wait();
    mma.template multiply<typename LoaderA::Tile, typename LoaderB::Tile>(stage, stage + Shared::B_AT, load_a, load_b);
    pipeline.consumer_advance();
  }
}

// Adds K indices `k_begin` to `k_end - 1` of A * B to the accumulators of `mma`. `all_inside` is the plan's proof that
// the matrices' `inside` always holds.
template <class BlockMma, class LoaderA, class LoaderB>
DEVICE void multistage_main_loop(BlockMma& mma, const LoaderA& a, const LoaderB& b, int k_begin, int k_end, bool all_inside) {
  if constexpr (BlockMma::INTERLEAVED) interleaved_loop(mma, a, b, k_begin, k_end);
  else plain_loop(mma, a, b, k_begin, k_end, all_inside);
}

// Stores the `rows` x `columns` of a block's accumulators that exist, unrounded, for SplitKReduce. On tensor cores four
// lanes fill a sector of 32 bytes, so shared memory would gain nothing.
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
