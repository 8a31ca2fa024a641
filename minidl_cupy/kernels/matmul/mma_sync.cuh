// Multiplies two operand tiles with mma.sync. Four warps share a ROWS x COLUMNS product; each reads its fragments with
// ldmatrix, one 32-byte slice of the sum ahead of the products that use them.
#pragma once
#include <kernels/kit/tiles.cuh>

template <class T_, int ROWS_, int COLUMNS_, bool DIRECT_> struct TensorCores {
  using T = T_;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, THREADS = 128, STAGES = 3;
  static constexpr bool DIRECT = DIRECT_;
  static constexpr int WARPS_ACROSS = COLUMNS <= 32 ? 1 : ROWS <= 32 ? 4 : 2;
  static constexpr int WARP_ROWS = ROWS * WARPS_ACROSS / 4, WARP_COLUMNS = COLUMNS / WARPS_ACROSS;
  static constexpr int HALF = 16 / sizeof(T), SLICES = STEP_BYTES / 32;

  const int lane = lane_index(), first_row = threadIdx.x / WARP / WARPS_ACROSS * WARP_ROWS, first_column = threadIdx.x / WARP % WARPS_ACROSS * WARP_COLUMNS;
  float sums[WARP_ROWS / 16][WARP_COLUMNS / 8][4] = {};

  // Lines `first` to `first + 15` of a slice. Fragment i is of line block i % 2 and half i / 2, as mma takes its left
  // operand, or else the other way round, so that each pair is a right operand.
  template <class Layout, bool LEFT> DEVICE void load_fragments(u32 (&fragments)[4], char* tile, int first, int slice) const {
    const auto line_of = [&](int i) { return first + 8 * (LEFT ? i % 2 : i / 2); };
    const auto depth_of = [&](int i) { return HALF * (2 * slice + (LEFT ? i / 2 : i % 2)); };
    if constexpr (!Layout::TRANSPOSED) {
      load_matrices<false>(fragments, shared_address(tile) + Layout::offset(line_of(lane / 8) + lane % 8, depth_of(lane / 8)));
    } else if constexpr (sizeof(T) == 2) {
      load_matrices<true>(fragments, shared_address(tile) + Layout::offset(depth_of(lane / 8) + lane % 8, line_of(lane / 8)));
    } else {  // ldmatrix transposes 16-bit elements only
#pragma unroll
      for (int i = 0; i < 4; ++i)  // the swizzle repeats every four rows, so the depth is a constant offset
        fragments[i] = reinterpret_cast<const u32*>(tile + Layout::offset(lane % 4, line_of(i) + lane / 4))[depth_of(i) * Layout::COLUMNS];
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (u32& fragment : fragments) fragment = round_to_tf32(fragment);
    }
  }

  // `refill(0)` and `refill(1)` start the next loads, placed where the tensor cores have work queued.
  template <class Left, class Right, class Refill> DEVICE void multiply(char* left_tile, char* right_tile, Refill refill) {
    u32 left[2][WARP_ROWS / 16][4], right[2][WARP_COLUMNS / 16][4];
    const auto load_slice = [&](int slice) {
#pragma unroll
      for (int i = 0; i < WARP_ROWS / 16; ++i) load_fragments<Left, true>(left[slice % 2][i], left_tile, first_row + 16 * i, slice);
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / 16; ++j) load_fragments<Right, false>(right[slice % 2][j], right_tile, first_column + 16 * j, slice);
    };
    load_slice(0);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice < 2) refill(slice);
      if (slice + 1 < SLICES) load_slice(slice + 1);
#pragma unroll
      for (int i = 0; i < WARP_ROWS / 16; ++i)
#pragma unroll
        for (int j = 0; j < WARP_COLUMNS / 8; ++j) {
          const u32(&pairs)[4] = right[slice % 2][j / 2];
          mma<T>(sums[i][j], left[slice % 2][i], pairs[j % 2 * 2], pairs[j % 2 * 2 + 1]);
        }
    }
  }

  // Calls visit(row, column, sums) for each two adjacent sums that this thread holds.
  template <class Visit> DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int j = 0; j < WARP_COLUMNS / 8; ++j)
#pragma unroll
      for (int i = 0; i < WARP_ROWS / 8; ++i) {
        const float* pair = sums[i / 2][j] + i % 2 * 2;
        visit(first_row + 8 * i + lane / 4, first_column + 8 * j + lane % 4 * 2, Vector<float, 2>{pair[0], pair[1]});
      }
  }
};
