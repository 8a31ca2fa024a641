// A block's MMA on tensor cores. Four or eight warps share the block tile, in warp tiles of up to 64 x 64: at that size a
// K step is 32 MMAs for 8 ldmatrix. Fragments are read one K step ahead of the MMAs that use them.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

template <class T_, int M, int N, int WARPS, int K_TILE_BYTES, int STAGE_COUNT, bool ASYNC, bool ALIGNED> struct MmaSync {
  using T = T_;
  static constexpr int TILE_M = M, TILE_N = N, THREADS = WARPS * WARP, K_BYTES = K_TILE_BYTES, STAGES = STAGE_COUNT;
  static constexpr bool CP_ASYNC = ASYNC, INTERLEAVED = ALIGNED;
  static constexpr int WARPS_N = M >= 4 * N ? 1 : N * WARPS >= 16 * M ? 4 : 2, WARP_M = M * WARPS_N / WARPS, WARP_N = N / WARPS_N;
  static constexpr int M_FRAGMENTS = WARP_M / MMA_M, N_FRAGMENTS = WARP_N / MMA_N;
  struct Fragments { u32 a[M_FRAGMENTS][4], b[N_FRAGMENTS / 2][4]; };  // of one K step

  const int lane = lane_index();
  const int warp_m = threadIdx.x / WARP / WARPS_N * WARP_M, warp_n = threadIdx.x / WARP % WARPS_N * WARP_N;
  float accumulators[M_FRAGMENTS][N_FRAGMENTS][4] = {};

  template <class TileA, class TileB> DEVICE void read(Fragments& to, char* tile_a, char* tile_b, int step) const {
    UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) load_fragment<T, TileA, true>(to.a[i], tile_a, warp_m, i, step, lane);
    UNROLLED for (int j = 0; j < N_FRAGMENTS / 2; ++j) load_fragment<T, TileB, false>(to.b[j], tile_b, warp_n, j, step, lane);
  }
  DEVICE void multiply(Fragments fragments) {
    const auto round = [](auto& operand) {
      UNROLLED for (auto& fragment : operand)
        UNROLLED for (u32& word : fragment) word = as_operand<T>(word);
    };
    round(fragments.a), round(fragments.b);
    UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
      UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j) {
        const u32* halves = fragments.b[j / 2] + j % 2 * 2;
        mma<T>(accumulators[i][j], fragments.a[i], halves[0], halves[1]);
      }
  }

  // Adds one K tile, for the plain loop. `load_a` and `load_b` start the next loads, at moments when the tensor cores
  // have work queued.
  template <class TileA, class TileB, class LoadA, class LoadB>
  DEVICE void multiply(char* tile_a, char* tile_b, LoadA load_a, LoadB load_b) {
    Fragments fragments[2];
    read<TileA, TileB>(fragments[0], tile_a, tile_b, 0);
    UNROLLED for (int step = 0; step < K_TILE_STEPS; ++step) {
      if (step == 0) load_a();
      if (step == 1) load_b();
      if (step + 1 < K_TILE_STEPS) read<TileA, TileB>(fragments[1 - step % 2], tile_a, tile_b, step + 1);
      multiply(fragments[step % 2]);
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
