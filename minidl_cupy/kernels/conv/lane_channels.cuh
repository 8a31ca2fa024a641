// For kernels whose M is pixels: N is put in the order that leaves each lane with WIDTH adjacent channels, which go straight from
// its accumulators to the epilogue.
#pragma once
#include <kernels/kit/epilogue.cuh>

namespace conv {

template <class T, int TILE_N, int WIDTH, class Epilogue> struct LaneChannels {
  static constexpr int N_FRAGMENTS = TILE_N / MMA_N, VECTORS = 2 * N_FRAGMENTS / WIDTH;
  using Fragment = typename Epilogue::template Fragment<WIDTH>;

  const Epilogue& epilogue;
  union { Fragment fragments[VECTORS]; };  // the union spares them a default constructor
  bool valid[VECTORS];

  // The channel, within the tile, of the `held`th accumulator that lane `owner` of a quad has for each pixel.
  static DEVICE int channel_of(u32 owner, u32 held) { return (held / WIDTH * 4 + owner) * WIDTH + held % WIDTH; }
  static DEVICE int channel_at(u32 n) { return channel_of(n % MMA_N / 2, n / MMA_N * 2 + n % 2); }

  DEVICE LaneChannels(const Epilogue& epilogue, int first_channel, int channels) : epilogue(epilogue) {
    UNROLLED for (int i = 0; i < VECTORS; ++i) {
      const int channel = first_channel + channel_of(lane_index() % 4, i * WIDTH);
      fragments[i] = Fragment(epilogue, min(channel, channels - WIDTH)), valid[i] = channel < channels;
    }
  }

  // By the block's last threads, in the order of N.
  template <int THREADS> DEVICE void load_bias(float* bias, int first_channel, int channels) const {
    const int n = THREADS - 1 - threadIdx.x, channel = first_channel + channel_at(n);
    if (n < TILE_N) bias[n] = epilogue.has_bias() && channel < channels ? epilogue.bias(channel) : 0.0f;
  }
  template <int M_FRAGMENTS> static DEVICE void start(float (&accumulators)[M_FRAGMENTS][TILE_N / 2], const float* bias) {
    UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n) {
      const Vector<float, 2> two = load_vector<2>(bias + MMA_N * n + accumulator_column(0, lane_index()));
      UNROLLED for (int i = 0; i < 4 * M_FRAGMENTS; ++i) accumulators[i / 4][4 * n + i % 4] = two[i % 2];
    }
  }

  // `pixel_of(i)` is the pixel of the lane's `i`th row of accumulators, or -1.
  template <int M_FRAGMENTS, class PixelOf> DEVICE void store(const float (&accumulators)[M_FRAGMENTS][TILE_N / 2], PixelOf pixel_of) {
    UNROLLED for (int index = 0; index < VECTORS; ++index)
      store_rows<2 * M_FRAGMENTS>(epilogue, fragments[index], [&](int i) { return valid[index] ? pixel_of(i) : -1; }, [&](int i) {
        Vector<float, WIDTH> values;
        UNROLLED for (int j = 0; j < WIDTH; ++j) values[j] = accumulators[i / 2][accumulator_in_row(i % 2, index * WIDTH + j)];
        return convert<T>(values);
      });
  }

  // By the whole block, whose shared memory it takes.
  template <int THREADS> DEVICE void publish(int slot) {
    if constexpr (Epilogue::GATHERS_STATISTICS)
      UNROLLED for (int i = 0; i < VECTORS; ++i) {
        __syncthreads();
        publish_statistics<4, THREADS>(epilogue, fragments[i], valid[i], slot, threadIdx.x, shared_memory(), 0);
      }
  }
};
}  // namespace conv
