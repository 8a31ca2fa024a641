// Wgrad of a depthwise convolution with a large filter at stride 1, on tensor cores.
//
//   GEMM view   For one channel and one input row y: M = the filter's columns s, N = its rows r, K = output columns x.
//               A is the Hankel matrix A[s][x] = input[y][x + s], and B[x][r] = gradient[y - r][x]. The order within M, N
//               and K is free, and is chosen so that each thread reads adjacent pixels for both operands.
//   Tile        ROWS input rows x COLUMNS output columns of CHANNELS channels. Each warp of a persistent block keeps the
//               accumulators of its own channels, and writes them to the split-K workspace at the end.
//   Pipeline    Transpose in, multiply. The next tile is on its way from before the MMAs (planes.cuh).
//   Bound by    shared memory at 7x7, and the tensor cores at 31x31.
#pragma once
#include <kernels/conv/depthwise/planes.cuh>

namespace conv::depthwise {

// Rows of ROW_VECTORS. Rows that are PERIOD apart lie side by side in a section, and adjacent ones half the banks apart.
template <int ROWS, int ROW_VECTORS, int PERIOD> struct RowLayout {
  static constexpr int PACKED = (ROWS + PERIOD - 1) / PERIOD * ROW_VECTORS;
  static constexpr int SECTION = PERIOD == 1 ? PACKED : (PACKED + 3) / 8 * 8 + 4, VECTORS = PERIOD * SECTION;
  static DEVICE int vector(int row) { return row % PERIOD * SECTION + row / PERIOD * ROW_VECTORS; }
  static DEVICE Position place(u32 vector) {
    const u32 within = vector % SECTION;
    return {int(within / ROW_VECTORS * PERIOD + vector / SECTION), int(within % ROW_VECTORS * 8)};
  }
};

// A filter of up to 8 WIDE columns. If WIDE is 1 it fills half of M, so the other half takes the next input row, which
// uses up one row of N. Each half then writes a split of its own.
template <int WIDE> constexpr int STACKED_ROWS = WIDE == 1 ? 2 : 1;

template <int N_FRAGMENTS_, int WIDE, int ROWS_, int COLUMNS, int CHANNELS_> struct HankelStorage {
  static constexpr int ROWS = ROWS_, CHANNELS = CHANNELS_, STACKED = STACKED_ROWS<WIDE>;
  static constexpr int M_FRAGMENTS = (WIDE + 1) / 2, N_FRAGMENTS = N_FRAGMENTS_;
  static constexpr int K_WORDS = COLUMNS / 8;  // of a row, that a thread holds
  using InputLayout = RowLayout<ROWS, K_WORDS + WIDE, STACKED>;
  using GradientLayout = RowLayout<ROWS + MMA_N * N_FRAGMENTS - STACKED, K_WORDS, N_FRAGMENTS>;
  static constexpr int INPUT = PLANES_VECTORS<InputLayout, CHANNELS>, GRADIENT = PLANES_VECTORS<GradientLayout, CHANNELS>;
  Vector16 input[INPUT], gradient[GRADIENT];
};

template <class T, class Storage, int WARPS, int BLOCKS, bool EARLY> struct HankelWgrad {
  using SharedStorage = Storage;
  using InputLayout = typename Storage::InputLayout;
  using GradientLayout = typename Storage::GradientLayout;
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS, CHANNELS = Storage::CHANNELS;
  static constexpr int M_FRAGMENTS = Storage::M_FRAGMENTS, N_FRAGMENTS = Storage::N_FRAGMENTS;
  static constexpr int STACKED = Storage::STACKED, K_WORDS = Storage::K_WORDS, OWN_CHANNELS = CHANNELS / WARPS;
  using Accumulators = float[M_FRAGMENTS][N_FRAGMENTS][4];  // a thread has two adjacent filter columns in each M fragment

  struct Params {
    Images<T> input, gradient;
    float* workspace;
    int channels, filter_height, filter_width, pad_top, pad_left;
    Tiling tiling;
  };

  static DEVICE View input_view(const Params& p, const Tile& tile) {
    return {tile.sample, tile.row, tile.column - p.pad_left, p.tiling.rows, p.tiling.columns + p.filter_width - 1};
  }
  // Input row y and the filter's row r, counted from the bottom, meet row y + r of this view.
  static DEVICE View gradient_view(const Params& p, const Tile& tile) {
    const int top = tile.row + p.pad_top - p.filter_height + 1;
    return {tile.sample, top, tile.column, p.tiling.rows + p.filter_height - 1, p.tiling.columns};
  }

  static DEVICE int stacked_row() { return lane_index() / (WARP / STACKED); }
  static DEVICE int first_filter_column() { return lane_index() % (WARP / STACKED) / 4 * 2 * M_FRAGMENTS; }

  static DEVICE void correlate(Accumulators& accumulators, const Vector16* input, const Vector16* gradient) {
    const int quad = lane_index() / 4, first_word = lane_index() % 4 * K_WORDS;
    const Vector16* input_row = input + InputLayout::vector(stacked_row());
    const u32* inputs = reinterpret_cast<const u32*>(input_row) + first_word + first_filter_column() / 2;
    const u32* gradients = reinterpret_cast<const u32*>(gradient + quad * GradientLayout::vector(N_FRAGMENTS)) + first_word;
    Vector<u32, K_WORDS> window[N_FRAGMENTS];  // of B's rows, which slides down with y
    UNROLLED for (int y = 0; y < Storage::ROWS; y += STACKED) {
      UNROLLED for (int row = y; row < y + N_FRAGMENTS; ++row) {
        const bool is_new = y == 0 || row >= y + N_FRAGMENTS - STACKED;
        if (is_new) window[row % N_FRAGMENTS] = load_vector<K_WORDS>(gradients + 4 * GradientLayout::vector(row));
      }
      u32 even[K_WORDS + M_FRAGMENTS];  // pairs of pixels from an even column
      UNROLLED for (int i = 0; i < K_WORDS + M_FRAGMENTS; ++i)
        even[i] = load_vector<M_FRAGMENTS>(inputs + 4 * InputLayout::vector(y) + i - i % M_FRAGMENTS)[i % M_FRAGMENTS];
      const auto odd = [&](int i) { return __funnelshift_r(even[i], even[i + 1], 16); };
      UNROLLED for (int k = 0; k < K_WORDS; k += 2) {
        UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m) {
          const u32 a[4] = {even[k + m], odd(k + m), even[k + m + 1], odd(k + m + 1)};
          UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n)
            mma<T>(accumulators[m][n], a, window[(y + n) % N_FRAGMENTS][k], window[(y + n) % N_FRAGMENTS][k + 1]);
        }
      }
    }
  }

  static DEVICE void write_split(const Params& p, const Accumulators& accumulators, int channel) {
    const i64 split = blockIdx.y * STACKED + stacked_row();
    float* filter = p.workspace + (split * p.channels + channel) * p.filter_height * p.filter_width;
    UNROLLED for (int index = 0; index < M_FRAGMENTS * N_FRAGMENTS * 4; ++index) {
      const int m = index / 4 / N_FRAGMENTS, n = index / 4 % N_FRAGMENTS, i = index % 4;
      const int r = p.filter_height - 1 - (N_FRAGMENTS * accumulator_column(i, lane_index()) + n - stacked_row());
      const int s = first_filter_column() + 2 * m + i / 2;
      if (u32(r) < u32(p.filter_height) && s < p.filter_width) filter[r * p.filter_width + s] = accumulators[m][n][i];
    }
  }

  static DEVICE void run(const Params& p) {
    Storage& shared = *reinterpret_cast<Storage*>(shared_memory());
    Planes<InputLayout, CHANNELS, THREADS, EARLY> input{shared.input};
    Planes<GradientLayout, CHANNELS, THREADS, EARLY> gradient{shared.gradient};
    const auto begin_loads = [&](const Tile& tile) {
      input.begin_load(p.input, p.channels, input_view(p, tile));
      gradient.begin_load(p.gradient, p.channels, gradient_view(p, tile));
    };
    const int first_channel = warp_index() * OWN_CHANNELS;
    Accumulators accumulators[OWN_CHANNELS] = {};
    begin_loads(p.tiling[blockIdx.y]);
    for (int index = blockIdx.y; index < p.tiling.tiles; index += gridDim.y) {
      const Tile tile = p.tiling[index];
      input.template finish_load<2>(p.input, p.channels, input_view(p, tile));
      gradient.template finish_load<2>(p.gradient, p.channels, gradient_view(p, tile));
      if (index + gridDim.y < p.tiling.tiles) begin_loads(p.tiling[index + gridDim.y]);
      __syncthreads();
      UNROLLED for (int i = 0; i < OWN_CHANNELS; ++i)
        correlate(accumulators[i], input[first_channel + i], gradient[first_channel + i]);
      __syncthreads();
    }
    UNROLLED for (int i = 0; i < OWN_CHANNELS; ++i) {
      const int channel = blockIdx.x * CHANNELS + first_channel + i;
      if (channel < p.channels) write_split(p, accumulators[i], channel);
    }
  }
};
}  // namespace conv::depthwise
