// The weight gradient's second pass: adds the splits' partial sums in a fixed order, and rounds once.
// It is bound by the latency of L2, where the partials still are, so `sharers` threads share each cell's sum.
#pragma once
#include <kernels/conv/exact_weight_grad.cuh>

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

// REPAIRS is for partials from tiles that overhang the output: see exact_weight_grad.cuh.
template <class T, int WIDTH, class Order, bool REPAIRS> struct SplitSum {
  static constexpr int THREADS = 256, MIN_BLOCKS = REPAIRS ? 4 : 1;
  using Sums = Vector<Compute<T>, WIDTH>;

  struct Params {
    const Compute<T>* partials;
    T* weight;
    i64 size;
    int splits, sharers;
    Order order;
    Choose<REPAIRS, ExactWeightGrad<T>, NoRepair> exact;
  };

  static DEVICE void add(Sums& total, const Sums& part) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) total[i] += part[i];
  }

  // The first of a cell's sharers leads it, and adds the others' sums to its own.
  static DEVICE void add_others(const Params& p, Sums& total, const Sums* shares, int cells) {
#pragma unroll 4
    for (int other = 1; other < p.sharers; ++other) add(total, shares[other * cells + threadIdx.x]);
  }

  // By the whole block. A leader has a bit in `suspects` for each of its totals that is NaN.
  static DEVICE void repair(const Params& p, Sums* shares, int cells, int cell, u32 suspects) {
    ExactSum<T, WIDTH> sum(p.exact, cell, threadIdx.x / cells);
    Sums exact;
    do {
      sum.advance();
      shares[threadIdx.x] = exact = sum.sums;
      __syncthreads();
      if (suspects) add_others(p, exact, shares, cells);
    } while (sum.steps_left && any_in_block(suspects & ~nan_bits(exact)));
    store_where(suspects, p.weight + cell, exact);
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
    const bool leads = !sharer && cell < p.size;
    if (leads) add_others(p, total, shares, cells), store_vector(p.weight + cell, convert<T>(total));
    if constexpr (REPAIRS) {
      const u32 suspects = leads ? nan_bits(total) : 0;
      if (any_in_block(suspects)) repair(p, shares, cells, cell < p.size ? cell : 0, suspects);
    }
  }
};
