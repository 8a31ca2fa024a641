// A block's MMA on tensor cores, from sm_80 on. Four warps share the block tile. Each reads the fragments of its warp
// tile with ldmatrix, one K step ahead of the MMAs that use them.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

template <class T_, int M, int N, bool ASYNC> struct MmaSync {
  using T = T_;
  static constexpr int TILE_M = M, TILE_N = N, WARPS = 4, THREADS = WARPS * WARP;
  static constexpr bool CP_ASYNC = ASYNC;
  static constexpr int WARPS_N = N <= 32 ? 1 : M <= 32 ? 4 : 2, WARP_M = M * WARPS_N / WARPS, WARP_N = N / WARPS_N;
  static constexpr int M_FRAGMENTS = WARP_M / MMA_M, N_FRAGMENTS = WARP_N / MMA_N;

  const int lane = lane_index();
  const int warp_m = threadIdx.x / WARP / WARPS_N * WARP_M, warp_n = threadIdx.x / WARP % WARPS_N * WARP_N;
  float accumulators[M_FRAGMENTS][N_FRAGMENTS][4] = {};

  // Adds one K tile. `load_a` and `load_b` start the next loads, at moments when the tensor cores have work queued.
  template <class TileA, class TileB, class LoadA, class LoadB>
  DEVICE void multiply(char* tile_a, char* tile_b, LoadA load_a, LoadB load_b) {
    u32 a[2][M_FRAGMENTS][4], b[2][N_FRAGMENTS / 2][4];  // for this K step and the next
    const auto load_step = [&](int step) {
      UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
        load_fragment<T, TileA, true>(a[step % 2][i], tile_a, warp_m + 16 * i, step, lane);
      UNROLLED for (int j = 0; j < N_FRAGMENTS / 2; ++j)
        load_fragment<T, TileB, false>(b[step % 2][j], tile_b, warp_n + 16 * j, step, lane);
    };
    load_step(0);
    UNROLLED for (int step = 0; step < K_TILE_STEPS; ++step) {
      if (step == 0) load_a();
      if (step == 1) load_b();
      if (step + 1 < K_TILE_STEPS) load_step(step + 1);
      UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
        UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j) {
          const u32* halves = b[step % 2][j / 2] + j % 2 * 2;
          mma<T>(accumulators[i][j], a[step % 2][i], halves[0], halves[1]);
        }
    }
  }

  // Calls visit(m, n, pair) for each two adjacent accumulators of this thread.
  template <class Visit> DEVICE void for_each_pair(Visit visit) const {
    UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j)
      UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i) {  // the upper and the lower row of each fragment
        const float* pair = accumulators[i / 2][j] + accumulator_in_row(i % 2, 0);
        const int m = warp_m + 8 * i + accumulator_row(0, lane), n = warp_n + MMA_N * j + accumulator_column(0, lane);
        visit(m, n, Vector<float, 2>{pair[0], pair[1]});
      }
  }
};
}  // namespace matmul
