// Sort and Nonzero, on dense rows.
#pragma once
#include <kernels/kit/common.cuh>

// A stable merge sort of positions. One launch sorts each tile in shared memory, and each later one merges pairs of runs.
// An odd number of items for a thread keeps its neighbours on other banks.
constexpr int SORT_THREADS = 256, SORT_ITEMS = 11, SORT_TILE = SORT_THREADS * SORT_ITEMS;

// Whether `a` must come before `b`. NaN is the largest.
template <class Key> DEVICE bool precedes(Key a, Key b, bool descending) {
  const Key low = descending ? b : a, high = descending ? a : b;
  return low < high || (high != high && low == low);
}

// Two sorted runs, [start, middle) and [middle, end), to be merged into [start, end). `key` reads the key at an index.
template <class Index> struct Runs {
  Index start, middle, end;

  // Merge path: where the left run stands once the results before `result` have been taken. Ties go to the left run.
  template <class Read> DEVICE Index left_at(Index result, Read key, bool descending) const {
    Index low = max(start, result - (end - middle));
    for (Index high = min(result, middle); low < high;) {
      const Index left = (low + high) / 2, right = middle + result - 1 - left;
      if (precedes(key(right), key(left), descending)) high = left;
      else low = left + 1;
    }
    return low;
  }

  // Calls `take(result, index)` for one thread's results.
  template <class Read, class Take> DEVICE void merge(Index first, Read key, bool descending, Take take) const {
    if (first >= end) return;
    Index left = left_at(first, key, descending), right = middle + first - left;
    for (Index result = first; result < min(first + SORT_ITEMS, end); ++result) {
      const bool from_right = left == middle || (right < end && precedes(key(right), key(left), descending));
      take(result, from_right ? right++ : left++);
    }
  }
};

// A team of threads sorts a tile of a long row. A short row takes a smaller team, and shares its block with others.
template <class T> struct SortTiles {
  static constexpr int THREADS = SORT_THREADS, MIN_BLOCKS = 1;
  struct Params {
    const T* keys;
    i64* target;
    i64 rows, length;
    int team;  // a power of two
    int descending;
  };

  static DEVICE void run(const Params& p) {
    __shared__ Compute<T> block_keys[SORT_TILE];
    __shared__ short block_order[2][SORT_TILE];
    const int member = threadIdx.x % p.team, base = (threadIdx.x - member) * SORT_ITEMS, first = member * SORT_ITEMS;
    const i64 tile = (i64(blockIdx.x) * THREADS + threadIdx.x) / p.team, tiles = ceil_div(p.length, SORT_TILE);
    const i64 row = tile / tiles, start = tile % tiles * SORT_TILE, origin = row * p.length + start;
    const int count = row < p.rows ? min(p.length - start, i64(SORT_TILE)) : 0, last = min(first + SORT_ITEMS, count);
    Compute<T>* keys = block_keys + base;
    short *order = block_order[0] + base, *merged = block_order[1] + base;

    for (int at = member; at < count; at += p.team) keys[at] = convert<Compute<T>>(p.keys[origin + at]);
    __syncthreads();
    for (int own = first; own < last; ++own) {  // an insertion sort
      int at = own;
      for (; at > first && precedes(keys[own], keys[order[at - 1]], p.descending); --at) order[at] = order[at - 1];
      order[at] = own;
    }
    __syncthreads();
    for (int width = 1; width < p.team; width *= 2) {
      const int left = (member & -2 * width) * SORT_ITEMS, run = width * SORT_ITEMS;
      const Runs<int> runs = {left, min(left + run, count), min(left + 2 * run, count)};
      const auto key = [&](int at) { return keys[order[at]]; };
      runs.merge(first, key, p.descending, [&](int result, int at) { merged[result] = order[at]; });
      __syncthreads();
      short* const spent = order;
      order = merged, merged = spent;
    }
    for (int at = member; at < count; at += p.team) p.target[origin + at] = start + order[at];
  }
};

// A block makes one tile of the merged run. It finds the two stretches that go into it, and merges them in shared memory.
template <class T> struct MergeRuns {
  static constexpr int THREADS = SORT_THREADS, MIN_BLOCKS = 1;
  struct Params {
    const T* keys;
    const i64* source;
    i64* target;
    i64 length, run;
    int descending;
  };

  static DEVICE void run(const Params& p) {
    __shared__ Compute<T> keys[SORT_TILE];
    __shared__ short order[SORT_TILE];
    const i64 tiles = ceil_div(p.length, SORT_TILE), origin = blockIdx.x / tiles * p.length;
    const i64 first = blockIdx.x % tiles * SORT_TILE, start = first - first % (2 * p.run);
    const int count = min(p.length - first, i64(SORT_TILE));
    const Runs<i64> runs = {start, min(start + p.run, p.length), min(start + 2 * p.run, p.length)};
    const auto key_in_row = [&](i64 at) { return convert<Compute<T>>(p.keys[origin + p.source[origin + at]]); };

    // Even lanes look for the tile's start, and odd lanes for its end.
    const i64 found = runs.left_at(first + threadIdx.x % 2 * count, key_in_row, p.descending);
    const i64 left = shuffle(found, 0), right = runs.middle + first - left;
    const int from_left = shuffle(found, 1) - left;
    const auto in_row = [&](int at) { return at < from_left ? left + at : right + at - from_left; };

    for (int at = threadIdx.x; at < count; at += THREADS) keys[at] = key_in_row(in_row(at));
    __syncthreads();
    const Runs<int> stretches = {0, from_left, count};
    const auto key = [&](int at) { return keys[at]; };
    stretches.merge(threadIdx.x * SORT_ITEMS, key, p.descending, [&](int result, int at) { order[result] = at; });
    __syncthreads();
    for (int at = threadIdx.x; at < count; at += THREADS) p.target[origin + first + at] = p.source[origin + in_row(order[at])];
  }
};

// Each thread owns one run of the mask. The first launch counts each block's true cells; the second, with `positions`,
// adds up what lies before a thread and writes its share.
struct Nonzero {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1;
  struct Params {
    const bool* mask;
    i64 *block_counts, *positions;
    i64 size, run, count;
  };

  // The sum of `value` over the threads before this one, and over all of them.
  struct Scan { i64 before, total; };
  static DEVICE Scan scan(i64 value) {
    __shared__ i64 values[THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    Scan sums = {};
    for (int thread = 0; thread < THREADS; ++thread) {
      if (thread == threadIdx.x) sums.before = sums.total;
      sums.total += values[thread];
    }
    return sums;
  }

  static DEVICE void run(const Params& p) {
    const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * p.run, end = min(first + p.run, p.size);
    i64 own = 0, earlier = 0;
    for (i64 at = first; at < end; ++at) own += p.mask[at];
    const Scan within_block = scan(own);
    if (!p.positions) {
      if (threadIdx.x == 0) p.block_counts[blockIdx.x] = within_block.total;
      return;
    }
    for (int block = threadIdx.x; block < blockIdx.x; block += THREADS) earlier += p.block_counts[block];
    i64 next = scan(earlier).total + within_block.before;
    for (i64 at = first; at < end && next < p.count; ++at)
      if (p.mask[at]) p.positions[next++] = at;
  }
};
