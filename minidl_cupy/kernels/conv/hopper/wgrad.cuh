// The weight gradient (wgrad) on Hopper, in 16-bit types.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = points. Both operands are transposed.
//   Tile        TILE_M x TILE_N over one split of K, with a cooperative warpgroup for each 64 rows. With no HALO each
//               64 columns are a box of their own, of any tap. With one they are adjacent taps, which share a box.
//   Pipeline    matmul's wgmma main loop, behind one producer warp. A cluster adds its blocks' splits in shared memory;
//               where a tile has several clusters, SplitKReduce adds up the workspace.
//   Bound by    the tensor cores with a halo, L2 without, and memory at 1x1.
#pragma once
#include <kernels/conv/hopper/wgrad_block.cuh>

namespace conv::hopper {

template <class T, int RANK, int TILE_M, int TILE_N, int TILE_K, bool HALO, int CLUSTER, class Repair> struct Wgrad {
  static constexpr int WARPGROUPS = TILE_M / WGMMA_M, THREADS = WARPGROUPS * WARPGROUP + WARP, MIN_BLOCKS = 1;
  static constexpr int INPUT_BOXES = HALO ? 1 : TILE_N / 64, PITCH = TILE_N + 8;
  static constexpr int STAGING_BYTES = TILE_M * PITCH * sizeof(float);
  using Block = WgradBlock<T, RANK, WARPGROUPS, INPUT_BOXES, TILE_K, CLUSTER, Repair>;
  using Params = typename Block::Params;

  static DEVICE void run(const Params& p) {
    const Block block(p);
    const TmaPipeline pipeline = block.pipeline();
    pipeline.template init<THREADS / WARP>(warp_index(), 4 * WARPGROUPS);
    finish_prologue();
    const int warpgroup = warp_index() / 4;
    if (warpgroup == WARPGROUPS) block.produce(pipeline);
    else consume(p, block, pipeline, warpgroup);
  }

  static DEVICE void consume(const Params& p, const Block& block, const TmaPipeline& pipeline, int warpgroup) {
    WarpgroupAccumulators<WGMMA_M, TILE_N> accumulators = {};
    matmul::wgmma_main_loop(accumulators, pipeline, block.k_tiles, [&](const TmaPipeline& pipeline, u32 in_use) {
      pipeline.consumer_wait();
      const u64 gradient = make_descriptor(pipeline.data() + warpgroup * Block::BOX_BYTES);
      const u64 input = make_descriptor(pipeline.data() + Block::INPUT_AT, p.leading_bytes);
      matmul::wgmma_k_tile<T, true, true, TILE_K * sizeof(T) / K_STEP_BYTES>(accumulators, gradient, input);
      pipeline.consumer_release(in_use);
    });

    const auto cluster = block.template staging<WARPGROUPS, WGMMA_M, PITCH>(warpgroup);
    const int m = wgmma_warp_row() + accumulator_row(0, lane_index()), n = accumulator_column(0, lane_index());
    UNROLLED for (int i = 0; i < TILE_N / 4; ++i) {
      const Vector<float, 2> pair{accumulators[0][2 * i], accumulators[0][2 * i + 1]};
      store_vector(cluster.at(m + accumulator_row(2 * i, 0), n + accumulator_column(2 * i, 0)), pair);
    }
    block.template store<WGMMA_M, TILE_N / 64>(cluster, block.first_row + WGMMA_M * warpgroup, block.first_box);
  }
};
}  // namespace conv::hopper
