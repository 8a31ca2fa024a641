// Sort and Nonzero, on dense rows.
#pragma once
#include <kernels/kit/common.cuh>

// One pass of a stable merge sort of positions. Each thread moves one position to its rank: in the first pass by
// counting within a short run, and later by bisecting the run that its own is merged with.
template <class T> struct SortPass {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1;
  struct Params {
    const T* keys;
    const i64* source;  // sorted within runs, or null in the first pass
    i64* target;
    i64 size, length, run;
    int descending;
  };

  static DEVICE void run(const Params& p) {
    const i64 flat = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (flat >= p.size) return;
    const i64 at = flat % p.length, row = flat - at, start = at & -p.run;
    const i64 own = p.source ? p.source[flat] : at;
    const Compute<T> own_key = convert<Compute<T>>(p.keys[row + own]);
    const auto less = [](Compute<T> a, Compute<T> b) { return a < b || (b != b && a == a); };
    const auto comes_first = [&](i64 other) {
      const Compute<T> key = convert<Compute<T>>(p.keys[row + other]);
      const bool smaller = less(key, own_key), larger = less(own_key, key);
      return smaller || larger ? larger == bool(p.descending) : other < own;
    };
    i64 rank = start;
    if (!p.source) {
      for (i64 other = start; other < min(start + p.run, p.length); ++other) rank += comes_first(other);
    } else {
      const i64 sibling = start ^ p.run;
      i64 low = sibling;
      for (i64 high = min(sibling + p.run, p.length); low < high;) {
        const i64 middle = (low + high) / 2;
        if (comes_first(p.source[row + middle])) low = middle + 1;
        else high = middle;
      }
      rank = min(start, sibling) + (at - start) + (low - sibling);
    }
    p.target[row + rank] = own;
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
