// How the interleaved loop's results leave. Each warp works alone, in its part of some scratch: it lays a panel of 16
// rows out there, or of 8 in 32-bit types, and then stores that by whole rows.
#pragma once
#include <kernels/kit/epilogue.cuh>
#include <kernels/matmul/interleaved.cuh>

namespace matmul {

// For the largest warp tile: a panel, and the numbers of its rows.
constexpr int WARP_SCRATCH_BYTES = MMA_M * ROW_BYTES + 64 * sizeof(int);

// The `row_of` of a tile whose rows follow each other in the result.
struct AdjacentRows {
  int first, count;

  DEVICE int operator()(int m) const { return m < count ? first + m : -1; }
};

// A warp's panel. `lay_out` takes a lane's pairs of eight rows, and `vector` gives it VECTOR adjacent columns of one row.
template <class T, int WARP_N, int VECTOR> struct WarpPanel {
  using Tile = SwizzledTile<T, 32 / sizeof(T), WARP_N == 48 ? 64 : WARP_N, 8 * sizeof(T)>;
  static constexpr int ACROSS = Tile::COLUMNS / VECTOR, ROW_STEP = WARP / ACROSS, PAIRS = WARP_N / MMA_N, RUNS = Tile::COLUMNS / 32;
  // A lane can store its four pairs of a run of 32 columns together. ldmatrix then deals each quad's out by columns.
  static constexpr bool BY_RUNS = VECTOR == 8 && RUNS > 0;
  char* const data;

  DEVICE u32 slot(int row, int in_quad, int run) const {
    return shared_address(data) + ((run * Tile::ROWS + row) * 4 + (in_quad ^ row / 2 % 4 ^ 2 * run)) * 16;
  }
  DEVICE void lay_out(int top, const Vector<T, 2> (&pairs)[PAIRS]) const {
    const int lane = lane_index(), row = accumulator_row(0, lane);
    if constexpr (BY_RUNS) {
      UNROLLED for (int run = 0; run < RUNS; ++run) {
        Vector<u32, 4> words;
        UNROLLED for (int j = 0; j < 4; ++j) words[j] = bit_cast<u32>(pairs[min(4 * run + j, PAIRS - 1)]);
        store_vector(shared_pointer<u32>(slot(row, lane % 4, run) + top * 64), words);
      }
    } else {
      UNROLLED for (int j = 0; j < PAIRS; ++j) store_vector(Tile::at(data, top + row, accumulator_column(4 * j, lane)), pairs[j]);
    }
  }
  // By the whole warp, for ROW_STEP rows.
  DEVICE Vector<T, VECTOR> vector(int top) const {
    const int lane = lane_index();
    if constexpr (BY_RUNS) {
      u32 words[4];
      ldmatrix<false>(words, slot(top % 8 + lane % 8 / RUNS, lane / 8, lane % RUNS) + top / 8 * 8 * 64);
      return bit_cast<Vector<T, VECTOR>>(Vector<u32, 4>{words[0], words[1], words[2], words[3]});
    } else {
      return load_vector<VECTOR>(Tile::at(data, top + lane / ACROSS, lane % ACROSS * VECTOR));
    }
  }
};

// As the kit's `store_tile`. The results are rounded to T.
template <class T, int VECTOR, class Epilogue, class BlockMma, class RowOf>
DEVICE void store_by_warps(const Epilogue& epilogue, BlockMma& mma, char* scratch, RowOf row_of, int first_column, int columns, int slot) {
  using Fragment = typename Epilogue::template Fragment<VECTOR>;
  constexpr int WARP_M = BlockMma::WARP_M, WARP_N = BlockMma::WARP_N, WARPS = BlockMma::THREADS / WARP;
  using Panel = WarpPanel<T, WARP_N, VECTOR>;
  constexpr int ACROSS = Panel::ACROSS, ROW_STEP = Panel::ROW_STEP, ROWS = Panel::Tile::ROWS, BATCH = ROWS / ROW_STEP < 4 ? ROWS / ROW_STEP : 4;
  constexpr bool LISTS_ROWS = !same_type<RowOf, AdjacentRows>;
  constexpr int WARP_BYTES = Panel::Tile::BYTES + (WARP_M + 31) / 32 * ROW_BYTES;
  constexpr int ROOM = BlockMma::TMA ? WARPS * WARP_SCRATCH_BYTES : SharedStorage<BlockMma>::STAGE_BYTES;
  static_assert(ACROSS <= WARP && BATCH > 0 && WARPS * WARP_BYTES <= ROOM);

  const int warp = threadIdx.x / WARP, lane = lane_index(), own_row = lane / ACROSS, own_column = lane % ACROSS * VECTOR;
  const Panel panel{scratch + warp * WARP_BYTES};
  int* const rows = reinterpret_cast<int*>(panel.data + Panel::Tile::BYTES);
  if constexpr (LISTS_ROWS) {
    UNROLLED for (int m = lane; m - lane < WARP_M; m += WARP) rows[m] = row_of(mma.first_m() + m);
    __syncwarp();
  }
  if (epilogue.has_bias()) mma.add_to_columns([&](int n) { return epilogue.bias(first_column + min(n, columns - 1)); });
  Vector<T, 2> pairs[WARP_M / 8][BlockMma::N_FRAGMENTS];
  UNROLLED for (int i = 0; i < WARP_M / 8; ++i)
    UNROLLED for (int j = 0; j < BlockMma::N_FRAGMENTS; ++j) pairs[i][j] = convert<T>(mma.pair(i, j));

  const bool valid = own_column < WARP_N && mma.first_n() + own_column < columns;
  Fragment fragment(epilogue, first_column + (valid ? mma.first_n() + own_column : 0));
  if constexpr (!LISTS_ROWS) row_of = {row_of.first + mma.first_m() + own_row, valid ? row_of.count - mma.first_m() - own_row : 0};
  const auto row_below = [&](int m) { return !LISTS_ROWS ? row_of(m) : valid ? rows[own_row + m] : -1; };
  if constexpr (FETCHES<Fragment>) {
#pragma unroll 4
    for (int m = ROWS; m < WARP_M; m += ROW_STEP)
      if (row_below(m) >= 0) fragment.prefetch(epilogue, row_below(m));
  }
  // Only an epilogue that keeps nothing but its column is short enough to be compiled for each panel.
#pragma unroll(sizeof(Fragment) == sizeof(int) && VECTOR > 2 ? WARP_M : 1)
  for (int top = 0; top < WARP_M; top += ROWS) {
    UNROLLED for (int i = 0; i < WARP_M / 8; ++i)
      if (8 * i / ROWS * ROWS == top) panel.lay_out(8 * i % ROWS, pairs[i]);
    __syncwarp();
    NOT_UNROLLED for (int first = 0; first < ROWS; first += BATCH * ROW_STEP) {
      Vector<T, VECTOR> values[BATCH];
      UNROLLED for (int i = 0; i < BATCH; ++i) values[i] = panel.vector(first + i * ROW_STEP);
      const auto below = [&](int i) { return top + first + i * ROW_STEP; };
      if constexpr (LISTS_ROWS || !__is_empty(typename Fragment::Fetched) || Epilogue::GATHERS_STATISTICS) {
        store_rows<BATCH>(epilogue, fragment, [&](int i) { return row_below(below(i)); }, [&](int i) { return values[i]; });
      } else {  // with no stand-in for a missing row, each address is the last one plus a constant
        UNROLLED for (int i = 0; i < BATCH; ++i) fragment.store(epilogue, i64(row_of.first) + below(i), values[i], {}, below(i) < row_of.count);
      }
    }
    __syncwarp();
  }
  if constexpr (Epilogue::GATHERS_STATISTICS) {
    named_barrier_sync(0, BlockMma::THREADS);
    constexpr int SHARERS = BlockMma::WARPS_M * WARP, BYTES = BlockMma::WARPS_M * ACROSS * sizeof(fragment.statistics());
    static_assert(BlockMma::WARPS_N * BYTES <= ROOM);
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
    store_by_warps<float, 4>(StoreEpilogue<float>{workspace, nullptr, pitch}, mma, scratch, AdjacentRows{first_row, rows}, first_column, columns, 0);
  }
}
}  // namespace matmul
