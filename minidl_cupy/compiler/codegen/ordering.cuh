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

  // A thread's results, from `first` on: their keys, and where those were. Any that lie past the end repeat a key.
  template <class Key> DEVICE void merge(Index first, const Key* keys, bool descending, Key (&taken)[SORT_ITEMS], Index (&from)[SORT_ITEMS]) const {
    const auto key = [&](Index at) { return keys[min(at, end - 1)]; };
    Index left = left_at(first, key, descending), right = middle + first - left;
    Key left_key = key(left), right_key = key(right);
    UNROLLED for (int i = 0; i < SORT_ITEMS; ++i) {
      const bool from_right = left == middle || (right < end && precedes(right_key, left_key, descending));
      taken[i] = from_right ? right_key : left_key, from[i] = min(from_right ? right++ : left++, end - 1);
      const Key next = key(from_right ? right : left);
      if (from_right) right_key = next;
      else left_key = next;
    }
  }
};

// Sorted runs in memory. Keys travel with their positions, so that no load waits for another. The last launch stores none.
template <class Key> struct SortedRuns {
  Key* keys;
  i64* positions;

  DEVICE void store(i64 at, Key key, i64 position) const {
    if (keys) keys[at] = key;
    positions[at] = position;
  }
};

// A team of threads sorts a tile of a long row. A short row takes a smaller team, and shares its block with others.
template <class T> struct SortTiles {
  using Key = Compute<T>;
  static constexpr int THREADS = SORT_THREADS, MIN_BLOCKS = 1;
  struct Params {
    const T* keys;
    SortedRuns<Key> target;
    i64 rows, length;
    int team;  // a power of two
    int descending;
  };

  // Odd-even transposition, which is stable and needs no indexed register.
  static DEVICE void sort_own(Key (&keys)[SORT_ITEMS], int (&order)[SORT_ITEMS], int count, bool descending) {
    UNROLLED for (int round = 0; round < SORT_ITEMS; ++round)
      UNROLLED for (int i = round % 2; i + 1 < SORT_ITEMS; i += 2) {
        if (i + 1 >= count || !precedes(keys[i + 1], keys[i], descending)) continue;
        const Key key = keys[i];
        const int position = order[i];
        keys[i] = keys[i + 1], order[i] = order[i + 1], keys[i + 1] = key, order[i + 1] = position;
      }
  }

  static DEVICE void run(const Params& p) {
    __shared__ Key block_keys[SORT_TILE];
    __shared__ short block_order[SORT_TILE];
    const int member = threadIdx.x % p.team, base = (threadIdx.x - member) * SORT_ITEMS, first = member * SORT_ITEMS;
    const i64 tile = (i64(blockIdx.x) * THREADS + threadIdx.x) / p.team, tiles = ceil_div(p.length, SORT_TILE);
    const i64 row = tile / tiles, start = tile % tiles * SORT_TILE, origin = row * p.length + start;
    const int count = row < p.rows ? min(p.length - start, i64(SORT_TILE)) : 0;
    Key *const keys = block_keys + base, own_keys[SORT_ITEMS];
    short* const order = block_order + base;
    int own_order[SORT_ITEMS];
    const auto share = [&] {
      __syncthreads();
      UNROLLED for (int i = 0; i < SORT_ITEMS; ++i) keys[first + i] = own_keys[i], order[first + i] = own_order[i];
      __syncthreads();
    };

    UNROLLED for (int i = 0, at = member; i < SORT_ITEMS; ++i, at += p.team) keys[at] = at < count ? convert<Key>(p.keys[origin + at]) : 0;
    __syncthreads();
    UNROLLED for (int i = 0; i < SORT_ITEMS; ++i) own_keys[i] = keys[first + i], own_order[i] = first + i;
    sort_own(own_keys, own_order, count - first, p.descending);
    share();
    NOT_UNROLLED for (int width = 1; width < p.team; width *= 2) {
      const int left = (member & -2 * width) * SORT_ITEMS, run = width * SORT_ITEMS;
      if (first < count) {
        Runs<int>{left, min(left + run, count), min(left + 2 * run, count)}.merge(first, keys, p.descending, own_keys, own_order);
        UNROLLED for (int& at : own_order) at = order[at];
      }
      share();
    }
    for (int at = member; at < count; at += p.team) p.target.store(origin + at, keys[at], start + order[at]);
  }
};

// A block makes one tile of the merged run. It finds the two stretches that go into it, and merges them in shared memory.
template <class T> struct MergeRuns {
  using Key = Compute<T>;
  static constexpr int THREADS = SORT_THREADS, MIN_BLOCKS = 1;
  struct Params {
    SortedRuns<Key> source, target;
    i64 length, run;
    int descending;
  };

  static DEVICE void run(const Params& p) {
    __shared__ Key keys[SORT_TILE];
    __shared__ short order[SORT_TILE];
    const i64 tiles = ceil_div(p.length, SORT_TILE), origin = blockIdx.x / tiles * p.length;
    const i64 first = blockIdx.x % tiles * SORT_TILE, start = first - first % (2 * p.run);
    const int count = min(p.length - first, i64(SORT_TILE)), own = threadIdx.x * SORT_ITEMS;
    const Runs<i64> runs = {start, min(start + p.run, p.length), min(start + 2 * p.run, p.length)};

    // Even lanes look for the tile's start, and odd lanes for its end.
    const i64 found = runs.left_at(first + threadIdx.x % 2 * count, [&](i64 at) { return p.source.keys[origin + at]; }, p.descending);
    const i64 left = shuffle(found, 0), right = runs.middle + first - left;
    const int from_left = shuffle(found, 1) - left;
    const auto in_source = [&](int at) { return origin + (at < from_left ? left + at : right + at - from_left); };
    // Past the tile's end a thread repeats the last load, so that no branch keeps its loads apart.
    const auto striped = [&](int i) { return min(int(threadIdx.x) + i * THREADS, count - 1); };

    UNROLLED for (int i = 0; i < SORT_ITEMS; ++i) keys[threadIdx.x + i * THREADS] = p.source.keys[in_source(striped(i))];
    __syncthreads();
    if (own < count) {
      Key taken[SORT_ITEMS];
      int from[SORT_ITEMS];
      Runs<int>{0, from_left, count}.merge(own, keys, p.descending, taken, from);
      UNROLLED for (int i = 0; i < SORT_ITEMS; ++i) order[own + i] = from[i];
    }
    __syncthreads();
    i64 positions[SORT_ITEMS];
    UNROLLED for (int i = 0; i < SORT_ITEMS; ++i) positions[i] = p.source.positions[in_source(order[striped(i)])];
    UNROLLED for (int i = 0, at = threadIdx.x; i < SORT_ITEMS; ++i, at += THREADS)
      if (at < count) p.target.store(origin + first + at, keys[order[at]], positions[i]);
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
