// The main loop for every card, in which all threads both load and multiply: D (M x N) += A (M x K) * B (K x N).
//
//   Tile        BlockMma::TILE_M x TILE_N, by a K tile of K_BYTES. BlockMma is MmaSync, Fma or FmaFloat.
//   Pipeline    CpAsyncPipeline, with BlockMma::STAGES stages and one barrier a K tile.
//   Operands    Any matrix with DenseMatrix's interface. That is all that an implicit GEMM replaces.
#pragma once
#include <kernels/kit/pipelines.cuh>
#include <kernels/matmul/warp_tiles.cuh>

namespace matmul {

// After the plain loop, `store_tile` lays the whole result out in the place of the stages.
template <class BlockMma> struct SharedStorage {
  static constexpr int B_AT = BlockMma::TILE_M * BlockMma::K_BYTES, STAGE_BYTES = B_AT + BlockMma::TILE_N * BlockMma::K_BYTES;
  static constexpr int PIPELINE_BYTES = BlockMma::STAGES * STAGE_BYTES;
  static constexpr int RESULT_BYTES = BlockMma::INTERLEAVED ? 0 : BlockMma::TILE_M * BlockMma::TILE_N * sizeof(typename BlockMma::T);
  static constexpr int BYTES = PIPELINE_BYTES < RESULT_BYTES ? RESULT_BYTES : PIPELINE_BYTES;
  char bytes[BYTES];
};

// Tensor cores on aligned operands. Each K step reads its fragments, starts its share of the loads, and multiplies the
// fragments of the step before. So the MMAs of a K tile's last step lie past the barrier, where they hide the latency of
// the next tile's first fragments. A K tile is one basic block: past the end of K it loads zeros.
//
// Blocks are persistent, and the pipeline never drains. The MMAs lag LAG K tiles behind the loads, so a work tile's first
// loads go with the last MMAs of the one before, and are in flight during its epilogue.
template <class BlockMma, class Open, class Finish> DEVICE void interleaved_loop(int work_tiles, Open open, Finish finish) {
  using Shared = SharedStorage<BlockMma>;
  constexpr int STEPS = BlockMma::K_BYTES / K_STEP_BYTES, TILE_K = BlockMma::K_BYTES / sizeof(typename BlockMma::T), LAG = BlockMma::STAGES - 1;
  static_assert(STEPS % 2 == 0);
  CpAsyncPipeline<BlockMma::STAGES, BlockMma::CP_ASYNC> pipeline{shared_memory(), Shared::STAGE_BYTES, 0, Shared::STAGE_BYTES};
  BlockMma mma;
  int in_stages = 0;  // K tiles of the work tile before, which are yet to be multiplied
  NOT_UNROLLED for (int tile = blockIdx.x; tile < work_tiles; tile += gridDim.x) open(tile, [&](auto a, auto b, int k, int k_end, bool) {
    typename BlockMma::Fragments fragments[2];
    const auto k_tile = [&](bool multiplies) {
      char *const read = pipeline.consumer_wait(), *const written = pipeline.producer_stage();
      UNROLLED for (int step = 0; step < STEPS; ++step) {
        if (multiplies) mma.template read<typename decltype(a)::Tile, typename decltype(b)::Tile>(fragments[step % 2], read, read + Shared::B_AT, step);
        if (step == 0) a.seek(k, k_end), b.seek(k, k_end);
        a.template start<STEPS>(written, step), b.template start<STEPS>(written + Shared::B_AT, step);
        if (multiplies) mma.multiply(fragments[1 - step % 2]);
      }
      a.land(written), b.land(written + Shared::B_AT);
      pipeline.producer_commit(), pipeline.producer_advance(), pipeline.consumer_advance(), k += TILE_K;
    };
    const int k_tiles = ceil_div(max(k_end - k, 0), TILE_K);
    const bool is_last = tile + gridDim.x >= work_tiles;
    // First the rest of the tile before, and then this one's own K tiles: all of them, if no other will follow.
    NOT_UNROLLED for (int own = 0; own < 2; ++own) {
      if (int left = own ? k_tiles - LAG * !is_last : in_stages; left > 0) {
        fragments[1] = {};
        NOT_UNROLLED do k_tile(true); while (--left);
        mma.multiply(fragments[1]);
      }
      NOT_UNROLLED for (int left = own ? 0 : LAG - in_stages; left > 0; --left) k_tile(false);
      if (own ? !is_last : tile == blockIdx.x) continue;
      __syncthreads();
      finish(own ? tile : tile - gridDim.x, mma, pipeline.producer_stage());
      mma.clear();
    }
    in_stages = min(k_tiles, LAG);
  });
  if constexpr (BlockMma::CP_ASYNC) cp_async_wait<0>();  // the last zeros must land in this block's memory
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

// Computes this block's work tiles. With the plain loop, the grid must have a block for each.
//
//   open(tile, run)               calls run(a, b, k_begin, k_end, all_inside) with the tile's two loaders. `all_inside` is
//                                 the plan's proof that the matrices' `inside` always holds.
//   finish(tile, mma, scratch)    stores the accumulators, by `store_result` or `store_partial`
template <class BlockMma, class Open, class Finish> DEVICE void multistage_main_loop(int work_tiles, Open open, Finish finish) {
  if constexpr (BlockMma::INTERLEAVED) {
    interleaved_loop<BlockMma>(work_tiles, open, finish);
  } else {
    BlockMma mma;
    open(blockIdx.x, [&](const auto& a, const auto& b, int k_begin, int k_end, bool all_inside) { plain_loop(mma, a, b, k_begin, k_end, all_inside); });
    finish(blockIdx.x, mma, nullptr);
  }
}

// The arguments are those of `store_tile`, and the `scratch` that `finish` was given.
template <int VECTOR, class Epilogue, class BlockMma, class RowOf>
DEVICE void store_result(const Epilogue& epilogue, BlockMma& mma, RowOf row_of, int first_column, int columns, int slot, char* scratch) {
  using Shared = SharedStorage<BlockMma>;
  if constexpr (BlockMma::INTERLEAVED) store_warp_tiles<VECTOR, Shared::STAGE_BYTES * WARP / BlockMma::THREADS>(epilogue, mma, row_of, first_column, columns, slot, scratch);
  else store_tile<VECTOR, Shared::BYTES>(epilogue, mma, row_of, first_column, columns, slot);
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
