// The block's share of the weight, kept in shared memory for the whole kernel.
//
// It has one row for each result channel, of (tap, source channel). The input gradient's is transposed on the way in,
// so the main loop knows no pass. Groups too narrow for the tensor cores are merged into a bundle, whose filter is
// block-diagonal.
#pragma once
#include <kernels/conv/narrow/tiles.cuh>

namespace conv::narrow {

// A warp makes a piece of 8 * TILES result channels. mma hands lane t of a quad columns 2t and 2t + 1 of each tile, so
// the filter's rows are put in the order that makes those adjacent channels, which the lane stores as one vector.
// With three tiles, three lanes store 8 channels each, and the fourth computes the last two for each of them.
template <int TILES> struct Piece {
  static constexpr int CHANNELS = 8 * TILES, RUN = TILES == 3 ? 8 : 2 * TILES;

  static DEVICE int channel_of(int tile, int quad_lane) { return quad_lane * RUN < CHANNELS ? quad_lane * RUN + 2 * tile : tile * RUN + 6; }
  static DEVICE u32 row_of(u32 channel) {
    const u32 within = channel % CHANNELS, quad_lane = within / RUN, tile = within % RUN / 2;
    return tile < TILES ? channel - within + 8 * tile + 2 * quad_lane + channel % 2 : channel;
  }
};

// WIDTH is the number of adjacent weights that one load may take.
template <class T, int TILES, int WIDTH> struct ResidentFilter {
  static constexpr int TAPS_IN_FLIGHT = 9;

  const T* weight;
  int transposed, block_diagonal;
  int taps, out_channels, group_in_channels;
  FastDivmod group_out_channels, bundle_sources;
  FastDivmod vectors, rows;  // the part of one tap's weights that the block reads: vectors in a row, and rows
  int offset, bytes, row_bytes;

  DEVICE char* data() const { return shared_memory() + offset; }
  DEVICE int tap_bytes() const { return bundle_sources.value * int(sizeof(T)); }

  static DEVICE Vector<T, WIDTH> rounded(Vector<T, WIDTH> values) {
    if constexpr (same_type<T, float>) {
      UNROLLED for (float& value : values.values) value = bit_cast<float>(round_to_tf32(bit_cast<u32>(value)));
    }
    return values;
  }

  // Copies one vector of each tap from `first_tap` on, with all the loads in flight together.
  DEVICE void copy_taps(const T* from, int first_tap, int result, int source) const {
    const auto tap = [&](int i) { return min(first_tap + i, taps - 1); };
    Vector<T, WIDTH> values[TAPS_IN_FLIGHT];
    UNROLLED for (int i = 0; i < TAPS_IN_FLIGHT; ++i) values[i] = rounded(load_vector<WIDTH>(from + tap(i) * group_in_channels));
    char* column = data() + bundle_sources.divmod(source) * int(sizeof(T));
    const auto cell = [&](int i, int channel) { return reinterpret_cast<T*>(column + Piece<TILES>::row_of(channel) * row_bytes + tap(i) * tap_bytes()); };
    if (transposed) {
      UNROLLED for (int i = 0; i < TAPS_IN_FLIGHT * WIDTH; ++i) *cell(i / WIDTH, result + i % WIDTH) = values[i / WIDTH][i % WIDTH];
    } else {
      UNROLLED for (int i = 0; i < TAPS_IN_FLIGHT; ++i) store_vector(cell(i, result), values[i]);
    }
  }

  // What needs no result of the previous kernel. A prefetch cannot make L2 stale.
  DEVICE void prepare() const {
    const int cell = ((threadIdx.x * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) % (1 << 24) * int(32 / sizeof(T));
    if (cell < out_channels * taps * group_in_channels) prefetch_to_l2(weight + cell);
    if (block_diagonal) {
      for (int at = threadIdx.x * CHUNK_BYTES; at < bytes; at += blockDim.x * CHUNK_BYTES) store_vector(data() + at, Vector<char, CHUNK_BYTES>{});
      __syncthreads();
    }
  }

  DEVICE void load(int first_source, int first_result) const {
    const int first_row = transposed ? first_source : first_result;
    const int first_column = transposed ? first_result - group_out_channels.divide(first_row) * group_in_channels : 0;
    NOT_UNROLLED for (int index = threadIdx.x;; index += blockDim.x) {
      int batch = index;
      const int column = first_column + vectors.divmod(batch) * WIDTH, row = first_row + rows.divmod(batch);
      if (batch * TAPS_IN_FLIGHT >= taps) break;
      if (row >= out_channels || column >= group_in_channels) continue;
      const int in_channel = group_out_channels.divide(row) * group_in_channels + column;
      const T* from = weight + row * taps * group_in_channels + column;
      copy_taps(from, batch * TAPS_IN_FLIGHT, (transposed ? in_channel : row) - first_result, transposed ? row : in_channel);
    }
  }
};
}  // namespace conv::narrow
