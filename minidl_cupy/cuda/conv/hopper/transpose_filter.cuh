// Exchanges a filter's input and output channels, for the TF32 input gradient: wgmma cannot transpose TF32 operands.
#pragma once
#include <common.cuh>

struct TransposeFilter {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1;

  struct Params {
    const float* filter;  // [group, out, tap, in]
    float* transposed;    // [group, in, tap, out]
    int out_channels, in_channels;
    Divisor in_tiles, out_tiles, taps;
  };

  static DEVICE void run(const Params& p) {
    __shared__ float tile[WARP][WARP + 1];
    int index = blockIdx.x;
    const int first_in = p.in_tiles.peel(index) * WARP, first_out = p.out_tiles.peel(index) * WARP, tap = p.taps.peel(index), group = index, lane = lane_index();
    for (int row = threadIdx.x / WARP; row < WARP; row += THREADS / WARP)
      if (first_out + row < p.out_channels && first_in + lane < p.in_channels)
        tile[row][lane] = p.filter[((group * p.out_channels + first_out + row) * p.taps.value + tap) * p.in_channels + first_in + lane];
    __syncthreads();
    for (int row = threadIdx.x / WARP; row < WARP; row += THREADS / WARP)
      if (first_in + row < p.in_channels && first_out + lane < p.out_channels)
        p.transposed[((group * p.in_channels + first_in + row) * p.taps.value + tap) * p.out_channels + first_out + lane] = tile[lane][row];
  }
};
