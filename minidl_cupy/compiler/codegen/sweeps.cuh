// How a grid's threads cover a fused group's domain. All of these are bound by memory.
//
// A generated Body splits the domain's axes in two. A thread opens a Fragment at one position on the fixed axes, which
// loads and computes whatever depends on those alone, such as batch norm's coefficients. It then feeds the fragment
// positions on the swept axes. Each step handles Body::COUNT lanes, adjacent along the axis that is innermost in memory.
//
// A sweep has Params and `run(params, block)`. `Alone` makes a kernel of one, and batch.cuh of many.
#pragma once
#include <compiler/codegen/reducers.cuh>

constexpr int SWEEP_THREADS = 256, RESIDENT_BLOCKS = 2;  // on an SM, at least

// Issues the loads of UNROLL steps before it uses the first. A PIPELINED sweep issues them a whole turn ahead, for
// arithmetic that leaves too few warps on an SM to hide them.
template <int UNROLL, bool PIPELINED = false, class Body, class Fragment, class Index>
DEVICE void sweep(const Body& body, Fragment& column, Index first, Index end, Index step) {
  struct { typename Fragment::Fetched steps[UNROLL]; } next;
  const auto fetch = [&](Index at) {
    UNROLLED for (int u = 0; u < UNROLL; ++u) next.steps[u] = column.fetch(body, at + u * step < end ? at + u * step : at);
  };
  if (PIPELINED && first < end) fetch(first);
  NOT_UNROLLED for (Index at = first; at < end; at += UNROLL * step) {
    if constexpr (!PIPELINED) fetch(at);
    const auto fetched = next;
    if (PIPELINED && at + UNROLL * step < end) fetch(at + UNROLL * step);
    UNROLLED for (int u = 0; u < UNROLL; ++u)
      if (u == 0 || at + u * step < end) column.store(body, at + u * step, 0, fetched.steps[u]);
  }
}

// No fixed axes: each block takes one run of elements.
template <class Body> struct Flat {
  using Index = typename Body::Index;
  struct Params { Body body; Index size; };

  static DEVICE void run(const Params& p, int block) {
    constexpr Index STEP = SWEEP_THREADS * Body::COUNT, RUN = Body::UNROLL * STEP;
    const Index first = block * RUN + Index(threadIdx.x) * Body::COUNT;
    if (first >= p.size) return;
    typename Body::template Fragment<Body::COUNT> column(p.body, 0);
    sweep<Body::UNROLL>(p.body, column, first, min(first + RUN, p.size), STEP);
  }
};

// A block has `columns` threads side by side on the fixed axes, and `sharers` threads that take turns along the swept
// ones. Neighbouring threads are neighbours in memory: columns, or if ALONG_SWEEP, sharers.
template <class Index, bool ALONG_SWEEP> struct Tiling {
  Index fixed_size, swept_size, share;  // each of the grid's splits sweeps `share` positions
  FastDivmod tiles, inner;                 // tiles of columns; the count of neighbours
  int columns, sharers;

  struct Seat {
    Index column;
    int sharer, split;
    bool valid;
  };

  DEVICE Seat seat(int block, int lanes) const {
    int outer = threadIdx.x;
    const int neighbour = inner.divmod(outer), tile = tiles.divmod(block);
    const int across = ALONG_SWEEP ? outer : neighbour, sharer = ALONG_SWEEP ? neighbour : outer;
    const Index column = (Index(tile) * columns + across) * lanes;
    const bool valid = across < columns && sharer < sharers && column < fixed_size;
    return {valid ? column : 0, sharer, block, valid};
  }

  template <int UNROLL, bool PIPELINED = false, class Body, class Fragment>
  DEVICE void run(const Body& body, Fragment& column, const Seat& seat, int lanes) const {
    const Index first = seat.split * share;
    if (seat.valid) sweep<UNROLL, PIPELINED>(body, column, first + seat.sharer * lanes, min(first + share, swept_size), Index(sharers * lanes));
  }

  // Leaves the merged summary with sharer 0. Each cell of shared memory is written once, so a level needs one barrier.
  template <class Summary> DEVICE void merge(Summary& summary, const Seat& seat) const {
    Summary* shared = reinterpret_cast<Summary*>(shared_memory()) + threadIdx.x;
    NOT_UNROLLED for (int left = sharers; left > 1; left = (left + 1) / 2) {
      const int kept = (left + 1) / 2;
      if (seat.sharer >= kept && seat.sharer < left) *shared = summary;
      __syncthreads();
      if (seat.valid && seat.sharer + kept < left) summary.merge(shared[ALONG_SWEEP ? kept : kept * columns]);
    }
  }
};

// A map whose innermost axis is fixed.
template <class Body> struct Tiled {
  struct Params { Body body; Tiling<typename Body::Index, false> tiling; int last_block; };

  static DEVICE void run(const Params& p, int block) {
    // Backwards: the convolution before this left the end of its result in L2, and the next starts at the beginning.
    const auto seat = p.tiling.seat(p.last_block - block, Body::COUNT);
    if (!seat.valid) return;
    typename Body::template Fragment<Body::COUNT> column(p.body, seat.column);
    p.tiling.template run<Body::UNROLL, Body::PIPELINED>(p.body, column, seat, 1);
  }
};

// The sink of a reduction that has one split: its summaries are final.
template <class Finale> struct Finishing {
  Finale finale;

  template <class Summary> DEVICE void put(int, i64 output, const Summary& summary) const {
    typename Finale::template Fragment<1>(finale, output).store(finale, 0, summary, {});
  }
};

// Reduces the swept axes, and gives the summaries to a sink: `Finishing` or `Partials`.
template <class Body, class Sink, bool ALONG_SWEEP> struct Reducing {
  static constexpr int COUNT = Body::COUNT;
  struct Params { Body body; Sink sink; Tiling<typename Body::Index, ALONG_SWEEP> tiling; };

  static DEVICE void run(const Params& p, int block) {
    const auto seat = p.tiling.seat(block, ALONG_SWEEP ? 1 : COUNT);
    typename Body::template Fragment<COUNT> column(p.body, seat.column);
    p.tiling.template run<Body::UNROLL, Body::PIPELINED>(p.body, column, seat, ALONG_SWEEP ? COUNT : 1);
    auto lanes = column.reducers.summary();
    if constexpr (ALONG_SWEEP) {
      auto summary = lanes.lane(0);
      EACH_LANE if (i) summary.merge(lanes.lane(i));
      p.tiling.merge(summary, seat);
      if (seat.valid && seat.sharer == 0) p.sink.put(seat.split, seat.column, summary);
    } else {
      p.tiling.merge(lanes, seat);
      if (seat.valid && seat.sharer == 0) EACH_LANE p.sink.put(seat.split, seat.column + i, lanes.lane(i));
    }
  }
};

// The second kernel of a split reduction, or of a convolution's statistics: merges the slots and runs the finale.
template <class Reducer, class Finale> struct Merging {
  using Summary = decltype(Reducer().summary());
  using Index = typename Finale::Index;
  struct Params { Partials partials; Finale finale; Tiling<Index, false> tiling; };

  struct Fragment {
    using Fetched = Summary;
    Index output;
    Summary summary;
    DEVICE Summary fetch(const Partials& partials, Index slot) const { return partials.at<Summary>(slot, output); }
    DEVICE void store(const Partials&, Index, int, const Summary& other) { summary.merge(other); }
  };

  static DEVICE void run(const Params& p, int block) {
    const auto seat = p.tiling.seat(block, 1);
    typename Finale::template Fragment<1> finale(p.finale, seat.column);  // its loads are under way during the merge
    Fragment column{seat.column};
    column.summary.clear();
    p.tiling.template run<4>(p.partials, column, seat, 1);
    p.tiling.merge(column.summary, seat);
    if (seat.valid && seat.sharer == 0) finale.store(p.finale, 0, column.summary, {});
  }
};

template <class Sweep> struct Alone {
  static constexpr int THREADS = SWEEP_THREADS, MIN_BLOCKS = RESIDENT_BLOCKS;
  using Params = typename Sweep::Params;
  static DEVICE void run(const Params& p) { Sweep::run(p, blockIdx.x); }
};
