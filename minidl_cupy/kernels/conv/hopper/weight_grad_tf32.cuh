// The weight gradient on Hopper, in TF32, whose operands wgmma cannot transpose.
//
//   GEMM view   M = taps x input channels, N = a group's output channels, K = cells.
//   Tile        Each of two warpgroups holds BLOCKS blocks of 64 input channels x ROWS output channels, over one split
//               of K. Every 32 input channels are a run of their own, of any tap.
//   Pipeline    One warp feeds a ring through TMA. Two more turn each stage's gradient over, and say so at
//               a second set of barriers. The input reaches wgmma through registers. Splits add up as in 16 bits.
//   Bound by    shared memory's bandwidth, which the turning shares with the products.
#pragma once
#include <kernels/conv/hopper/turned.cuh>
#include <kernels/conv/hopper/weight_tile.cuh>

template <int RANK, int ROWS, int BLOCKS, int CLUSTER> struct HopperWeightGradTf32 {
  static constexpr int THREADS = 3 * WARPGROUP, MIN_BLOCKS = 1, TURNERS = 2, PITCH = 64 * BLOCKS + 4;
  using Share = WeightTile<float, RANK, ROWS / 32, 4 * BLOCKS, 32, CLUSTER, false>;
  using Params = typename Share::Params;

  static DEVICE u32 turned(const Ring& ring) { return ring.full() + Ring::BARRIER_BYTES; }

  static DEVICE void run(const Params& p) {
    const Share share(p);
    const u32 base = shared_base();
    const Ring ring{p.stages, base, base};
    const int warp = warp_index();
    ring.template init<12>(warp, 8);
    if (warp < p.stages.stages && is_elected()) barrier_init(turned(ring) + 16 * warp, TURNERS);  // fewer than 12 stages fit
    fence_async_proxy();
    __syncthreads();
    follow_previous_kernel();
    if (warp >= 8) {
      shrink_registers<72>();
      if (warp == 8) share.load(ring);
      else if (warp <= 8 + TURNERS) turn(share, ring, warp - 9);
    } else {
      grow_registers<216>();
      multiply(p, share, ring, warp / 4);
    }
  }

  static DEVICE void turn(const Share& share, Ring ring, int turner) {
    for (int step = share.first_step; step < share.end_step; ++step, ring.next()) {
      ring.wait();
#pragma unroll 1
      for (int square = turner; square < ROWS / 32; square += TURNERS) turn_square(shared_memory() + (ring.data() - ring.base) + square * SQUARE_BYTES);
      fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) barrier_arrive(turned(ring));
    }
  }

  static DEVICE void multiply(const Params& p, const Share& share, Ring ring, int warpgroup) {
    float sums[BLOCKS][ROWS / 2] = {};
    if (share.first_step < share.end_step) {  // if the zeros could reach the wait, the products would be serialized
      u32 finished = 0;
#pragma unroll 1
      for (int step = share.first_step; step < share.end_step; ++step, ring.next()) {
        barrier_wait(turned(ring), ring.lap);
        multiply_turned(sums, ring.data() + Share::GRADIENT_BYTES + warpgroup * BLOCKS * 2 * SQUARE_BYTES, describe(ring.data()), [&] {
          if (finished && lane_index() == 0) barrier_arrive(finished);
        });
        finished = ring.empty();
      }
      wgmma_wait<0>();
      pin(sums);
    }

    sync_threads(1, 2 * WARPGROUP);  // the ring is free, and takes the sums
    const ClusterSum<PITCH, CLUSTER> staged{reinterpret_cast<float*>(shared_memory() + p.stages.offset) + warpgroup * ROWS * PITCH};
    const int row = lane_index() % 4 * 2, column = turned_channel();
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
#pragma unroll
      for (int i = 0; i < ROWS / 4; ++i) {
        const float* held = sums[block] + i / 2 * 4 + i % 2;
        store_vector(staged.at(row + i / 2 * 8 + i % 2, 64 * block + column), Vector<float, 2>{held[0], held[2]});
      }
    share.template store<ROWS, BLOCKS>(staged, share.first_row, share.first_unit + warpgroup * 2 * BLOCKS);
  }
};
