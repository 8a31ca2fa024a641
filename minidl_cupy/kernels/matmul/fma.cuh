// A block's MMA on CUDA cores: for float64, for full float32, and for bfloat16 on Turing. Each of 16 x 16 threads holds
// 4 x 4 accumulators of a 64 x 64 block tile. Along each side it has two pairs, half the tile apart.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

template <class T_, bool ASYNC> struct Fma {
  using T = T_;
  using Accumulator = Compute<T>;
  using Pair = Vector<Accumulator, 2>;
  static constexpr int TILE_M = 64, TILE_N = 64, THREADS = 256, K_STEP = sizeof(T) == 8 ? 2 : 4;
  static constexpr int K_BYTES = ROW_BYTES, STAGES = 3, TAPS = 1;
  static constexpr bool CP_ASYNC = ASYNC, TMA = false, INTERLEAVED = false;

  const int thread_m = threadIdx.x / 16 * 2, thread_n = threadIdx.x % 16 * 2;
  Accumulator accumulators[4][4] = {};

  static DEVICE int own_index(int first, int i) { return first + i / 2 * 32 + i % 2; }

  template <class Tile> static DEVICE void load_step(Accumulator (&to)[4][K_STEP], char* tile, int first, int first_k) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      if constexpr (!Tile::TRANSPOSED) {
        const auto row = convert<Accumulator>(load_vector<K_STEP>(Tile::at(tile, own_index(first, i), first_k)));
        UNROLLED for (int k = 0; k < K_STEP; ++k) to[i][k] = row[k];
      } else if (i % 2 == 0) {
        UNROLLED for (int k = 0; k < K_STEP; ++k) {
          const auto pair = convert<Accumulator>(load_vector<2>(Tile::at(tile, first_k + k, own_index(first, i))));
          to[i][k] = pair[0], to[i + 1][k] = pair[1];
        }
      }
    }
  }

  // A K tile is summed apart and then added, so that rounding errors grow with the count of tiles and not with K.
  template <class TileA, class TileB, class LoadA, class LoadB>
  DEVICE void multiply(char* tile_a, char* tile_b, LoadA load_a, LoadB load_b) {
    load_a(), load_b();
    Accumulator part[4][4] = {};
#pragma unroll 2
    for (int first_k = 0; first_k < TileA::TILE_K; first_k += K_STEP) {
      Accumulator a[4][K_STEP], b[4][K_STEP];
      load_step<TileA>(a, tile_a, thread_m, first_k);
      load_step<TileB>(b, tile_b, thread_n, first_k);
      UNROLLED for (int k = 0; k < K_STEP; ++k)
        UNROLLED for (int i = 0; i < 16; ++i) part[i / 4][i % 4] += a[i / 4][k] * b[i % 4][k];
    }
    UNROLLED for (int i = 0; i < 16; ++i) accumulators[i / 4][i % 4] += part[i / 4][i % 4];
  }

  template <class Visit> DEVICE void for_each_pair(Visit visit) const {
    UNROLLED for (int j = 0; j < 4; j += 2)
      UNROLLED for (int i = 0; i < 4; ++i)
        visit(own_index(thread_m, i), own_index(thread_n, j), Pair{accumulators[i][j], accumulators[i][j + 1]});
  }
};
}  // namespace matmul
