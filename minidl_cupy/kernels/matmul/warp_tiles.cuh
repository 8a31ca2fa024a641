// How the interleaved loop's results leave, while the next tile's loads are in flight in all stages but one. Each warp
// passes its accumulators through its share of that stage, a panel of rows at a time, and stores them by whole rows.
#pragma once
#include <kernels/kit/epilogue.cuh>
#include <kernels/matmul/loaders.cuh>

namespace matmul {

// The arguments are those of `store_tile`. Each warp has WARP_BYTES of `scratch`, which no one reads any more.
template <int VECTOR, int WARP_BYTES, class Epilogue, class BlockMma, class RowOf>
DEVICE void store_warp_tiles(const Epilogue& epilogue, BlockMma& mma, RowOf row_of, int first_column, int columns, int slot, char* scratch) {
  using T = typename BlockMma::T;
  using Fragment = typename Epilogue::template Fragment<VECTOR>;
  constexpr int WARP_M = BlockMma::WARP_M, WARP_N = BlockMma::WARP_N, N_FRAGMENTS = BlockMma::N_FRAGMENTS;
  constexpr int FITTING = WARP_BYTES / (WARP_N * sizeof(T)), ROWS = FITTING >= 32 && WARP_M >= 32 ? 32 : FITTING >= 16 ? 16 : 8;
  constexpr int ACROSS = WARP_N < WARP * VECTOR ? WARP_N / VECTOR : WARP, ROW_STEP = WARP / ACROSS, PASSES = ROWS / ROW_STEP;
  constexpr int IN_FLIGHT = sizeof(typename Fragment::Fetched) * sizeof(T) <= 32 ? 4 : 2, BATCH = PASSES < IN_FLIGHT ? PASSES : IN_FLIGHT;
  using Panel = SwizzledTile<T, ROWS, WARP_N>;
  static_assert(Panel::BYTES <= WARP_BYTES && PASSES > 0);
  const u32 thread = own_thread<BlockMma::THREADS>();
  const int lane = thread % WARP, warp = thread / WARP;
  const int warp_m = warp / BlockMma::WARPS_N * WARP_M, warp_n = warp % BlockMma::WARPS_N * WARP_N;
  char* const panel = scratch + warp * WARP_BYTES;

  if (epilogue.has_bias()) {
    UNROLLED for (int j = 0; j < 2 * N_FRAGMENTS; ++j) {
      const float bias = epilogue.bias(first_column + min(warp_n + j / 2 * MMA_N + accumulator_column(j % 2, lane), columns - 1));
      UNROLLED for (int i = 0; i < WARP_M / 8; ++i) mma.accumulators[i / 2][j / 2][accumulator_in_row(i % 2, j % 2)] += bias;
    }
  }
  Vector<T, 2> pairs[WARP_M / 8][N_FRAGMENTS];  // rounded at once, which frees registers
  UNROLLED for (int i = 0; i < WARP_M / 8; ++i)
    UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j) {
      const float* pair = mma.accumulators[i / 2][j] + accumulator_in_row(i % 2, 0);
      pairs[i][j] = convert<T>(Vector<float, 2>{pair[0], pair[1]});
    }
  // Lane l knows the result's row for rows l and l + 32 of the warp's tile.
  const int upper_row = row_of(warp_m + lane), lower_row = WARP_M > WARP ? row_of(warp_m + WARP + lane) : -1;

  NOT_UNROLLED for (int left = 0; left < WARP_N; left += ACROSS * VECTOR) {
    const int n = left + lane % ACROSS * VECTOR;
    const bool valid = warp_n + n < columns;
    Fragment fragment(epilogue, first_column + (valid ? warp_n + n : 0));
    NOT_UNROLLED for (int top = 0; top < WARP_M; top += ROWS) {
      __syncwarp();
      UNROLLED for (int i = 0; i < WARP_M / 8; ++i) {
        if (8 * i / ROWS * ROWS != top) continue;
        UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j)  // the swizzle repeats after eight rows
          store_vector(Panel::at(panel + 8 * i % ROWS * Panel::PITCH, accumulator_row(0, lane), MMA_N * j + accumulator_column(0, lane)), pairs[i][j]);
      }
      __syncwarp();
      NOT_UNROLLED for (int pass = 0; pass < PASSES; pass += BATCH) {
        const int m = pass * ROW_STEP + lane / ACROSS;
        const auto own_row = [&](int i) {
          const int row = shuffle(top < WARP ? upper_row : lower_row, (top + m + i * ROW_STEP) % WARP);
          return valid ? row : -1;
        };
        store_rows<BATCH>(epilogue, fragment, own_row, [&](int i) { return load_vector<VECTOR>(Panel::at(panel, m + i * ROW_STEP, n)); });
      }
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      auto total = fragment.statistics();
      NOT_UNROLLED for (int gap = ACROSS; gap < WARP; gap *= 2) total.merge(shuffle(total, lane ^ gap));
      const auto of_warp = [&](int below) { return reinterpret_cast<decltype(total)*>(panel + below * BlockMma::WARPS_N * WARP_BYTES) + lane; };
      static_assert(ACROSS * sizeof(total) <= WARP_BYTES);
      __syncwarp();
      if (lane < ACROSS) *of_warp(0) = total;
      __syncthreads();
      if (warp_m == 0 && lane < ACROSS && valid) {
        NOT_UNROLLED for (int below = 1; below < BlockMma::TILE_M / WARP_M; ++below) total.merge(*of_warp(below));
        fragment.publish(epilogue, slot, total);
      }
      if constexpr (ACROSS * VECTOR < WARP_N) __syncthreads();
    }
  }
}
}  // namespace matmul
