// Takes the finished rows of fprop or dgrad from shared memory through the epilogue.
#pragma once
#include <kernels/conv/strips/rows.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::strips {

template <class T, class Epilogue> struct Pass {
  const T *source, *weight;
  Stack stack;
  Epilogue epilogue;
};

template <class T, class Row, int PIECE, int THREADS, class Window, class Epilogue> struct Drain {
  using Cursor = RowCursor<Row, PIECE, THREADS, Window::DEPTH>;
  using Fragment = typename Epilogue::template Fragment<PIECE>;
  using Values = Vector<u32, PIECE / 2>;
  static constexpr int COUNT = Cursor::COUNT, PREFETCH_ROWS = 4;

  const Pass<T, Epilogue>& p;
  Cursor cursor;
  Fragment fragment;
  typename Fragment::Fetched fetched[COUNT] = {};
  Values values[COUNT];

  DEVICE Drain(const Pass<T, Epilogue>& p, const char* rows)
      : p(p), cursor(p.stack, p.stack.result, rows), fragment(p.epilogue, cursor.has_channel() ? Cursor::channel() : 0) { fetch(); }

  DEVICE void fetch() {
    if constexpr (FETCHES<Fragment>) UNROLLED for (int i = 0; i < COUNT; ++i) {
      if (cursor.exists(i)) fetched[i] = fragment.fetch(p.epilogue, cursor.pixel(i));
      constexpr int SHARERS = 32 / sizeof(Values);  // of a sector
      if (threadIdx.x % SHARERS == i % SHARERS && cursor.exists(i, 0, PREFETCH_ROWS)) fragment.prefetch(p.epilogue, cursor.pixel(i, 0, PREFETCH_ROWS));
    }
  }

  // A row leaves in three parts, between which other work may hide the wait. Only the last one branches. The row lies so
  // many bytes after the first, and `is_real` once the block's first results are finished.
  DEVICE void read(int row) {
    UNROLLED for (int i = 0; i < COUNT; ++i) values[i] = *shared_pointer<Values>(cursor.address(i, row));
  }
  DEVICE void store(bool is_real) {
    const auto put = [&](int i, auto exists) { fragment.store(p.epilogue, cursor.pixel(i), bit_cast<Vector<T, PIECE>>(values[i]), fetched[i], exists); };
    if constexpr (Epilogue::GATHERS_STATISTICS)
      if (__builtin_expect(fragment.needs_samples() && is_real, false)) UNROLLED for (int i = 0; i < COUNT; ++i) put(i, Sample{cursor.exists(i)});
    UNROLLED for (int i = 0; i < COUNT; ++i) put(i, is_real & cursor.exists(i));
  }
  DEVICE void advance(bool is_real) { if (is_real) cursor.advance(), fetch(); }

  // Block y has slot y of the statistics.
  DEVICE void finish() {
    cp_async_wait<0>();
    if constexpr (Epilogue::GATHERS_STATISTICS) __syncthreads();
    publish_statistics<Cursor::ACROSS, THREADS>(p.epilogue, fragment, cursor.has_channel(), blockIdx.y, threadIdx.x, shared_memory(), 0);
  }
};
}  // namespace conv::strips
