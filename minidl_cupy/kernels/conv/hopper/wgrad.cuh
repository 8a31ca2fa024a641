// The weight gradient (wgrad) on Hopper, in 16-bit types.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = points. Both operands are transposed.
//   Tile        TILE_M x TILE_N over one split of K, with a cooperative warpgroup for each 64 rows. With no HALO each
//               64 columns are a box of their own, of any tap. With one, three adjacent taps share a box of so many
//               channels, and each box has its own warpgroups.
//   Pipeline    matmul's wgmma main loop, behind one producer warp. A cluster adds its blocks' splits in shared memory;
//               where a tile has several clusters, SplitKReduce adds up the workspace.
//   Bound by    the tensor cores with a halo, L2 without, and memory at 1x1.
#pragma once
#include <kernels/conv/hopper/wgrad_block.cuh>

namespace conv::hopper {

template <class T, int RANK, int TILE_M, int TILE_N, int TILE_K, int HALO, int CLUSTER, class Repair> struct Wgrad {
  static constexpr int INPUT_CHUNK = HALO ? HALO : 64, WARPGROUP_N = HALO ? HALO_TAPS * HALO : TILE_N, PANELS = WARPGROUP_N / INPUT_CHUNK;
  static constexpr int DOWN = TILE_M / WGMMA_M, ACROSS = TILE_N / WARPGROUP_N, WARPGROUPS = DOWN * ACROSS;
  static constexpr int THREADS = WARPGROUPS * WARPGROUP + WARP, MIN_BLOCKS = 1;
  static constexpr int PITCH = WARPGROUP_N + 8, STAGING_BYTES = WARPGROUPS * WGMMA_M * PITCH * sizeof(float);
  static constexpr int INPUT_BOXES = HALO ? ACROSS : PANELS, INPUT_PITCH = INPUT_CHUNK * sizeof(T);
  using Block = WgradBlock<T, RANK, DOWN, INPUT_BOXES, TILE_K, HALO, CLUSTER, Repair>;
  using Params = typename Block::Params;

  static DEVICE void run(const Params& p) {
    const Block block(p);
    const TmaPipeline pipeline = block.pipeline();
    pipeline.template init<THREADS / WARP>(warp_index(), 4 * WARPGROUPS);
    publish_barriers();
    const int warpgroup = warp_index() / 4;
    if (warpgroup == WARPGROUPS) block.produce(pipeline);
    else grid_dependency_sync(), consume(p, block, pipeline, warpgroup);
  }

  static DEVICE void consume(const Params& p, const Block& block, const TmaPipeline& pipeline, int warpgroup) {
    const int down = ACROSS > 1 ? warpgroup % DOWN : warpgroup, across = ACROSS > 1 ? warpgroup / DOWN : 0;
    WarpgroupAccumulators<WGMMA_M, WARPGROUP_N> accumulators = {};
    matmul::wgmma_main_loop(accumulators, pipeline, block.k_tiles, [&](const TmaPipeline& pipeline, u32 in_use) {
      pipeline.consumer_wait();
      const u64 gradient = make_descriptor(pipeline.data() + down * Block::BOX_BYTES);
      const u64 input = make_descriptor<INPUT_PITCH>(pipeline.data() + block.input_at(across), p.leading_bytes);
      matmul::wgmma_k_tile<T, true, true, TILE_K * sizeof(T) / K_STEP_BYTES, INPUT_PITCH>(accumulators, gradient, input);
      pipeline.consumer_release(in_use);
    });

    const auto cluster = block.template staging<WARPGROUPS, WGMMA_M, PITCH>(warpgroup);
    const int m = wgmma_warp_row() + accumulator_row(0, lane_index()), n = accumulator_column(0, lane_index());
    UNROLLED for (int i = 0; i < WARPGROUP_N / 4; ++i) {
      const Vector<float, 2> pair{accumulators[0][2 * i], accumulators[0][2 * i + 1]};
      store_vector(cluster.at(m + accumulator_row(2 * i, 0), n + accumulator_column(2 * i, 0)), pair);
    }
    block.template store<WGMMA_M, PANELS>(cluster, block.first_row + WGMMA_M * down, block.first_box + across);
  }
};
}  // namespace conv::hopper
