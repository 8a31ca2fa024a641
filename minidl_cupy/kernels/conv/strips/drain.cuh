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
  static constexpr int COUNT = Cursor::COUNT, PREFETCH_ROWS = 2;

  const Pass<T, Epilogue>& p;
  Cursor cursor, ahead;
  Fragment fragment;
  typename Fragment::Fetched fetched[COUNT] = {};
  Values values[COUNT];

  DEVICE Drain(const Pass<T, Epilogue>& p, const char* rows)
      : p(p), cursor(p.stack, p.stack.result, rows), ahead(cursor), fragment(p.epilogue, cursor.has_channel() ? Cursor::channel() : 0) {
    fetch(PREFETCH_ROWS);
  }

  // Fetches what the epilogue loads for the next row, and brings so many more rows to L2.
  DEVICE void fetch(int rows) {
    if constexpr (FETCHES<Fragment>) {
      constexpr int SHARERS = Cursor::ACROSS % 4 ? 1 : 32 / sizeof(Values);  // of a sector
      UNROLLED for (int i = 0; i < COUNT; ++i)
        if (cursor.exists(i)) fetched[i] = fragment.fetch(p.epilogue, cursor.pixel(i));
      NOT_UNROLLED for (; rows; --rows) {
        ahead.advance();
        UNROLLED for (int i = 0; i < COUNT; ++i)
          if (threadIdx.x % SHARERS == i % SHARERS && ahead.exists(i)) fragment.prefetch(p.epilogue, ahead.pixel(i));
      }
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
  DEVICE void advance(bool is_real) { if (is_real) cursor.advance(), fetch(1); }

  // Block y has slot y of the statistics.
  DEVICE void finish() {
    cp_async_wait<0>();
    if constexpr (Epilogue::GATHERS_STATISTICS) __syncthreads();
    publish_statistics<Cursor::ACROSS, THREADS>(p.epilogue, fragment, cursor.has_channel(), blockIdx.y, threadIdx.x, shared_memory(), 0);
  }
};
}  // namespace conv::strips
