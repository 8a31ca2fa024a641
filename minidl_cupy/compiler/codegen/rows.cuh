// A chain of groups on rows that stay in registers, as for a layer norm or a softmax. It is bound by memory.
//
// A team of `width` adjacent threads has one row: a power of two within a warp, or whole warps. Each thread fetches its
// Body::STEPS vectors of every array at the start, and the generated Body then goes over them once for each group.
// Between two groups the team merges its reducers, and all its threads compute the row's finale.
//
// If the chain also sums over the rows, as for a norm's weight gradient, a team takes many rows in turn and fetches one
// ahead, and prefetches the next to L2. A thread meets the same columns in each. A block leaves one slot of partial sums,
// for `Merging` in sweeps.cuh.
#pragma once
#include <compiler/codegen/reducers.cuh>

#define EACH_STEP UNROLLED for (int step = 0; step < STEPS; ++step)

constexpr int ROW_THREADS = 512;  // at most

template <int COUNT> struct Team {
  int width, length, place;  // threads and elements to a row; this thread's place in its team
  bool has_row;              // or else the thread only joins the shuffles and barriers

  DEVICE int position(int step) const { return (step * width + place) * COUNT; }
  DEVICE bool has(int step) const { return has_row && position(step) < length; }

  // The whole block must call it. All threads of a team get the same bits.
  template <class Summary> DEVICE Summary merged(Summary summary) const {
    const int lanes = min(width, WARP);
    UNROLLED for (int gap = 1; gap < WARP; gap *= 2)
      if (gap < lanes) summary.merge(shuffle(summary, lane_index() ^ gap));
    if (width <= WARP) return shuffle(summary, lane_index() - place);
    Summary* const shared = reinterpret_cast<Summary*>(shared_memory());
    __syncthreads();  // the merge before this one has been read
    if (lane_index() == 0) shared[threadIdx.x / WARP] = summary;
    __syncthreads();
    const Summary* const own = shared + (threadIdx.x - place) / WARP;
    summary = own[0];
    NOT_UNROLLED for (int warp = 1; warp < width / WARP; ++warp) summary.merge(own[warp]);
    return summary;
  }
};

template <class Body> struct Rows {
  static constexpr int THREADS = ROW_THREADS, MIN_BLOCKS = 1, COUNT = Body::COUNT, STEPS = Body::STEPS;
  using Index = typename Body::Index;
  struct Params {
    Body body;
    Partials partials;
    Index rows;
    FastDivmod width;
    int length, teams;  // of a row; in a block
  };
  using Fetched = typename Body::Fetched;
  using Sums = typename Body::ColumnSums;

  // Past the end it fetches what is there, so that no load waits for a branch.
  static DEVICE void fetch(const Params& p, const Team<COUNT>& team, Index row, Fetched (&fetched)[STEPS]) {
    EACH_STEP fetched[step] = Body::fetch(p.body, min(row, p.rows - 1), min(team.position(step), p.length - COUNT));
  }

  // Adds up the sums of the block's teams, by halves, and leaves them with team 0.
  static DEVICE void merge_teams(const Params& p, const Team<COUNT>& team, int own, Sums& sums) {
    Sums* const shared = reinterpret_cast<Sums*>(shared_memory()) + team.place;
    NOT_UNROLLED for (int left = p.teams; left > 1; left = (left + 1) / 2) {
      const int kept = (left + 1) / 2;
      __syncthreads();
      if (own >= kept && own < left) shared[(own - kept) * team.width] = sums;
      __syncthreads();
      if (own + kept < left) sums.merge(shared[own * team.width]);
    }
  }

  static DEVICE void run(const Params& p) {
    int own = threadIdx.x;
    Team<COUNT> team{p.width.value, p.length, p.width.divmod(own)};
    Index first = Index(blockIdx.x) * p.teams;
    Fetched fetched[STEPS];
    Sums sums[STEPS];
    fetch(p, team, first + own, fetched);
    if constexpr (same_type<Sums, NoReducer>) {
      team.has_row = first + own < p.rows;
      Body::run(p.body, team, first + own, fetched, sums);
    } else {
      EACH_STEP sums[step].clear();
      NOT_UNROLLED for (const Index stride = Index(gridDim.x) * p.teams; first < p.rows; first += stride) {
        Fetched next[STEPS];
        fetch(p, team, first + stride + own, next);
        const Index later = first + 2 * stride + own;
        EACH_STEP if (later < p.rows && team.position(step) < p.length) Body::prefetch(p.body, later, team.position(step));
        team.has_row = first + own < p.rows;
        Body::run(p.body, team, first + own, fetched, sums);
        EACH_STEP fetched[step] = next[step];
      }
      team.has_row = own == 0;
      EACH_STEP {
        merge_teams(p, team, own, sums[step]);
        if (team.has(step)) EACH_LANE p.partials.put(blockIdx.x, team.position(step) + i, sums[step].lane(i));
      }
    }
  }
};
