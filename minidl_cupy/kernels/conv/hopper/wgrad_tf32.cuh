// The weight gradient (wgrad) on Hopper, in TF32, whose operands wgmma cannot transpose.
//
//   GEMM view   M = taps x input channels, N = a group's output channels, K = points.
//   Tile        TILE_M x TILE_N over one split of K, on two cooperative warpgroups. Every 32 input channels are a box of
//               their own, of any tap.
//   Pipeline    matmul's wgmma main loop, behind one producer warp. Two more warps transpose each stage's gradient, and
//               say so at a second set of barriers. The input reaches wgmma through registers. Split-K is as in 16 bits.
//   Bound by    shared memory's bandwidth, which the transposing shares with the MMAs.
#pragma once
#include <kernels/conv/hopper/wgrad_block.cuh>

namespace conv::hopper {

template <int RANK, int TILE_M, int TILE_N, int CLUSTER> struct WgradTf32 {
  static constexpr int THREADS = 3 * WARPGROUP, MIN_BLOCKS = 1, PRODUCER_WARP = 8, TRANSPOSERS = 2;
  static constexpr int WARPGROUP_M = TILE_M / 2, M_FRAGMENTS = WARPGROUP_M / WGMMA_M, PITCH = WARPGROUP_M + 4;
  static constexpr int STAGING_BYTES = 2 * TILE_N * PITCH * sizeof(float);
  using Block = WgradBlock<float, RANK, TILE_N / 32, TILE_M / 32, 32, 0, CLUSTER, NoRepair>;
  using Params = typename Block::Params;

  static DEVICE u32 transposed_barrier(const TmaPipeline& pipeline) {
    return pipeline.full_barrier() + (OFFSET_OF(WgradStorage, transposed) - OFFSET_OF(WgradStorage, stages));
  }

  static DEVICE void run(const Params& p) {
    const Block block(p);
    const TmaPipeline pipeline = block.pipeline();
    const int warp = warp_index();
    pipeline.template init<THREADS / WARP>(warp, 8);
    if (warp < p.stages.stages && elect_one())  // fewer stages fit than there are warps
      mbarrier_init(transposed_barrier(pipeline) + int(sizeof(StageBarriers)) * warp, TRANSPOSERS);
    publish_barriers();
    if (warp >= PRODUCER_WARP) {
      setmaxnreg_dec<72>();
      if (warp == PRODUCER_WARP) block.produce(pipeline);
      else if (warp <= PRODUCER_WARP + TRANSPOSERS) transpose(block, pipeline, warp - PRODUCER_WARP - 1);
    } else {
      setmaxnreg_inc<216>();
      grid_dependency_sync();
      consume(block, pipeline, warp / 4);
    }
  }

  static DEVICE void transpose(const Block& block, TmaPipeline pipeline, int transposer) {
    for (int k = block.k_tiles.begin; k < block.k_tiles.end; ++k, pipeline.advance()) {
      pipeline.consumer_wait();
      NOT_UNROLLED for (int square = transposer; square < TILE_N / 32; square += TRANSPOSERS)
        matmul::transpose_square(shared_memory() + (pipeline.data() - pipeline.base) + square * matmul::SQUARE_BYTES);
      fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) mbarrier_arrive(transposed_barrier(pipeline));
    }
  }

  static DEVICE void consume(const Block& block, const TmaPipeline& pipeline, int warpgroup) {
    WarpgroupAccumulators<WARPGROUP_M, TILE_N> accumulators = {};
    matmul::wgmma_main_loop(accumulators, pipeline, block.k_tiles, [&](const TmaPipeline& pipeline, const u32& in_use) {
      mbarrier_wait(transposed_barrier(pipeline), pipeline.phase_bit);
      const u32 input = pipeline.data() + Block::INPUT_AT + warpgroup * M_FRAGMENTS * M_FRAGMENT_BYTES;
      const u64 gradient = make_descriptor(pipeline.data());
      matmul::wgmma_k_tile_transposed_tf32(accumulators, input, gradient, [&] {
        if (in_use && lane_index() == 0) mbarrier_arrive(in_use);
      });
    });

    // N runs down the weight. A thread's upper and lower accumulators are adjacent input channels.
    const auto cluster = block.template staging<2, TILE_N, PITCH>(warpgroup);
    const int row = accumulator_column(0, lane_index()), column = matmul::transposed_tf32_row();
    UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m)
      UNROLLED for (int n = 0; n < TILE_N / 4; ++n) {
        const int upper = accumulator_in_row(0, n), lower = accumulator_in_row(1, n);
        const Vector<float, 2> pair{accumulators[m][upper], accumulators[m][lower]};
        store_vector(cluster.at(row + accumulator_column(upper, 0), WGMMA_M * m + column), pair);
      }
    block.template store<TILE_N, M_FRAGMENTS>(cluster, block.first_row, block.first_box + warpgroup * 2 * M_FRAGMENTS);
  }
};
}  // namespace conv::hopper
