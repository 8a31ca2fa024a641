// A block's MMA on CUDA cores for full float32, from sm_80 on. Each thread holds 8 x 8 accumulators, so that it issues
// sixteen FMAs for each read of shared memory, and every read is of 16 bytes: along K if the operand is K-major, and else
// along M or N.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

// A thread's eight rows of A, or columns of B. They lie in runs, spread evenly over the tile's EXTENT.
template <int EXTENT, bool TRANSPOSED> struct FloatFragment {
  using Tile = OperandTile<float, EXTENT, TRANSPOSED>;
  static constexpr int RUN = TRANSPOSED ? 4 : 2, SPREAD = EXTENT / 8 * RUN;  // longer runs would defeat a K-major swizzle
  int thread;

  DEVICE int index(int i) const { return thread * RUN + i / RUN * SPREAD + i % RUN; }
  // Four of K. The swizzle repeats from run to run, and saying so leaves the compiler few addresses to work out.
  DEVICE void load(float (&to)[8][4], const char* tile, int first_k) const {
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int run = i / RUN, line = i % RUN;
      const char* source = TRANSPOSED ? tile + first_k * Tile::PITCH + Tile::offset(line, index(0)) + run * SPREAD * 4
                                      : tile + (Tile::offset(index(line), 0) ^ first_k * 4) + run * SPREAD * Tile::PITCH;
      const Vector<float, 4> four = load_vector<4>(reinterpret_cast<const float*>(source));
      UNROLLED for (int j = 0; j < 4; ++j) (TRANSPOSED ? to[4 * run + j][line] : to[i][j]) = four[j];
    }
  }
};

template <int M, int N, bool TRANSPOSED_A, bool TRANSPOSED_B> struct FmaFloat {
  using T = float;
  static constexpr int TILE_M = M, TILE_N = N, THREADS = M * N / 64, WARPS_N = N / 64, K_BYTES = ROW_BYTES, STAGES = 3, TAPS = 1;
  static constexpr bool CP_ASYNC = true, TMA = false, INTERLEAVED = false;

  // A warp is 4 x 8 threads in Z order. Each half of it then reads just four vectors of an operand, and near lanes share
  // them, which halves the passes over shared memory.
  static DEVICE int even_bits(int bits) { return (bits & 1) | (bits >> 1 & 2) | (bits >> 2 & 4); }
  const FloatFragment<M, TRANSPOSED_A> rows{int(threadIdx.x / WARP / WARPS_N * 4) + even_bits(lane_index() / 2)};
  const FloatFragment<N, TRANSPOSED_B> columns{int(threadIdx.x / WARP % WARPS_N * 8) + even_bits(lane_index())};
  float accumulators[8][8] = {};

  // A K tile is summed apart and then added, so that rounding errors grow with the count of tiles and not with K.
  template <class TileA, class TileB, class LoadA, class LoadB>
  DEVICE void multiply(char* tile_a, char* tile_b, LoadA load_a, LoadB load_b) {
    load_a(), load_b();
    float part[8][8] = {};
#pragma unroll 2
    for (int first_k = 0; first_k < TileA::TILE_K; first_k += 4) {
      float a[8][4], b[8][4];
      rows.load(a, tile_a, first_k), columns.load(b, tile_b, first_k);
      UNROLLED for (int k = 0; k < 4; ++k)
        UNROLLED for (int i = 0; i < 64; ++i) {  // back and forth, so that each FMA reuses an operand of the last
          const int outer = i / 8, inner = outer % 2 ? 7 - i % 8 : i % 8, m = TRANSPOSED_B ? inner : outer, n = TRANSPOSED_B ? outer : inner;
          part[m][n] += a[m][k] * b[n][k];
        }
    }
    UNROLLED for (int i = 0; i < 64; ++i) accumulators[i / 8][i % 8] += part[i / 8][i % 8];
  }

  template <class Visit> DEVICE void for_each_pair(Visit visit) const {
    UNROLLED for (int j = 0; j < 8; j += 2)
      UNROLLED for (int i = 0; i < 8; ++i) visit(rows.index(i), columns.index(j), Vector<float, 2>{accumulators[i][j], accumulators[i][j + 1]});
  }
};
}  // namespace matmul
