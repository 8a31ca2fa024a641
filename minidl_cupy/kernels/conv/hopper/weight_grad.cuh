// The weight gradient on Hopper, in 16-bit types.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = cells. Both operands are transposed.
//   Tile        A warpgroup holds 64 output channels x BLOCKS blocks of 64 input channels, over one split of K.
//               With no HALO each block is a run of its own, of any tap. With one, the blocks are adjacent taps, which
//               read one run a pixel apart. Warpgroups differ in their output channels.
//   Pipeline    One warp feeds one ring through TMA. A cluster adds its blocks' splits in shared memory;
//               where a tile has several clusters, split_sum.cuh adds their partials.
//   Bound by    the tensor cores with a halo, L2 without, and memory at 1x1.
#pragma once
#include <kernels/conv/hopper/weight_tile.cuh>

// REPAIRS is as in weight_tile.cuh.
template <class T, int RANK, int WARPGROUPS, int BLOCKS, int STEP_CELLS, bool HALO, int CLUSTER, bool REPAIRS> struct HopperWeightGrad {
  static constexpr int THREADS = WARPGROUPS * WARPGROUP + WARP, MIN_BLOCKS = 1, PITCH = 64 * BLOCKS + 8;
  using Share = WeightTile<T, RANK, WARPGROUPS, HALO ? 1 : BLOCKS, STEP_CELLS, CLUSTER, REPAIRS>;
  using Params = typename Share::Params;

  static DEVICE void run(const Params& p) {
    const Share share(p);
    const u32 base = shared_base();
    const Ring ring{p.stages, base, base};
    ring.template init<THREADS / WARP>(warp_index(), 4 * WARPGROUPS);
    fence_async_proxy();
    __syncthreads();
    follow_previous_kernel();
    const int warpgroup = warp_index() / 4;
    if (warpgroup == WARPGROUPS) share.load(ring);
    else multiply(p, share, ring, warpgroup);
  }

  static DEVICE void multiply(const Params& p, const Share& share, Ring ring, int warpgroup) {
    float sums[32 * BLOCKS] = {};
    if (share.first_step < share.end_step) {  // if the zeros could reach the wait, the products would be serialized
      u32 finished = 0;
#pragma unroll 1
      for (int step = share.first_step; step < share.end_step; ++step, ring.next()) {
        ring.wait();
        const u64 gradient = describe(ring.data() + warpgroup * STEP_CELLS * ROW_BYTES);
        const u64 input = describe(ring.data() + Share::GRADIENT_BYTES, p.next_block);
        wgmma_begin();
#pragma unroll
        for (int slice = 0; slice < STEP_CELLS / 16; ++slice)
          wgmma<T, true, true>(sums, advanced(gradient, slice * SLICE_BYTES<true>), advanced(input, slice * SLICE_BYTES<true>));
        wgmma_commit();
        wgmma_wait<1>();
        if (finished && lane_index() == 0) barrier_arrive(finished);
        finished = ring.empty();
      }
      wgmma_wait<0>();
      pin(sums);
    }

    sync_threads(1, WARPGROUPS * WARPGROUP);  // the ring is free, and takes the sums
    const ClusterSum<PITCH, CLUSTER> staged{reinterpret_cast<float*>(shared_memory() + p.stages.offset) + warpgroup * 64 * PITCH};
    const int row = threadIdx.x % WARPGROUP / WARP * 16 + lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 16 * BLOCKS; ++i) store_vector(staged.at(row + i % 2 * 8, column + i / 2 * 8), Vector<float, 2>{sums[2 * i], sums[2 * i + 1]});
    share.template store<64, BLOCKS>(staged, share.first_row + 64 * warpgroup, share.first_unit);
  }
};
