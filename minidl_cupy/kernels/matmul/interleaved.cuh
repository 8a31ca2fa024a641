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
//   locate(number)               gives the work tile, which has a member `k_tiles`. That is at least 1, unless it MAY_BE_EMPTY.
//   aim(tile)                    turns both loaders to it
//   finish(tile, mma, scratch)   stores the accumulators. `scratch` is a whole stage.
// The `reader` takes fragments from a stage. A halo brings its own, which shifts A's rows by the tap.
template <class BlockMma, bool MAY_BE_EMPTY = false, class LoaderA, class LoaderB, class Locate, class Aim, class Finish,
          class Reader = typename BlockMma::template Reader<typename LoaderA::Tile, typename LoaderB::Tile>>
DEVICE void interleaved_loop(const PersistentScheduler& scheduler, LoaderA& a, LoaderB& b, Locate locate, Aim aim, Finish finish,
                             Reader reader = Reader(SharedStorage<BlockMma>::B_AT)) {
  constexpr int STEPS = BlockMma::TAPS * BlockMma::K_BYTES / K_STEP_BYTES, B_AT = SharedStorage<BlockMma>::B_AT;
  // The copies are spread over all steps but the last. Each burst costs some 40 cycles more, so a transposed A, whose copies
  // share few addresses, takes every other step. Those of a halo's long K tile may be due at its end, so they start at once.
  constexpr int COPIES = LoaderA::COPIES + LoaderB::COPIES, APART = LoaderA::Tile::TRANSPOSED ? 2 : 1;
  constexpr int BURSTS = BlockMma::TAPS > 1 ? 1 : ceil_div(STEPS - 1, APART);
  static_assert(STEPS % 2 == 0);
  CpAsyncPipeline<BlockMma::STAGES, BlockMma::CP_ASYNC> pipeline{SharedStorage<BlockMma>::STAGE_BYTES};

  // After the last work tile the loaders run on past the end of its K, where nothing that they load is used.
  int next_to_load = blockIdx.x, left_to_load = 0;
  const auto turn_loaders = [&] {
    NOT_UNROLLED while (!left_to_load && next_to_load < scheduler.work_tiles) {
      const auto tile = locate(next_to_load);
      aim(tile), left_to_load = tile.k_tiles, next_to_load += scheduler.blocks;
      if (!MAY_BE_EMPTY) break;
    }
    if (!left_to_load) left_to_load = BlockMma::STAGES;
  };
  const auto load = [&](int step) {
    UNROLLED for (int i = 0; i < COPIES; ++i) {
      if (step != i * BURSTS / COPIES * APART) continue;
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
    reader.aim(locate(number));
    reader.read(fragments[0], pipeline.reading, 0);
    int left = locate(number).k_tiles;
    __syncthreads();  // the last tile's `scratch` is free. This is late, so that only the last warp's set-up is waited for.
    NOT_UNROLLED for (bool is_first = !MAY_BE_EMPTY; is_first || left; is_first = false) {
      turn_loaders();
      int run = min(left, left_to_load);
      left -= run, left_to_load -= run;
      // One basic block. The last step's MMAs lie past the barrier, where they hide the next K tile's first reads.
      NOT_UNROLLED do {
        UNROLLED for (int step = 0; step < STEPS; ++step) {
          // Reads should not wait for the copies' addresses. But with two stages the copies have no time to lose.
          const bool copies_first = step == STEPS - 1 || BlockMma::STAGES == 2;
          if (copies_first) load(step);
          if (step == STEPS - 1) pipeline.consumer_release(), pipeline.consumer_wait();
          reader.read(fragments[1 - step % 2], pipeline.reading, (step + 1) % STEPS);
          if (!copies_first) load(step);
          mma.multiply(fragments[step % 2]);
        }
      } while (--run);
    }
    finish(locate(number), mma, shared_memory() + pipeline.writing);
  });
  if constexpr (BlockMma::CP_ASYNC) cp_async_wait<0>();
}
}  // namespace matmul
