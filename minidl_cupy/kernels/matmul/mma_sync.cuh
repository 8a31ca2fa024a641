// A block's MMA on tensor cores. Its warps share the block tile, in warp tiles of up to 64 x 64: at that size a K step is
// 32 MMAs for 8 ldmatrix. Fragments are read one K step ahead of the MMAs that use them.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

// How a stage is filled.
constexpr int THROUGH_REGISTERS = 0, BY_CP_ASYNC = 1, BY_TMA = 2;

// A K tile has B_TILES of B, each for other rows of its A.
template <class T_, int M, int N, int M_WARPS, int N_WARPS, int K_TILE_BYTES, int B_TILES, int STAGE_COUNT, int LOADS, bool ALIGNED>
struct MmaSync {
  using T = T_;
  static constexpr int TILE_M = M, TILE_N = N, WARPS_M = M_WARPS, WARPS_N = N_WARPS, THREADS = WARPS_M * WARPS_N * WARP;
  static constexpr int K_BYTES = K_TILE_BYTES, TILE_K = K_BYTES / sizeof(T), STAGES = STAGE_COUNT, TAPS = B_TILES;
  static constexpr bool CP_ASYNC = LOADS == BY_CP_ASYNC, TMA = LOADS == BY_TMA, INTERLEAVED = ALIGNED;
  static constexpr int WARP_M = M / WARPS_M, WARP_N = N / WARPS_N, M_FRAGMENTS = WARP_M / MMA_M, N_FRAGMENTS = WARP_N / MMA_N;
  struct Fragments { u32 a[M_FRAGMENTS][4], b[N_FRAGMENTS / 2][4]; };  // of one K step

  static DEVICE int first_m() { return threadIdx.x / WARP / WARPS_N * WARP_M; }
  static DEVICE int first_n() { return threadIdx.x / WARP % WARPS_N * WARP_N; }

  // Of a stage that has B's tile `b_at` bytes after A's.
  template <class TileA, class TileB> struct Reader {
    FragmentReader<T, TileA, true> a;
    FragmentReader<T, TileB, false> b;

    DEVICE Reader(int b_at) : a(0, first_m()), b(b_at, first_n()) {
      if constexpr (INTERLEAVED) a.keep_in_registers(), b.keep_in_registers();
    }
    template <class WorkTile> DEVICE void aim(const WorkTile&) {}
    DEVICE void read(Fragments& to, int stage, int step) const {
      UNROLLED for (int j = 0; j < N_FRAGMENTS / 2; ++j) b.read(to.b[j], stage, j, step);
      UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) a.read(to.a[i], stage, i, step);
    }
  };

  float accumulators[M_FRAGMENTS][N_FRAGMENTS][4] = {};

  DEVICE void multiply(Fragments fragments) {
    const auto round = [](auto& operand) {
      UNROLLED for (auto& fragment : operand)
        UNROLLED for (u32& word : fragment) word = as_operand<T>(word);
    };
    round(fragments.a), round(fragments.b);
    UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
      UNROLLED for (int turn = 0; turn < N_FRAGMENTS; ++turn) {
        const int j = i % 2 ? N_FRAGMENTS - 1 - turn : turn;  // to and fro, so that each MMA shares an operand with the last
        const u32* halves = fragments.b[j / 2] + j % 2 * 2;
        mma<T>(accumulators[i][j], fragments.a[i], halves[0], halves[1]);
      }
  }

  // Adds one K tile, for the plain loop. `load_a` and `load_b` start the next loads, at moments when the tensor cores
  // have work queued.
  template <class TileA, class TileB, class LoadA, class LoadB>
  DEVICE void multiply(char* tile_a, char* tile_b, LoadA load_a, LoadB load_b) {
    const Reader<TileA, TileB> reader(tile_b - tile_a);
    Fragments fragments[2];
    reader.read(fragments[0], tile_a - shared_memory(), 0);
    UNROLLED for (int step = 0; step < K_TILE_STEPS; ++step) {
      if (step == 0) load_a();
      if (step == 1) load_b();
      if (step + 1 < K_TILE_STEPS) reader.read(fragments[1 - step % 2], tile_a - shared_memory(), step + 1);
      multiply(fragments[step % 2]);
    }
  }

  // This thread's two adjacent accumulators in the warp's `i`th eight rows and `j`th eight columns.
  DEVICE Vector<float, 2> pair(int i, int j) const {
    const float* first = accumulators[i / 2][j] + accumulator_in_row(i % 2, 0);
    return {first[0], first[1]};
  }
  // Calls visit(m, n, pair) for each of them.
  template <class Visit> DEVICE void for_each_pair(Visit visit) const {
    UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j)
      UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i)
        visit(first_m() + 8 * i + accumulator_row(0, lane_index()), first_n() + accumulator_column(4 * j, lane_index()), pair(i, j));
  }
  // Adds addend(n) to column n.
  template <class Addend> DEVICE void add_to_columns(Addend addend) {
    UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j)
      UNROLLED for (int n = 0; n < 2; ++n) {
        const float value = addend(first_n() + accumulator_column(4 * j + n, lane_index()));
        UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i) accumulators[i / 2][j][accumulator_in_row(i % 2, n)] += value;
      }
  }
};
}  // namespace matmul
