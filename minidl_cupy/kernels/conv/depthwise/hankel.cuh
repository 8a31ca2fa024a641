// The weight gradient of a depthwise convolution with a large filter at stride 1, on tensor cores.
//
// GEMM view, for one channel and one input row y: M = the filter's columns s, N = its rows r, K = output columns x.
// A is the Hankel matrix A[s][x] = input[y][x + s], and B[x][r] = gradient[y - r][x]. The sums are the filter itself.
// The order of M, N and K is free, and is chosen so that each thread reads a run of adjacent pixels for both operands.
// Tile: ROWS input rows x COLUMNS output columns of CHANNELS channels; each warp keeps the sums of its own channels.
// Pipeline: transpose in, multiply. The next patch is on its way from before the multiplying.
// Bound: shared memory at 7x7, tensor cores at 31x31.
#pragma once
#include <kernels/conv/depthwise/planes.cuh>

namespace conv::depthwise {

// Rows of BLOCKS units. Rows that are PERIOD apart lie side by side, and adjacent ones half the banks apart.
template <int ROWS, int BLOCKS, int PERIOD> struct RowLayout {
  static constexpr int PACKED = (ROWS + PERIOD - 1) / PERIOD * BLOCKS, PHASE_UNITS = PERIOD == 1 ? PACKED : (PACKED + 3) / 8 * 8 + 4;
  static constexpr int UNITS = PERIOD * PHASE_UNITS;
  static DEVICE int unit(int row) { return row % PERIOD * PHASE_UNITS + row / PERIOD * BLOCKS; }
  static DEVICE UnitPlace place(u32 unit) {
    const u32 within = unit % PHASE_UNITS;
    return {int(within / BLOCKS * PERIOD + unit / PHASE_UNITS), int(within % BLOCKS * 8)};
  }
};

// The filter has up to 8 TALL rows and 8 WIDE columns. If WIDE is 1 it fills half of M, so the other half takes the
// next input row, which uses up one row of N. Each half then writes a partial of its own.
template <class T, int TALL, int WIDE, int ROWS, int COLUMNS, int CHANNELS, int WARPS, int BLOCKS_PER_SM, bool EARLY> struct HankelWeightGrad {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS_PER_SM;
  static constexpr int STACKED = WIDE == 1 ? 2 : 1;
  static constexpr int M_TILES = (WIDE + 1) / 2;  // a thread has two adjacent filter columns in each
  static constexpr int RUN = COLUMNS / 8;         // the words of a row's K that a thread holds
  static constexpr int OWN_CHANNELS = CHANNELS / WARPS;
  using InputLayout = RowLayout<ROWS, RUN + WIDE, STACKED>;
  using GradientLayout = RowLayout<ROWS + 8 * TALL - STACKED, RUN, TALL>;
  using InputTile = Planes<InputLayout, CHANNELS, THREADS, EARLY>;
  using GradientTile = Planes<GradientLayout, CHANNELS, THREADS, EARLY>;
  using Sums = float[M_TILES][TALL][4];

  struct Params {
    Images<T> input, gradient;
    float* partials;
    int channels, filter_height, filter_width, pad_top, pad_left;
    Patches patches;
  };

  static DEVICE View input_view(const Params& p, const Patches::Patch& patch) {
    return {patch.sample, patch.row, patch.column - p.pad_left, p.patches.rows, p.patches.columns + p.filter_width - 1};
  }
  // Input row y and the filter's row r, counted from the bottom, meet row y + r of this view.
  static DEVICE View gradient_view(const Params& p, const Patches::Patch& patch) {
    return {patch.sample, patch.row + p.pad_top - p.filter_height + 1, patch.column, p.patches.rows + p.filter_height - 1, p.patches.columns};
  }

  static DEVICE int stacked_row() { return lane_index() / (WARP / STACKED); }
  static DEVICE int first_filter_column() { return lane_index() % (WARP / STACKED) / 4 * 2 * M_TILES; }

  static DEVICE void correlate(Sums& sums, const Unit* input, const Unit* gradient) {
    const int group = lane_index() / 4, run = lane_index() % 4 * RUN;
    const u32* inputs = reinterpret_cast<const u32*>(input + InputLayout::unit(stacked_row())) + run + first_filter_column() / 2;
    const u32* gradients = reinterpret_cast<const u32*>(gradient + group * GradientLayout::unit(TALL)) + run;
    Vector<u32, RUN> window[TALL];
    UNROLLED for (int y = 0; y < ROWS; y += STACKED) {
      UNROLLED for (int row = y; row < y + TALL; ++row) {
        if (y == 0 || row >= y + TALL - STACKED) window[row % TALL] = load_vector<RUN>(gradients + 4 * GradientLayout::unit(row));
      }
      u32 even[RUN + M_TILES];
      UNROLLED for (int i = 0; i < RUN + M_TILES; ++i) even[i] = load_vector<M_TILES>(inputs + 4 * InputLayout::unit(y) + i - i % M_TILES)[i % M_TILES];
      const auto odd = [&](int i) { return __funnelshift_r(even[i], even[i + 1], 16); };
      UNROLLED for (int k = 0; k < RUN; k += 2) {
        UNROLLED for (int m = 0; m < M_TILES; ++m) {
          const u32 hankel[4] = {even[k + m], odd(k + m), even[k + m + 1], odd(k + m + 1)};
          UNROLLED for (int n = 0; n < TALL; ++n) mma<T>(sums[m][n], hankel, window[(y + n) % TALL][k], window[(y + n) % TALL][k + 1]);
        }
      }
    }
  }

  static DEVICE void write_partial(const Params& p, const Sums& sums, int channel) {
    float* filter = p.partials + (i64(blockIdx.y * STACKED + stacked_row()) * p.channels + channel) * p.filter_height * p.filter_width;
    UNROLLED for (int cell = 0; cell < M_TILES * TALL * 4; ++cell) {
      const int m = cell / 4 / TALL, n = cell / 4 % TALL, i = cell % 4;
      const int r = p.filter_height - 1 - (TALL * (lane_index() % 4 * 2 + i % 2) + n - stacked_row());
      const int s = first_filter_column() + 2 * m + i / 2;
      if (u32(r) < u32(p.filter_height) && s < p.filter_width) filter[r * p.filter_width + s] = sums[m][n][i];
    }
  }

  static DEVICE void run(const Params& p) {
    InputTile input{reinterpret_cast<Unit*>(shared_memory())};
    GradientTile gradient{input.start + InputTile::SIZE};
    const auto begin_loads = [&](const Patches::Patch& patch) {
      input.begin_load(p.input, p.channels, input_view(p, patch));
      gradient.begin_load(p.gradient, p.channels, gradient_view(p, patch));
    };
    const int first_channel = warp_index() * OWN_CHANNELS;
    Sums sums[OWN_CHANNELS] = {};
    begin_loads(p.patches[blockIdx.y]);
    for (int item = blockIdx.y; item < p.patches.count; item += gridDim.y) {
      const Patches::Patch patch = p.patches[item];
      input.template finish_load<2>(p.input, p.channels, input_view(p, patch));
      gradient.template finish_load<2>(p.gradient, p.channels, gradient_view(p, patch));
      if (item + gridDim.y < p.patches.count) begin_loads(p.patches[item + gridDim.y]);
      __syncthreads();
      UNROLLED for (int i = 0; i < OWN_CHANNELS; ++i) correlate(sums[i], input[first_channel + i], gradient[first_channel + i]);
      __syncthreads();
    }
    UNROLLED for (int i = 0; i < OWN_CHANNELS; ++i) {
      const int channel = blockIdx.x * CHANNELS + first_channel + i;
      if (channel < p.channels) write_partial(p, sums[i], channel);
    }
  }
};
}  // namespace conv::depthwise
