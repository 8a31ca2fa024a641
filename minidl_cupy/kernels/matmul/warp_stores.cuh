// How the interleaved loop's results leave. Each warp works alone, in its part of one free stage: it lays a panel of 16
// rows out there, or of 8 in 32-bit types, and then stores that by whole rows.
#pragma once
#include <kernels/kit/epilogue.cuh>
#include <kernels/matmul/interleaved.cuh>

namespace matmul {

// As the kit's `store_tile`. The results are rounded to T.
template <class T, int VECTOR, class Epilogue, class BlockMma, class RowOf>
DEVICE void store_by_warps(const Epilogue& epilogue, BlockMma& mma, char* scratch, RowOf row_of, int first_column, int columns, int slot) {
  using Fragment = typename Epilogue::template Fragment<VECTOR>;
  constexpr int WARP_M = BlockMma::WARP_M, WARP_N = BlockMma::WARP_N, WARPS = BlockMma::THREADS / WARP;
  using Panel = SwizzledTile<T, 32 / sizeof(T), WARP_N == 48 ? 64 : WARP_N, 8 * sizeof(T)>;
  constexpr int ACROSS = Panel::COLUMNS / VECTOR, ROW_STEP = WARP / ACROSS, BATCH = Panel::ROWS / ROW_STEP < 4 ? Panel::ROWS / ROW_STEP : 4;
  constexpr int WARP_BYTES = Panel::BYTES + (WARP_M + 31) / 32 * ROW_BYTES;
  static_assert(ACROSS <= WARP && BATCH > 0 && WARPS * WARP_BYTES <= SharedStorage<BlockMma>::STAGE_BYTES);

  const int warp = threadIdx.x / WARP, lane = lane_index(), own_row = lane / ACROSS, own_column = lane % ACROSS * VECTOR;
  char* const panel = scratch + warp * WARP_BYTES;
  int* const rows = reinterpret_cast<int*>(panel + Panel::BYTES);
  UNROLLED for (int m = lane; m - lane < WARP_M; m += WARP) rows[m] = row_of(mma.first_m() + m);
  __syncwarp();
  if (epilogue.has_bias()) mma.add_to_columns([&](int n) { return epilogue.bias(first_column + min(n, columns - 1)); });
  Vector<T, 2> pairs[WARP_M / 8][BlockMma::N_FRAGMENTS];
  UNROLLED for (int i = 0; i < WARP_M / 8; ++i)
    UNROLLED for (int j = 0; j < BlockMma::N_FRAGMENTS; ++j) pairs[i][j] = convert<T>(mma.pair(i, j));

  const bool valid = own_column < WARP_N && mma.first_n() + own_column < columns;
  Fragment fragment(epilogue, first_column + (valid ? mma.first_n() + own_column : 0));
  if constexpr (FETCHES<Fragment>) {
#pragma unroll 4
    for (int m = own_row + Panel::ROWS; valid && m < WARP_M; m += ROW_STEP)
      if (rows[m] >= 0) fragment.prefetch(epilogue, rows[m]);
  }
  // Only an epilogue that keeps nothing but its column is short enough to be compiled for each panel.
#pragma unroll(sizeof(Fragment) == sizeof(int) && VECTOR > 2 ? WARP_M : 1)
  for (int top = 0; top < WARP_M; top += Panel::ROWS) {
    UNROLLED for (int i = 0; i < WARP_M / 8; ++i) {
      if (8 * i / Panel::ROWS * Panel::ROWS != top) continue;
      UNROLLED for (int j = 0; j < BlockMma::N_FRAGMENTS; ++j)
        store_vector(Panel::at(panel, 8 * i % Panel::ROWS + accumulator_row(0, lane), accumulator_column(4 * j, lane)), pairs[i][j]);
    }
    __syncwarp();
    NOT_UNROLLED for (int first = 0; first < Panel::ROWS; first += BATCH * ROW_STEP) {
      const int m = first + own_row;
      store_rows<BATCH>(epilogue, fragment, [&](int i) { return valid ? rows[top + m + i * ROW_STEP] : -1; },
                        [&](int i) { return load_vector<VECTOR>(Panel::at(panel, m + i * ROW_STEP, own_column)); });
    }
    __syncwarp();
  }
  if constexpr (Epilogue::GATHERS_STATISTICS) {
    __syncthreads();
    constexpr int SHARERS = BlockMma::WARPS_M * WARP, BYTES = BlockMma::WARPS_M * ACROSS * sizeof(fragment.statistics());
    static_assert(BlockMma::WARPS_N * BYTES <= SharedStorage<BlockMma>::STAGE_BYTES);
    const int sharer = warp / BlockMma::WARPS_N * WARP + lane;
    publish_statistics<ACROSS, SHARERS, BlockMma::THREADS>(epilogue, fragment, valid, slot, sharer, scratch + warp % BlockMma::WARPS_N * BYTES, 0);
  }
}

// ---- For kernels that have either loop, as their BlockMma says

template <int VECTOR, class Epilogue, class BlockMma, class... Place>
DEVICE void store_result_tile(const Epilogue& epilogue, BlockMma& mma, char* scratch, Place... place) {
  if constexpr (BlockMma::INTERLEAVED) store_by_warps<typename BlockMma::T, VECTOR>(epilogue, mma, scratch, place...);
  else store_tile<VECTOR, SharedStorage<BlockMma>::BYTES>(epilogue, mma, place...);
}

// Whole lines leave an SM half as fast again as the sectors of `store_partial` do.
template <int VECTOR, class BlockMma, class Accumulator>
DEVICE void store_partial_tile(BlockMma& mma, char* scratch, Accumulator* workspace, int pitch, int first_row, int first_column, int rows, int columns) {
  if constexpr (!BlockMma::INTERLEAVED || VECTOR < 4) {
    store_partial<VECTOR>(mma, workspace, pitch, first_row, first_column, rows, columns);
  } else {
    const auto row_of = [&](int m) { return m < rows ? first_row + m : -1; };
    store_by_warps<float, 4>(StoreEpilogue<float>{workspace, nullptr, pitch}, mma, scratch, row_of, first_column, columns, 0);
  }
}
}  // namespace matmul
