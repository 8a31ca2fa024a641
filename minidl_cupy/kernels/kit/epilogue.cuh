// The epilogue: what a kernel does with its finished accumulators. Bias, activations, residuals, casts and statistics
// all arrive through this one functor, so a kernel knows none of them.
//
// It sees the result as a matrix. In a convolution a row is a pixel, counted over batch and space, and a column is a
// channel. A kernel adds `bias(column)` to each accumulator and rounds it to T. Each thread then opens a Fragment of
// COUNT adjacent columns, and feeds it any number of rows. The first column is a multiple of COUNT, and all are in
// bounds. `fetch` is apart from `store` so that many loads can be in flight at once. A `store` whose row may not exist takes
// that as a bool, and has no branch: the few warps that run an epilogue must overlap their rows to keep busy.
#pragma once
#include <kernels/kit/tiles.cuh>

// The plain epilogue, and the model for generated ones.
template <class T> struct StoreEpilogue {
  T* output;
  const T* bias_values;  // or null
  int columns;

  // If true, Fragment also has:
  //   struct Statistics;         plain words, with `merge(const Statistics& later)`
  //   Statistics statistics();   of the rows stored so far, which may be none
  //   bool needs_samples();      whether rows that may not exist must first be shown to `store` as a Sample
  //   void publish(const Epilogue&, int slot, const Statistics&);
  // The kernel publishes every column exactly once in each of its plan's slots.
  static constexpr bool GATHERS_STATISTICS = false;

  DEVICE bool has_bias() const { return bias_values != nullptr; }
  DEVICE Compute<T> bias(int column) const { return convert<Compute<T>>(bias_values[column]); }

  template <int COUNT> struct Fragment {
    struct Fetched {};
    int column;

    DEVICE Fragment(const StoreEpilogue&, int column) : column(column) {}
    DEVICE Fetched fetch(const StoreEpilogue&, i64) const { return {}; }
    template <class Exists = Always>
    DEVICE void store(const StoreEpilogue& epilogue, i64 row, const Vector<T, COUNT>& values, const Fetched&, Exists exists = {}) {
      store_vector_if(exists, epilogue.output + row * epilogue.columns + column, values);
    }
  };
};

// Whether an epilogue loads anything for each row. Then its Fragment has `prefetch(epilogue, row)`, which brings that to
// L2 and takes no registers. It must get no stand-in for a missing row: prefetches of one line by all SMs queue up.
template <class Fragment> constexpr bool FETCHES = sizeof(typename Fragment::Fetched) > 1;

// COUNT rows on their way to a fragment, with all their loads in flight together. A row of -1 is left out.
template <int COUNT, class Epilogue, class Fragment> struct RowBatch {
  const Epilogue& epilogue;
  Fragment& fragment;
  int rows[COUNT];
  typename Fragment::Fetched fetched[COUNT];

  DEVICE RowBatch(const Epilogue& epilogue, Fragment& fragment) : epilogue(epilogue), fragment(fragment) {}
  DEVICE void fetch(int i, int row) { rows[i] = row, fetched[i] = fragment.fetch(epilogue, max(row, 0)); }
  // Once `stored(i)` is called, that place in the batch may be fetched anew.
  template <class ValuesOf, class Stored> DEVICE void store(ValuesOf values_of, Stored stored) {
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      int all = -1;
      UNROLLED for (const int row : rows) all &= row;
      if (__builtin_expect(fragment.needs_samples() && all >= 0, false))
        UNROLLED for (int i = 0; i < COUNT; ++i) fragment.store(epilogue, rows[i], values_of(i), fetched[i], Sample{rows[i] >= 0});
    }
    UNROLLED for (int i = 0; i < COUNT; ++i) fragment.store(epilogue, rows[i], values_of(i), fetched[i], rows[i] >= 0), stored(i);
  }
};

template <int COUNT, class Epilogue, class Fragment, class RowOf, class ValuesOf>
DEVICE void store_rows(const Epilogue& epilogue, Fragment& fragment, RowOf row_of, ValuesOf values_of) {
  RowBatch<COUNT, Epilogue, Fragment> batch(epilogue, fragment);
  UNROLLED for (int i = 0; i < COUNT; ++i) batch.fetch(i, row_of(i));
  batch.store(values_of, [](int) {});
}

// Merges the statistics of THREADS threads in a fixed order, and publishes them in `slot`. Thread t holds fragment
// t % ACROSS, which is `valid` unless it lies past the last column. `scratch` is shared memory that nothing else uses
// by now; named barrier `barrier` joins the threads, among JOINING in all.
template <int ACROSS, int THREADS, int JOINING = THREADS, class Epilogue, class Fragment>
DEVICE void publish_statistics(const Epilogue& epilogue, Fragment& fragment, bool valid, int slot, int thread,
                               char* scratch, int barrier) {
  if constexpr (Epilogue::GATHERS_STATISTICS) {
    constexpr bool WITHIN_WARP = ACROSS < WARP && WARP % ACROSS == 0;
    constexpr int STRIDE = WITHIN_WARP ? WARP : ACROSS, HOLDERS = THREADS / STRIDE;
    auto total = fragment.statistics();
    if constexpr (WITHIN_WARP) {
      NOT_UNROLLED for (int gap = ACROSS; gap < WARP; gap *= 2) total.merge(shuffle(total, lane_index() ^ gap));
    }
    auto* shared = reinterpret_cast<decltype(total)*>(scratch);  // [HOLDERS][ACROSS]
    const int own_holder = thread / STRIDE, own_fragment = thread % STRIDE;
    if (own_fragment < ACROSS && own_holder < HOLDERS) shared[own_holder * ACROSS + own_fragment] = total;
    named_barrier_sync(barrier, JOINING);
    if (thread < ACROSS && valid) {
      NOT_UNROLLED for (int holder = 1; holder < HOLDERS; ++holder) total.merge(shared[holder * ACROSS + thread]);
      fragment.publish(epilogue, slot, total);
    }
  }
}

// A whole block's epilogue. The accumulators of `mma` pass through shared memory, to leave in vectors of VECTOR.
// `row_of(m)` is the result's row for a row of the tile, or -1. Of the columns from `first_column` on, `columns` exist.
// It may use SHARED_BYTES, in the place of the pipeline's stages.
template <int VECTOR, int SHARED_BYTES, class Epilogue, class BlockMma, class RowOf>
DEVICE void store_tile(const Epilogue& epilogue, const BlockMma& mma, RowOf row_of, int first_column, int columns, int slot) {
  using T = typename BlockMma::T;
  using Pair = Vector<Compute<T>, 2>;
  using Staged = SwizzledTile<T, BlockMma::TILE_M, BlockMma::TILE_N>;
  constexpr int THREADS = BlockMma::THREADS, ACROSS = Staged::COLUMNS / VECTOR, ROW_STEP = THREADS / ACROSS;
  constexpr int BATCH = Staged::ROWS / ROW_STEP < 4 ? Staged::ROWS / ROW_STEP : 4;
  constexpr bool LISTS_ROWS = Staged::BYTES + Staged::ROWS * sizeof(int) <= SHARED_BYTES;  // or each thread works its own out
  char* const staged = shared_memory();
  int* const rows = reinterpret_cast<int*>(staged + Staged::BYTES);

  __syncthreads();
  for (int m = threadIdx.x; LISTS_ROWS && m < Staged::ROWS; m += THREADS) rows[m] = row_of(m);
  const auto stage = [&](auto biased) {
    mma.for_each_pair([&](int m, int n, Pair pair) {
      store_vector(Staged::at(staged, m, n), convert<T>(Pair{biased(pair[0], n), biased(pair[1], n + 1)}));
    });
  };
  if (epilogue.has_bias()) stage([&](auto value, int n) { return value + epilogue.bias(first_column + min(n, columns - 1)); });
  else stage([](auto value, int) { return value; });
  __syncthreads();

  const int n = threadIdx.x % ACROSS * VECTOR;
  const bool valid = n < columns;
  typename Epilogue::template Fragment<VECTOR> fragment(epilogue, first_column + (valid ? n : 0));
  NOT_UNROLLED for (int m = threadIdx.x / ACROSS; valid && m < Staged::ROWS; m += BATCH * ROW_STEP) {
    store_rows<BATCH>(epilogue, fragment, [&](int i) { return LISTS_ROWS ? rows[m + i * ROW_STEP] : row_of(m + i * ROW_STEP); },
                      [&](int i) { return load_vector<VECTOR>(Staged::at(staged, m + i * ROW_STEP, n)); });
  }
  if constexpr (Epilogue::GATHERS_STATISTICS) {
    static_assert(THREADS / (ACROSS < WARP ? WARP / ACROSS : 1) * sizeof(fragment.statistics()) <= SHARED_BYTES);
    __syncthreads();
  }
  publish_statistics<ACROSS, THREADS>(epilogue, fragment, valid, slot, threadIdx.x, staged, 0);
}
