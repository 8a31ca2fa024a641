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

// A kernel that multiplies by zeros of its own turns a NaN or infinity into NaN in results that do not depend on it. Then
// GROUP is a group's channels, on both sides, and NaN results are summed again. Otherwise it is 0.
template <class T, class Row, int PIECE, int THREADS, class Window, int GROUP, class Epilogue> struct Drain {
  using Cursor = RowCursor<Row, PIECE, THREADS, Window::DEPTH>;
  using Fragment = typename Epilogue::template Fragment<PIECE>;
  using Values = Vector<u32, PIECE / 2>;
  static constexpr int COUNT = Cursor::COUNT, PREFETCH_ROWS = 4;

  const Pass<T, Epilogue>& p;
  char* const rows;
  Cursor cursor;
  Fragment fragment;
  typename Fragment::Fetched fetched[COUNT] = {};
  Values values[COUNT];

  DEVICE Drain(const Pass<T, Epilogue>& p, char* rows)
      : p(p), rows(rows), cursor(p.stack, p.stack.result, rows), fragment(p.epilogue, cursor.has_channel() ? Cursor::channel() : 0) { fetch(); }

  DEVICE void fetch() {
    if constexpr (FETCHES<Fragment>) UNROLLED for (int i = 0; i < COUNT; ++i) {
      if (cursor.exists(i)) fetched[i] = fragment.fetch(p.epilogue, cursor.pixel(i));
      constexpr int SHARERS = 32 / sizeof(Values);  // of a sector
      if (threadIdx.x % SHARERS == i % SHARERS && cursor.exists(i, 0, PREFETCH_ROWS)) fragment.prefetch(p.epilogue, cursor.pixel(i, 0, PREFETCH_ROWS));
    }
  }

  // One result from the definition. It stops at a NaN, and starts in the middle of the filter, which padding reaches last.
  DEVICE float exact_result(const typename Cursor::Place& at, int channel) const {
    constexpr u32 TAPS = Window::TAPS;
    const Placed& source = p.stack.source;
    const int first = channel / GROUP * GROUP;
    float sum = p.epilogue.has_bias() ? p.epilogue.bias(channel) : 0;
    NOT_UNROLLED for (u32 count = 0; count < TAPS * GROUP && sum == sum; ++count) {
      const u32 tap = (count / GROUP + TAPS / 2) % TAPS, row = tap / Window::S, other = first + count % GROUP;
      const u32 z = at.z + row / Window::R - source.front, y = cursor.row + row % Window::R - source.top, x = at.x + tap % Window::S - source.left;
      const i64 met = ((at.sample * source.depth + z) * source.height + y) * source.width + x;
      const T value = z < source.depth && y < source.height && x < source.width ? p.source[met * source.channels + other] : T{};
      const u32 element = Window::DGRAD ? (other * TAPS + TAPS - 1 - tap) * GROUP + channel - first : (channel * TAPS + tap) * GROUP + other - first;
      sum += widen(value) * widen(p.weight[element]);
    }
    return sum;
  }

  DEVICE void repair(int row) {
    u32 largest = values[0][0];
    UNROLLED for (int i = 1; i < COUNT * PIECE / 2; ++i) largest = max_pair<T>(largest, values[i % COUNT][i / COUNT]);
    const Vector<float, 2> both = convert<float>(bit_cast<Vector<T, 2>>(largest));
    if (__builtin_expect(both[0] == both[0] && both[1] == both[1], true)) return;
    NOT_UNROLLED for (u32 index = 0; index < COUNT * PIECE; ++index) {
      const u32 i = index / PIECE;
      T* const value = reinterpret_cast<T*>(rows + row + Cursor::offset(i)) + index % PIECE;
      if (cursor.exists(i) && widen(*value) != widen(*value)) *value = convert<T>(exact_result(cursor.place(i), Cursor::channel() + index % PIECE));
    }
    read(row);
  }

  // A row leaves in two halves, between which other work may hide the wait. It lies so many bytes after the first.
  DEVICE void read(int row) {
    UNROLLED for (int i = 0; i < COUNT; ++i) values[i] = *shared_pointer<Values>(cursor.address(i, row));
  }
  DEVICE void store(int row) {
    if constexpr (GROUP > 0) repair(row);
    const auto put = [&](int i, auto exists) { fragment.store(p.epilogue, cursor.pixel(i), bit_cast<Vector<T, PIECE>>(values[i]), fetched[i], exists); };
    if constexpr (Epilogue::GATHERS_STATISTICS)
      if (__builtin_expect(fragment.needs_samples(), false)) UNROLLED for (int i = 0; i < COUNT; ++i) put(i, Sample{cursor.exists(i)});
    UNROLLED for (int i = 0; i < COUNT; ++i) put(i, cursor.exists(i));
    cursor.advance();
    fetch();
  }

  // Block y has slot y of the statistics.
  DEVICE void finish() {
    cp_async_wait<0>();
    if constexpr (Epilogue::GATHERS_STATISTICS) __syncthreads();
    publish_statistics<Cursor::ACROSS, THREADS>(p.epilogue, fragment, cursor.has_channel(), blockIdx.y, threadIdx.x, shared_memory(), 0);
  }
};
}  // namespace conv::strips
