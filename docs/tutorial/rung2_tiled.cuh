// Rung 2: an implicit GEMM, tiled in shared memory and in registers.
//
//   GEMM view   M = pixels, N = output channels, K = taps x input channels. A K tile is one tap.
//   Tile        128 x 64 for a block, and 8 x 8 for a thread.
#include "layer.cuh"

namespace tutorial {

struct Tiled {
  static constexpr int TILE_M = 128, TILE_N = OUT_CHANNELS, TILE_K = IN_CHANNELS, THREAD_M = 8, THREAD_N = 8;
  static constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
  static constexpr int THREADS = THREADS_M * THREADS_N, MIN_BLOCKS = 3;
  static constexpr int PITCH = TILE_K + 4;  // so that each row starts four banks after the one above
  struct SharedStorage { float a[TILE_M][PITCH], b[TILE_N][PITCH]; };
  using Params = ForwardParams;

  static DEVICE void run(const Params& p) {
    auto& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    const int first_pixel = blockIdx.x * TILE_M;
    // A thread has every THREADS_M-th row from `m` on, and every THREADS_N-th column from `n` on.
    const int m = threadIdx.x / THREADS_N, n = threadIdx.x % THREADS_N;
    float accumulators[THREAD_M][THREAD_N] = {};

    NOT_UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      load(p, shared, first_pixel, tap);
      __syncthreads();
      NOT_UNROLLED for (int k = 0; k < TILE_K; k += 4) {
        Vector<float, 4> a[THREAD_M], b[THREAD_N];
        UNROLLED for (int i = 0; i < THREAD_M; ++i) a[i] = load_vector<4>(&shared.a[m + i * THREADS_M][k]);
        UNROLLED for (int j = 0; j < THREAD_N; ++j) b[j] = load_vector<4>(&shared.b[n + j * THREADS_N][k]);
        UNROLLED for (int i = 0; i < THREAD_M; ++i)
          UNROLLED for (int j = 0; j < THREAD_N; ++j)
            UNROLLED for (int v = 0; v < 4; ++v) accumulators[i][j] += a[i][v] * b[j][v];
      }
      __syncthreads();  // all have read this K tile before the next replaces it
    }

    UNROLLED for (int i = 0; i < THREAD_M; ++i) {
      const int pixel = first_pixel + m + i * THREADS_M;
      if (pixel >= p.images.pixels) break;
      UNROLLED for (int j = 0; j < THREAD_N; ++j)
        p.y[pixel * OUT_CHANNELS + n + j * THREADS_N] = convert<bfloat16>(accumulators[i][j]);
    }
  }

  // Eight adjacent threads read the 128 bytes of one row, so the loads are coalesced.
  static DEVICE void load(const Params& p, SharedStorage& shared, int first_pixel, int tap) {
    constexpr int ACROSS = TILE_K / VECTOR, ROW_STEP = THREADS / ACROSS;
    const int top = threadIdx.x / ACROSS, k = threadIdx.x % ACROSS * VECTOR;
    UNROLLED for (int i = 0; i < TILE_M / ROW_STEP; ++i) {
      const int row = top + i * ROW_STEP, source = p.images.source(first_pixel + row, tap);
      Vector<bfloat16, VECTOR> values = {};
      if (source >= 0) values = load_vector<VECTOR>(p.x + source * IN_CHANNELS + k);
      store_vector(&shared.a[row][k], convert<float>(values));
    }
    UNROLLED for (int i = 0; i < TILE_N / ROW_STEP; ++i) {
      const int row = top + i * ROW_STEP;
      store_vector(&shared.b[row][k], convert<float>(load_vector<VECTOR>(p.w + filter_index(row, tap, k))));
    }
  }
};
}  // namespace tutorial
