// The two ways to add up a split K: by a second kernel from a workspace, or within a cluster. Both add in a fixed order
// and round once, so a plan gives the same bits in every run.
#pragma once
#include <kernels/kit/common.cuh>

// A bit for each value that is NaN.
template <int WIDTH> DEVICE u32 nan_bits(const Vector<float, WIDTH>& values) {
  u32 bits = 0;
  UNROLLED for (int i = 0; i < WIDTH; ++i) bits |= u32(values[i] != values[i]) << i;
  return bits;
}
template <class T, int WIDTH> DEVICE void store_where(u32 bits, T* target, const Vector<float, WIDTH>& values) {
  UNROLLED for (int i = 0; i < WIDTH; ++i)
    if (bits >> i & 1) target[i] = convert<T>(values[i]);
}

struct NoRepair {};

// Loads in flight. Splits follow the count of SMs, which is often a little over a power of two.
constexpr int REDUCE_BATCH = 10;

// An Order may overload this, to do more with a total than store it.
template <class Order, class T, class Totals> DEVICE void store_total(const Order&, T* result, i64 element, const Totals& total) {
  store_vector(result + element, convert<T>(total));
}

// Adds up the workspace, which has a partial result of `size` elements for each split. It is bound by the latency of
// L2, where the partials still are, so up to 32 `sharers` threads share the sum of each WIDTH adjacent elements. It leaves
// the workspace undefined.
//
// `Order::source_of(element)` is where an element of the result lies in a partial. Unless Repair is NoRepair, totals
// that are NaN are computed again by `Repair::Sum`, as in conv/exact_weight_grad.cuh.
template <class T, int WIDTH, class Order, class Repair> struct SplitKReduce {
  static constexpr bool REPAIRS = !same_type<Repair, NoRepair>;
  static constexpr int THREADS = 256, MIN_BLOCKS = REPAIRS ? 4 : 1;
  using Totals = Vector<Compute<T>, WIDTH>;

  struct Params {
    const Compute<T>* workspace;
    T* result;
    i64 size;
    int splits, sharers;
    Order order;
    Repair repair;
  };

  static DEVICE void run(const Params& p) {
    __shared__ Totals shares[THREADS];
    const int vectors = THREADS / p.sharers, sharer = threadIdx.x / vectors;
    const i64 element = (i64(blockIdx.x) * vectors + threadIdx.x % vectors) * WIDTH;
    const auto* const first = reinterpret_cast<const Totals*>(p.workspace + p.order.source_of(element) + sharer * p.size);
    const i64 step = p.sharers * (u64(p.size) / WIDTH);
    const int count = element < p.size ? (p.splits - sharer + p.sharers - 1) / p.sharers : 0;
    grid_dependency_sync_after(count, u64(first), step);
    Totals total = {};
    if (p.splits <= 2) add_up<2>(total, first, count, step);  // a batch that is mostly empty would take as long to issue
    else add_up<REDUCE_BATCH>(total, first, count, step);
    shares[threadIdx.x] = total;
    __syncthreads();
    if constexpr (sizeof(Totals) == 16) {  // or the partials would take memory's time later, to be written back
      constexpr int LINE_THREADS = L2_LINE_BYTES / sizeof(Totals);
      const int own = threadIdx.x % LINE_THREADS;
      if ((u64(p.workspace) | p.size * sizeof(Compute<T>)) % L2_LINE_BYTES == 0)
        NOT_UNROLLED for (int i = own; i < count; i += LINE_THREADS) discard_line(first + i * step - own);
    }
    const bool leads = !sharer && element < p.size;
    if (leads) add_others<8>(p, total, shares, vectors), store_total(p.order, p.result, element, total);
    if constexpr (REPAIRS) {
      const u32 suspects = leads ? nan_bits(total) : 0;
      if (any_in_block(suspects)) repair(p, shares, vectors, element < p.size ? element : 0, suspects);
    }
  }

  // A batch's loads are in flight together, even the last and short one's.
  template <int BATCH, class Step> static DEVICE void add_up(Totals& total, const Totals* part, int count, Step step) {
    NOT_UNROLLED for (; count > 0; count -= BATCH) {
      Totals parts[BATCH] = {};
      UNROLLED for (int i = 0; i < BATCH; ++i, part += step)
        if (i < count) parts[i] = *part;
      UNROLLED for (int i = 0; i < BATCH * WIDTH; ++i) total[i % WIDTH] += parts[i / WIDTH][i % WIDTH];
    }
  }

  // The first sharer leads, and adds the others' totals to its own.
  template <int BATCH> static DEVICE void add_others(const Params& p, Totals& total, const Totals* shares, int vectors) {
    add_up<BATCH>(total, shares + vectors + threadIdx.x, p.sharers - 1, vectors);
  }

  // By the whole block. A leader has a bit in `suspects` for each of its totals that is NaN.
  static DEVICE void repair(const Params& p, Totals* shares, int vectors, int element, u32 suspects) {
    typename Repair::template Sum<WIDTH> sum(p.repair, element, threadIdx.x / vectors);
    Totals exact;
    do {
      sum.advance();
      shares[threadIdx.x] = exact = sum.totals;
      __syncthreads();
      if (suspects) add_others<1>(p, exact, shares, vectors);
    } while (sum.steps_left && any_in_block(suspects & ~nan_bits(exact)));
    store_where(suspects, p.result + element, exact);
  }
};

// Split-K within a cluster of BLOCKS blocks, with no workspace. Each block lays its accumulators out in its own shared
// memory. After `publish`, any block can read any element's total, which is added in the order of the ranks.
template <int PITCH, int BLOCKS> struct ClusterReduce {
  float* own;

  static DEVICE int rank() { return blockIdx.x % BLOCKS; }
  DEVICE float* at(int row, int column) const { return own + row * PITCH + column; }

  // Every thread that is still running takes part. A block alone joins just the `threads` at its named barrier.
  DEVICE void publish(int barrier, int threads) const {
    if constexpr (BLOCKS == 1) named_barrier_sync(barrier, threads);
    else cluster_sync();
  }
  template <int COUNT> DEVICE Vector<float, COUNT> total(int row, int column) const {
    if constexpr (BLOCKS == 1) return load_vector<COUNT>(at(row, column));
    Vector<float, COUNT> totals = {};
    UNROLLED for (int block = 0; block < BLOCKS; ++block)
      UNROLLED for (int first = 0; first < COUNT; first += 4) {
        const Vector<float, 4> part = load_from_cluster(shared_address(at(row, column + first)), block);
        UNROLLED for (int i = 0; i < 4; ++i) totals[first + i] += part[i];
      }
    return totals;
  }
  // A block's shared memory must outlive the others' reads. Every total must have been used, or it may be in flight.
  DEVICE void finish() const {
    if constexpr (BLOCKS > 1) cluster_sync_relaxed();
  }
};
