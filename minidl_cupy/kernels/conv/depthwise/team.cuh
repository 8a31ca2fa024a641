// How the depthwise kernels that run on CUDA cores share out a block.
//
// Block (x, y) takes slab x of the channels, which is `columns` vectors wide. A worker is one thread for each column,
// and the workers of all blocks along y take turns at the pixels. The width is a run-time value, so that any channel
// count can fill the warps.
#pragma once
#include <kernels/kit/epilogue.cuh>

namespace conv::depthwise {

struct Team {
  FastDivmod columns;
  int workers, channels;
};

// One thread's place in its team. It holds WIDTH adjacent channels.
template <int WIDTH> struct Member {
  const Team& team;
  int column, worker, slab_begin, slab_size, channel;
  bool active;

  DEVICE explicit Member(const Team& team) : team(team), worker(threadIdx.x) {
    column = team.columns.divmod(worker);
    slab_begin = blockIdx.x * team.columns.value * WIDTH;
    slab_size = min(team.columns.value * WIDTH, team.channels - slab_begin);
    channel = slab_begin + column * WIDTH;
    active = worker < team.workers && channel < team.channels;
  }

  DEVICE u32 first_item() const { return blockIdx.y * team.workers + worker; }
  DEVICE u32 item_step() const { return gridDim.y * team.workers; }

  template <class Sum, class Epilogue> DEVICE Vector<Sum, WIDTH> bias(const Epilogue& epilogue) const {
    Vector<Sum, WIDTH> values = {};
    if (active && epilogue.has_bias()) {
      UNROLLED for (int i = 0; i < WIDTH; ++i) values[i] = epilogue.bias(channel + i);
    }
    return values;
  }

  // Merges the workers' statistics as a tree, and publishes them in slot y.
  template <class Epilogue, class Fragment> DEVICE void publish(const Epilogue& epilogue, Fragment& results) const {
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      auto total = results.statistics();
      auto* shared = reinterpret_cast<decltype(total)*>(shared_memory());
      __syncthreads();
      NOT_UNROLLED for (int distance = 1; distance < team.workers; distance *= 2) {
        const int place = worker & (2 * distance - 1);
        if (place == distance) shared[threadIdx.x] = total;
        __syncthreads();
        if (place == 0 && worker + distance < team.workers) total.merge(shared[threadIdx.x + distance * team.columns.value]);
      }
      if (active && worker == 0) results.publish(epilogue, blockIdx.y, total);
    }
  }

  // Adds up the workers' sums, as the slab's [channel][tap], and hands each WIDTH cells to `write(first cell, totals)`.
  template <class Sum, int TAPS, class Write> DEVICE void add_up(const Vector<Sum, WIDTH> (&sums)[TAPS], Write write) const {
    using Sums = Vector<Sum, WIDTH>;
    Sums* shared = reinterpret_cast<Sums*>(shared_memory());
    UNROLLED for (int piece = 0; piece < TAPS; ++piece) {
      Sums cells;
      UNROLLED for (int i = 0; i < WIDTH; ++i) cells[i] = sums[(piece * WIDTH + i) % TAPS][(piece * WIDTH + i) / TAPS];
      shared[threadIdx.x * TAPS + piece] = cells;
    }
    __syncthreads();
    constexpr int AT_ONCE = 4;
    const int pieces = slab_size / WIDTH * TAPS;
    NOT_UNROLLED for (int first = threadIdx.x; first < pieces; first += AT_ONCE * blockDim.x) {
      Sums totals[AT_ONCE] = {};
#pragma unroll 2
      for (int other = 0; other < team.workers; ++other) {
        UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
          const Sums part = shared[other * team.columns.value * TAPS + min(first + turn * int(blockDim.x), pieces - 1)];
          UNROLLED for (int i = 0; i < WIDTH; ++i) totals[turn][i] += part[i];
        }
      }
      UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
        const int piece = first + turn * blockDim.x;
        if (piece < pieces) write(piece * WIDTH, totals[turn]);
      }
    }
  }
};

template <class Sum, int WIDTH> DEVICE void multiply_add(Vector<Sum, WIDTH>& sum, const Vector<Sum, WIDTH>& a, const Vector<Sum, WIDTH>& b) {
  UNROLLED for (int i = 0; i < WIDTH; ++i) sum[i] += a[i] * b[i];
}
}  // namespace conv::depthwise
