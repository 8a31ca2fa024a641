// The block's share of the weight, which is stationary: it stays in shared memory for the whole kernel.
//
// It has one row for each result channel, of (tap, source channel). Dgrad's is transposed on the way in, so the main
// loop knows no pass. Groups too narrow for an MMA are merged into a bundle, whose filter is block-diagonal.
#pragma once
#include <kernels/conv/narrow/tiles.cuh>

namespace conv::narrow {

// Lane t of a quad has the accumulators of columns 2t and 2t + 1 of each N fragment. The filter's rows are put in the
// order that makes those WIDTH adjacent channels, which the lane stores as one vector. With three fragments, three
// lanes store 8 channels each, and the fourth computes the last two for each of them.
template <int WARP_N> struct ChannelOrder {
  static constexpr int N_FRAGMENTS = WARP_N / MMA_N, WIDTH = N_FRAGMENTS == 3 ? 8 : 2 * N_FRAGMENTS;

  static DEVICE int channel_of(int n, int quad_lane) {
    return quad_lane * WIDTH < WARP_N ? quad_lane * WIDTH + 2 * n : n * WIDTH + 6;
  }
  static DEVICE u32 row_of(u32 channel) {
    const u32 within = channel % WARP_N, quad_lane = within / WIDTH, n = within % WIDTH / 2;
    return n < N_FRAGMENTS ? channel - within + MMA_N * n + 2 * quad_lane + channel % 2 : channel;
  }
};

// One load may take WIDTH adjacent weights.
template <class T, int WARP_N, int WIDTH> struct StationaryFilter {
  static constexpr int TAPS_IN_FLIGHT = 9;

  const T* weight;
  int transposed, block_diagonal;
  int taps, out_channels, group_in_channels;
  FastDivmod group_out_channels, bundle_sources;
  FastDivmod row_loads, rows;  // the part of one tap's weights that the block reads
  int offset, bytes, row_bytes;

  DEVICE char* data() const { return shared_memory() + offset; }
  DEVICE int tap_bytes() const { return bundle_sources.value * int(sizeof(T)); }

  static DEVICE Vector<T, WIDTH> rounded(Vector<T, WIDTH> values) {
    if constexpr (same_type<T, float>) {
      UNROLLED for (float& value : values.values) value = bit_cast<float>(round_to_tf32(bit_cast<u32>(value)));
    }
    return values;
  }

  // Copies WIDTH weights of each tap from `first_tap` on, with all the loads in flight together.
  DEVICE void copy_taps(const T* from, int first_tap, int result, int source) const {
    const auto tap = [&](int i) { return min(first_tap + i, taps - 1); };
    Vector<T, WIDTH> values[TAPS_IN_FLIGHT];
    grid_dependency_sync();
    UNROLLED for (int i = 0; i < TAPS_IN_FLIGHT; ++i) values[i] = rounded(load_vector<WIDTH>(from + tap(i) * group_in_channels));
    char* column = data() + bundle_sources.divmod(source) * int(sizeof(T));
    const auto target = [&](int i, int channel) {
      return reinterpret_cast<T*>(column + ChannelOrder<WARP_N>::row_of(channel) * row_bytes + tap(i) * tap_bytes());
    };
    if (transposed) {
      UNROLLED for (int i = 0; i < TAPS_IN_FLIGHT * WIDTH; ++i)
        *target(i / WIDTH, result + i % WIDTH) = values[i / WIDTH][i % WIDTH];
    } else {
      UNROLLED for (int i = 0; i < TAPS_IN_FLIGHT; ++i) store_vector(target(i, result), values[i]);
    }
  }

  // It needs no result of the previous kernel: a prefetch cannot make L2 stale.
  DEVICE void init() const {
    const u32 sector = ((threadIdx.x * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) % (1 << 24);
    const int element = sector * int(32 / sizeof(T));
    if (element < out_channels * taps * group_in_channels) prefetch_to_l2(weight + element);
    if (block_diagonal) {
      for (int at = threadIdx.x * VECTOR_BYTES; at < bytes; at += blockDim.x * VECTOR_BYTES)
        store_vector(data() + at, Vector<char, VECTOR_BYTES>{});
      __syncthreads();
    }
  }

  DEVICE void load(int first_source, int first_result) const {
    const int first_row = transposed ? first_source : first_result;
    const int first_column = transposed ? first_result - group_out_channels.divide(first_row) * group_in_channels : 0;
    NOT_UNROLLED for (int index = threadIdx.x;; index += blockDim.x) {
      int batch = index;
      const int column = first_column + row_loads.divmod(batch) * WIDTH, row = first_row + rows.divmod(batch);
      if (batch * TAPS_IN_FLIGHT >= taps) break;
      if (row >= out_channels || column >= group_in_channels) continue;
      const int in_channel = group_out_channels.divide(row) * group_in_channels + column;
      const T* from = weight + row * taps * group_in_channels + column;
      copy_taps(from, batch * TAPS_IN_FLIGHT, (transposed ? in_channel : row) - first_result, transposed ? row : in_channel);
    }
  }
};
}  // namespace conv::narrow
