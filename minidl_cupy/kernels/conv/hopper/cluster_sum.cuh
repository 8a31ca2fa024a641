// A tile of float sums that the BLOCKS blocks of a cluster each hold a part of. Each block lays its part out in its own
// shared memory. After `share`, any block can read any cell's total, which is added in the order of the ranks.
#pragma once
#include <kernels/kit/common.cuh>

template <int PITCH, int BLOCKS> struct ClusterSum {
  float* own;

  static DEVICE int rank() { return blockIdx.x % BLOCKS; }
  DEVICE float* at(int row, int column) const { return own + row * PITCH + column; }

  // Every thread that is still running takes part. A block alone joins just the `threads` at its named barrier.
  DEVICE void share(int barrier, int threads) const {
    if constexpr (BLOCKS == 1) sync_threads(barrier, threads);
    else sync_cluster();
  }
  // A block's shared memory must outlive the others' reads. Every total must have been used, or it could still be in flight.
  DEVICE void finish() const {
    if constexpr (BLOCKS > 1) meet_cluster();
  }

  template <int COUNT> DEVICE Vector<float, COUNT> total(int row, int column) const {
    if constexpr (BLOCKS == 1) return load_vector<COUNT>(at(row, column));
    Vector<float, COUNT> sums = {};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
#pragma unroll
      for (int first = 0; first < COUNT; first += 4) {
        const Vector<float, 4> part = load_from_block(shared_address(at(row, column + first)), block);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[first + i] += part[i];
      }
    return sums;
  }
};
