// How the depthwise kernels that run on CUDA cores share out a block.
//
// Its threads form a matrix. Across it lie the block's channels, which are tile blockIdx.x of them, a vector for each
// thread. The rows of all blocks along y take the work tiles in turn. The matrix's width is a run-time value, so that
// any channel count can fill the warps.
#pragma once
#include <kernels/kit/epilogue.cuh>

namespace conv::depthwise {

struct ThreadMap {
  FastDivmod columns;
  int rows, channels;
};

// One thread's place in the map. It holds WIDTH adjacent channels.
template <int WIDTH> struct Thread {
  const ThreadMap& map;
  int column, row, first_channel, block_channels, channel;
  bool active;

  DEVICE explicit Thread(const ThreadMap& map) : map(map), row(threadIdx.x) {
    column = map.columns.divmod(row);
    first_channel = blockIdx.x * map.columns.value * WIDTH;
    block_channels = min(map.columns.value * WIDTH, map.channels - first_channel);
    channel = first_channel + column * WIDTH;
    active = row < map.rows && channel < map.channels;
  }

  DEVICE u32 first_tile() const { return blockIdx.y * map.rows + row; }
  DEVICE u32 tile_step() const { return gridDim.y * map.rows; }

  template <class Number, class Epilogue> DEVICE Vector<Number, WIDTH> bias(const Epilogue& epilogue) const {
    Vector<Number, WIDTH> values = {};
    if (active && epilogue.has_bias()) {
      UNROLLED for (int i = 0; i < WIDTH; ++i) values[i] = epilogue.bias(channel + i);
    }
    return values;
  }

  // Merges the rows' statistics as a tree, and publishes them in slot y. The kit's version needs a compile-time width.
  template <class Epilogue, class Fragment> DEVICE void publish(const Epilogue& epilogue, Fragment& fragment) const {
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      auto total = fragment.statistics();
      auto* shared = reinterpret_cast<decltype(total)*>(shared_memory());  // one for each thread
      __syncthreads();
      NOT_UNROLLED for (int gap = 1; gap < map.rows; gap *= 2) {
        const int place = row & (2 * gap - 1);
        if (place == gap) shared[threadIdx.x] = total;
        __syncthreads();
        if (place == 0 && row + gap < map.rows) total.merge(shared[threadIdx.x + gap * map.columns.value]);
      }
      if (active && row == 0) fragment.publish(epilogue, blockIdx.y, total);
    }
  }

  // Adds up the rows' accumulators, which all pass through shared memory, as the block's [channel][tap]. It hands each
  // WIDTH elements to `write(first element, totals)`.
  template <class Number, int TAPS, class Write>
  DEVICE void reduce(const Vector<Number, WIDTH> (&accumulators)[TAPS], Write write) const {
    using Numbers = Vector<Number, WIDTH>;
    Numbers* shared = reinterpret_cast<Numbers*>(shared_memory());
    UNROLLED for (int vector = 0; vector < TAPS; ++vector) {
      Numbers transposed;
      const int first = vector * WIDTH;
      UNROLLED for (int i = 0; i < WIDTH; ++i) transposed[i] = accumulators[(first + i) % TAPS][(first + i) / TAPS];
      shared[threadIdx.x * TAPS + vector] = transposed;
    }
    __syncthreads();
    constexpr int AT_ONCE = 4;
    const int vectors = block_channels / WIDTH * TAPS;
    NOT_UNROLLED for (int first = threadIdx.x; first < vectors; first += AT_ONCE * blockDim.x) {
      Numbers totals[AT_ONCE] = {};
#pragma unroll 2
      for (int other = 0; other < map.rows; ++other) {
        UNROLLED for (int j = 0; j < AT_ONCE; ++j) {
          const Numbers part = shared[other * map.columns.value * TAPS + min(first + j * int(blockDim.x), vectors - 1)];
          UNROLLED for (int i = 0; i < WIDTH; ++i) totals[j][i] += part[i];
        }
      }
      UNROLLED for (int j = 0; j < AT_ONCE; ++j) {
        const int vector = first + j * blockDim.x;
        if (vector < vectors) write(vector * WIDTH, totals[j]);
      }
    }
  }
};

template <class Number, int WIDTH>
DEVICE void multiply_add(Vector<Number, WIDTH>& accumulator, const Vector<Number, WIDTH>& a, const Vector<Number, WIDTH>& b) {
  UNROLLED for (int i = 0; i < WIDTH; ++i) accumulator[i] += a[i] * b[i];
}
}  // namespace conv::depthwise
