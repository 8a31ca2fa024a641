// How the depthwise kernels that run on CUDA cores share out a block.
//
// Block (x, y) takes slab x of the channels, which is `columns` vectors wide. A worker is one thread for each column,
// and the workers of all blocks along y take turns at the pixels. The width is a run-time value, so that any channel
// count can fill the warps.
#pragma once
#include <epilogue.cuh>

struct Team {
  Divisor columns;
  int workers, channels;
};

// One thread's place in its team. It holds WIDTH adjacent channels.
template <int WIDTH> struct Member {
  const Team& team;
  int column, worker, slab_begin, slab_size, channel;
  bool active;

  DEVICE explicit Member(const Team& team) : team(team), worker(threadIdx.x) {
    column = team.columns.peel(worker);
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
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values[i] = epilogue.bias(channel + i);
    }
    return values;
  }

  // Merges the workers' statistics as a tree, and publishes them in slot y.
  template <class Epilogue, class Column> DEVICE void publish(const Epilogue& epilogue, Column& results) const {
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      auto total = results.statistics();
      auto* shared = reinterpret_cast<decltype(total)*>(shared_memory());
      __syncthreads();
#pragma unroll 1
      for (int distance = 1; distance < team.workers; distance *= 2) {
        const int place = worker & (2 * distance - 1);
        if (place == distance) shared[threadIdx.x] = total;
        __syncthreads();
        if (place == 0 && worker + distance < team.workers) total.merge(shared[threadIdx.x + distance * team.columns.value]);
      }
      if (active && worker == 0) results.publish(epilogue, blockIdx.y, total);
    }
  }

  // Adds up the workers' sums for the first `count` of TAPS taps. Channel c's go to `partial + c * all_taps`.
  template <class Sum, int TAPS>
  DEVICE void write_partial(Sum* partial, const Vector<Sum, WIDTH> (&sums)[TAPS], int count, int all_taps) const {
    constexpr int PITCH = WIDTH * TAPS | 1;  // odd, to spread over the banks
    Sum* shared = reinterpret_cast<Sum*>(shared_memory());
#pragma unroll
    for (int cell = 0; cell < WIDTH * TAPS; ++cell) shared[threadIdx.x * PITCH + cell] = sums[cell % TAPS][cell / TAPS];
    __syncthreads();
    for (int cell = threadIdx.x; cell < slab_size * TAPS; cell += blockDim.x) {
      const Sum* source = shared + cell / (WIDTH * TAPS) * PITCH + cell % (WIDTH * TAPS);
      Sum total = 0;
#pragma unroll 4
      for (int other = 0; other < team.workers; ++other) total += source[other * team.columns.value * PITCH];
      if (cell % TAPS < count) partial[(slab_begin + cell / TAPS) * all_taps + cell % TAPS] = total;
    }
  }
};

template <class Sum, int WIDTH> DEVICE void multiply_add(Vector<Sum, WIDTH>& sum, const Vector<Sum, WIDTH>& a, const Vector<Sum, WIDTH>& b) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sum[i] += a[i] * b[i];
}
