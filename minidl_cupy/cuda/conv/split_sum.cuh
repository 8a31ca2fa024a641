// The weight gradient's second pass: adds the splits' partial sums in a fixed order, and rounds once.
// It is bound by the latency of L2, where the partials still are, so `sharers` threads share each cell's sum.
#pragma once
#include <common.cuh>

// The order of the columns in one output channel's row of a partial. The result is always channels-last.
struct ChannelsLast {
  int taps, channels;
  DEVICE int column(int tap, int channel) const { return tap * channels + channel; }
  DEVICE i64 source_of(i64 cell) const { return cell; }
};
struct SpatialLast {
  int taps, channels;
  DEVICE int column(int tap, int channel) const { return channel * taps + tap; }
  DEVICE i64 source_of(i64 cell) const {
    const int within_row = cell % (taps * channels);
    return cell - within_row + column(within_row / channels, within_row % channels);
  }
};

template <class T, int WIDTH, class Order> struct SplitSum {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1;
  using Sums = Vector<Compute<T>, WIDTH>;

  struct Params {
    const Compute<T>* partials;
    T* weight;
    i64 size;
    int splits, sharers;
    Order order;
  };

  static DEVICE void add(Sums& total, const Sums& part) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) total[i] += part[i];
  }

  static DEVICE void run(const Params& p) {
    __shared__ Sums shares[THREADS];
    const int cells = THREADS / p.sharers, sharer = threadIdx.x / cells;
    const i64 cell = (i64(blockIdx.x) * cells + threadIdx.x % cells) * WIDTH;
    Sums total = {};
    if (cell < p.size) {
      const Compute<T>* source = p.partials + p.order.source_of(cell);
#pragma unroll 8
      for (int split = sharer; split < p.splits; split += p.sharers) add(total, load_vector<WIDTH>(source + split * p.size));
    }
    shares[threadIdx.x] = total;
    __syncthreads();
    if (sharer || cell >= p.size) return;
#pragma unroll 4
    for (int other = 1; other < p.sharers; ++other) add(total, shares[other * cells + threadIdx.x]);
    store_vector(p.weight + cell, convert<T>(total));
  }
};
