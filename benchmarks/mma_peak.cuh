// Nothing but mma.sync, on a warp tile of 64 x 64 whose operands stay in registers.
#include <kernels/kit/common.cuh>

template <class T> struct MmaPeak {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1, M_FRAGMENTS = 4, N_FRAGMENTS = 8;
  static constexpr int WORDS = 4 * M_FRAGMENTS + 2 * N_FRAGMENTS;  // that a thread reads
  static constexpr int STEP_FLOPS = THREADS / WARP * M_FRAGMENTS * N_FRAGMENTS * 2 * 16 * 8 * 16;
  struct Params {
    const u32* operands;
    float* sums;
    int steps;
  };

  static DEVICE void run(const Params& p) {
    const u32* words = p.operands + threadIdx.x * WORDS;
    u32 a[M_FRAGMENTS][4], b[N_FRAGMENTS][2];
    UNROLLED for (auto& fragment : a)
      UNROLLED for (u32& word : fragment) word = *words++;
    UNROLLED for (auto& fragment : b)
      UNROLLED for (u32& word : fragment) word = *words++;

    float accumulators[M_FRAGMENTS][N_FRAGMENTS][4] = {}, sum = 0;
    NOT_UNROLLED for (int step = 0; step < p.steps; ++step)
      UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
        UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j) mma<T>(accumulators[i][j], a[i], b[j][0], b[j][1]);
    UNROLLED for (const auto& row : accumulators)
      UNROLLED for (const auto& fragment : row) sum += fragment[0] + fragment[1] + fragment[2] + fragment[3];
    p.sums[blockIdx.x * THREADS + threadIdx.x] = sum;
  }
};
