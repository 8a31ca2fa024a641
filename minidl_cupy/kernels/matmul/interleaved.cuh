// The main loop for mma.sync on aligned operands, in which all threads both load and multiply.
//
//   Tile        That of an MmaSync. Blocks are persistent.
//   Pipeline    STAGES stages and one barrier a K tile. The loaders run STAGES - 1 K tiles ahead, and so start on the next
//               work tile while this one is still multiplied and stored.
//   Operands    Two loaders with the interface of vector_loaders.cuh. That is all that an implicit GEMM replaces.
//   Epilogue    It has the one stage that is free, as in warp_stores.cuh.
#pragma once
#include <kernels/kit/scheduler.cuh>
#include <kernels/matmul/multistage.cuh>
#include <kernels/matmul/vector_loaders.cuh>

namespace matmul {

// For each of the block's work tiles:
//   locate(number)               gives the work tile, which has a member `k_tiles`
//   aim(tile)                    turns both loaders to it
//   finish(tile, mma, scratch)   stores the accumulators. `scratch` is a whole stage.
template <class BlockMma, class LoaderA, class LoaderB, class Locate, class Aim, class Finish>
DEVICE void interleaved_loop(const PersistentScheduler& scheduler, LoaderA& a, LoaderB& b, Locate locate, Aim aim, Finish finish) {
  constexpr int STEPS = BlockMma::K_BYTES / K_STEP_BYTES, B_AT = SharedStorage<BlockMma>::B_AT, COPIES = LoaderA::COPIES + LoaderB::COPIES;
  static_assert(STEPS % 2 == 0);
  CpAsyncPipeline<BlockMma::STAGES, BlockMma::CP_ASYNC> pipeline{SharedStorage<BlockMma>::STAGE_BYTES};
  typename BlockMma::template Reader<typename LoaderA::Tile, typename LoaderB::Tile> reader(B_AT);
  reader.a.keep_in_registers(), reader.b.keep_in_registers();

  // After the last work tile the loaders run on past the end of its K, where nothing that they load is used.
  int next_to_load = blockIdx.x, left_to_load = 0;
  const auto turn_loaders = [&] {
    NOT_UNROLLED for (; !left_to_load && next_to_load < scheduler.work_tiles; next_to_load += scheduler.blocks) {
      const auto tile = locate(next_to_load);
      aim(tile), left_to_load = tile.k_tiles;
    }
    if (!left_to_load) left_to_load = BlockMma::STAGES;
  };
  // The copies are spread over all steps but the last. Those into registers start first, to be in time for `land`.
  const auto load = [&](int step) {
    UNROLLED for (int i = 0; i < COPIES; ++i) {
      if (step != (BlockMma::CP_ASYNC ? i * (STEPS - 1) / COPIES : 0)) continue;
      const int j = i - LoaderA::COPIES;
      if (j < 0) a.start(pipeline.writing, i, a.source(i / a.OWN_COLUMNS, i % a.OWN_COLUMNS));
      else b.start(pipeline.writing + B_AT, j, b.source(j / b.OWN_COLUMNS, j % b.OWN_COLUMNS));
    }
    if (step < STEPS - 1) return;
    a.land(pipeline.writing), b.land(pipeline.writing + B_AT);
    pipeline.producer_commit(), a.advance(), b.advance();
  };

  NOT_UNROLLED for (int stage = 0; stage < BlockMma::STAGES - 1; ++stage, --left_to_load) {
    turn_loaders();
    UNROLLED for (int step = 0; step < STEPS; ++step) load(step);
  }
  pipeline.consumer_wait();
  scheduler.for_each(blockIdx.x, [&](int number) {
    BlockMma mma;
    typename BlockMma::Fragments fragments[2];
    reader.read(fragments[0], pipeline.reading, 0);
    int left = locate(number).k_tiles;
    __syncthreads();  // the last tile's `scratch` is free. This is late, so that only the last warp's set-up is waited for.
    NOT_UNROLLED while (left) {
      turn_loaders();
      int run = min(left, left_to_load);
      left -= run, left_to_load -= run;
      // One basic block. The last step's MMAs lie past the barrier, where they hide the next K tile's first reads.
      NOT_UNROLLED do {
        UNROLLED for (int step = 0; step < STEPS; ++step) {
          load(step);
          if (step == STEPS - 1) pipeline.consumer_release(), pipeline.consumer_wait();
          reader.read(fragments[1 - step % 2], pipeline.reading, (step + 1) % STEPS);
          mma.multiply(fragments[step % 2]);
        }
      } while (--run);
    }
    finish(locate(number), mma, shared_memory() + pipeline.writing);
  });
  if constexpr (BlockMma::CP_ASYNC) cp_async_wait<0>();
}
}  // namespace matmul
