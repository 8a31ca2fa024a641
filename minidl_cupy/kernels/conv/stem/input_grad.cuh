// The input gradient of a layer with few input channels. A GEMM with N = 3 channels would idle the tensor cores, so
// this one multiplies each pixel of the output's gradient by the whole filter, once, and adds up where products overlap.
//
// GEMM      M = pixels of one row of the gradient, K = output channels, N = (row phase, filter column, input channel):
//           the filter's cells that reach one vertical stride of the input. The filter is DEPTH such layers.
// Tile      A block walks down a band of rows, 16 STRIPS pixels wide. A warp has one strip and, in registers, 8 TILES
//           columns of N. Vertical overlaps are added in its DEPTH sets of sums, which move up by one with each row. The
//           finished set goes to shared memory, where each input element adds its TAPS horizontal overlaps.
// Pipeline  STAGES groups of ROWS rows. One barrier a group: while a group is multiplied, the one before is written out.
// Bound by  Reading the output's gradient; from 7x7 filters on, also by the tensor cores.
#pragma once
#include <kernels/conv/stem/operands.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::stem {

template <int CHANNELS, int HEIGHT, int WIDTH, int VERTICAL_STRIDE, int HORIZONTAL_STRIDE> struct FilterShape {
  static constexpr int IN_CHANNELS = CHANNELS, COLUMNS = WIDTH, ROW_STRIDE = VERTICAL_STRIDE, COLUMN_STRIDE = HORIZONTAL_STRIDE;
  static constexpr int DEPTH = (HEIGHT + ROW_STRIDE - 1) / ROW_STRIDE, TAPS = (WIDTH + COLUMN_STRIDE - 1) / COLUMN_STRIDE;
  static constexpr int CELLS = HEIGHT * WIDTH * CHANNELS, LAYER_CELLS = ROW_STRIDE * WIDTH * CHANNELS;
};

// K is STEPS multiplications long. UNIT is the alignment of a pixel of the gradient.
template <class T, class Filter, int UNIT, int STEPS, int TILES, int SLICES, int STRIPS, int ROWS, int STAGES, int BLOCKS, class Epilogue>
struct StemInputGrad {
  static constexpr int IN_CHANNELS = Filter::IN_CHANNELS, DEPTH = Filter::DEPTH, TAPS = Filter::TAPS;
  static constexpr int ROW_STRIDE = Filter::ROW_STRIDE, COLUMN_STRIDE = Filter::COLUMN_STRIDE;
  static constexpr int THREADS = SLICES * STRIPS * WARP, MIN_BLOCKS = BLOCKS;
  static constexpr int PER_WORD = 4 / sizeof(T), PIXELS = 16 * STRIPS;
  static constexpr int PITCH = 32 * STEPS + 16, STAGE_BYTES = ROWS * PIXELS * PITCH;
  // Finished sums lie as [row][N][pixel], padded so that neither writes nor reads crowd a bank.
  static constexpr int SUM_PITCH = PIXELS + 12, ROW_SUMS = 8 * TILES * SLICES * SUM_PITCH;
  // In writing out, a thread keeps to one channel of a few of the input's columns.
  static constexpr int COLUMNS_AT_ONCE = THREADS / IN_CHANNELS, TARGETS = (PIXELS * COLUMN_STRIDE + COLUMNS_AT_ONCE - 1) / COLUMNS_AT_ONCE;
  using Fragment = typename Epilogue::template Fragment<1>;
  using Weights = u32[DEPTH][TILES][STEPS][2];
  using Sums = float[DEPTH][TILES][4];

  struct Params {
    const T *gradient, *weight;
    int height, width, out_height, out_width, out_channels;
    int top, left;
    // Rows are counted in vertical strides of the padded input. A sample has bands x segments tiles.
    int tiles, first_row, end_row, band_rows;
    FastDivmod bands, segments;
    int segment_width;
    Epilogue epilogue;
  };

  struct Target {
    int column;     // or -1
    int first_sum;  // in a row of finished sums
    u32 taps;       // a bit for each that exists
  };

  static DEVICE void load_weights(Weights& weights, const Params& p, int first_n) {
    const int own_n = first_n + lane_index() / 4, own_channel = lane_index() % 4 * PER_WORD;
    const T* own = p.weight + own_channel * Filter::CELLS + own_n;
    UNROLLED for (int i = 0; i < DEPTH * TILES; ++i) {
      const int n = 8 * (i % TILES), layer_start = i / TILES * Filter::LAYER_CELLS;
      const int channels = own_n + n < min(Filter::LAYER_CELLS + 0, Filter::CELLS - layer_start) ? p.out_channels - own_channel : 0;
      const auto element = [&](int channel) { return element_bits(own + channel * Filter::CELLS + layer_start + n, channel < channels); };
      UNROLLED for (int half = 0; half < 2 * STEPS; ++half)
        weights[i / TILES][i % TILES][half / 2][half % 2] = PER_WORD == 2 ? element(8 * half) | element(8 * half + 1) << 16 : round_to_tf32(element(4 * half));
    }
  }

  // Takes in one row of the gradient, which finishes sums[0]. `last_layer_cells` is counted from this lane's first n.
  static DEVICE void multiply(Sums& sums, const Weights& weights, u32 pixels, int last_layer_cells) {
    UNROLLED for (int i = 0; i < DEPTH * TILES * 4; ++i) {
      const int layer = i / (TILES * 4), tile = i / 4 % TILES;
      sums[layer][tile][i % 4] = layer + 1 < DEPTH ? sums[layer + 1][tile][i % 4] : 0.0f;
    }
    UNROLLED for (int step = 0; step < STEPS; ++step) {
      u32 gradients[4];
      ldmatrix<false>(gradients, pixels + 32 * step);
      for (u32& word : gradients) word = as_operand<T>(word);
      UNROLLED for (int i = 0; i < DEPTH * TILES; ++i) {
        const u32(&pair)[2] = weights[i / TILES][i % TILES][step];
        mma<T>(sums[i / TILES][i % TILES], gradients, pair[0], pair[1]);
      }
    }
    // The last layer may reach past the filter's end. Its zero weights there would spread a NaN.
    UNROLLED for (int i = 0; i < TILES * 4; ++i)
      if (Filter::CELLS % Filter::LAYER_CELLS && i / 4 * 8 + i % 2 >= last_layer_cells) sums[DEPTH - 1][i / 4][i % 4] = 0.0f;
  }

  static DEVICE Target find_target(const Params& p, int index, int first_column, int first_pixel) {
    const int own = threadIdx.x / IN_CHANNELS, within = index * COLUMNS_AT_ONCE + own, column = first_column + within;
    const int pixel = u32(column + p.left) / COLUMN_STRIDE, first_tap = u32(column + p.left) % COLUMN_STRIDE;
    u32 taps = 0;
    UNROLLED for (int i = 0; i < TAPS; ++i) taps |= u32(first_tap + i * COLUMN_STRIDE < Filter::COLUMNS && u32(pixel - i) < u32(p.out_width)) << i;
    const bool exists = own < COLUMNS_AT_ONCE && within < p.segment_width && column < p.width;
    return {exists ? column : -1, int(first_tap * IN_CHANNELS + threadIdx.x % IN_CHANNELS) * SUM_PITCH + pixel - first_pixel, taps};
  }

  // Writes a target's elements in the ROWS * ROW_STRIDE input rows from `y` on, as far as they lie in [first_y, end_y).
  static DEVICE void write_out(const Params& p, Fragment& column, float bias, const Target& target, const float* finished,
                               int sample, int y, int first_y, int end_y) {
    constexpr int COUNT = ROWS * ROW_STRIDE, PHASE_STEP = Filter::COLUMNS * IN_CHANNELS * SUM_PITCH;
    constexpr int TAP_STEP = COLUMN_STRIDE * IN_CHANNELS * SUM_PITCH - 1;
    Vector<float, 1> totals[COUNT];
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      const float* sums = finished + target.first_sum + i / ROW_STRIDE * ROW_SUMS + i % ROW_STRIDE * PHASE_STEP;
      totals[i][0] = bias;
      UNROLLED for (int tap = 0; tap < TAPS; ++tap)
        if (target.taps >> tap & 1) totals[i][0] += sums[tap * TAP_STEP];
    }
    const u32 first = (u32(sample) * p.height + y) * p.width + target.column;
    const auto value_of = [&](int i) { return convert<T>(totals[i]); };
    // Inside a band no row needs a check, which the mask tells the compiler.
    if (y >= first_y && y + COUNT <= end_y) store_rows<COUNT>(p.epilogue, column, [&](int i) { return (first + i * p.width) & 0x7FFFFFFF; }, value_of);
    else store_rows<COUNT>(p.epilogue, column, [&](int i) { return y + i >= first_y && y + i < end_y ? int(first + i * p.width) : -1; }, value_of);
  }

  static DEVICE void run(const Params& p) {
    const int lane = lane_index(), warp = warp_index(), strip = warp % STRIPS, first_n = warp / STRIPS * 8 * TILES;
    char* stages = shared_memory();
    float* finished = reinterpret_cast<float*>(stages + STAGES * STAGE_BYTES);  // two groups of rows
    const u32 own_pixels = shared_address(stages) + (16 * strip + lane % 16) * PITCH + lane / 16 * 16;
    const int own_n = first_n + 2 * (lane % 4), last_layer_cells = Filter::CELLS - (DEPTH - 1) * Filter::LAYER_CELLS - own_n;
    float* own_sums = finished + own_n * SUM_PITCH + 16 * strip + lane / 4;
    Fragment column(p.epilogue, threadIdx.x % IN_CHANNELS);
    const float bias = p.epilogue.has_bias() ? p.epilogue.bias(threadIdx.x % IN_CHANNELS) : 0.0f;
    const int pixel_bytes = p.out_channels * sizeof(T);
    Weights weights;

    for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
      int sample = index;
      const int first_column = p.segments.divmod(sample) * p.segment_width;
      const int first_row = p.first_row + p.bands.divmod(sample) * p.band_rows, end_row = min(first_row + p.band_rows, p.end_row);
      const int first_pixel = max((first_column + p.left) / COLUMN_STRIDE - (TAPS - 1), 0);
      const int start_row = max(first_row - (DEPTH - 1), 0), end_of_gradient = min(end_row, p.out_height);

      const i64 row_elements = i64(p.out_width) * p.out_channels;
      const T* next_row = p.gradient + (i64(sample) * p.out_height + start_row) * row_elements + i64(first_pixel) * p.out_channels;
      const auto fetch = [&](int row, int stage) {
        if (row < end_row) {
          UNROLLED for (int i = 0; i < ROWS; ++i, next_row += row_elements) {
            const PixelRun run{next_row, row + i < end_of_gradient ? p.out_width - first_pixel : 0, pixel_bytes, pixel_bytes};
            copy_pixels<UNIT, 32 * STEPS, PITCH, THREADS>(stages + stage * STAGE_BYTES + i * PIXELS * PITCH, run, PIXELS);
          }
        }
        cp_async_commit();
      };
      NOT_UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) fetch(start_row + stage * ROWS, stage);
      if (index == blockIdx.x) load_weights(weights, p, first_n);
      Target targets[TARGETS];
      UNROLLED for (int i = 0; i < TARGETS; ++i) targets[i] = find_target(p, i, first_column, first_pixel);
      const int first_y = max(first_row * ROW_STRIDE - p.top, 0), end_y = min(end_row * ROW_STRIDE - p.top, p.height);

      Sums sums = {};
      NOT_UNROLLED for (int row = start_row, stage = 0, side = 0; row < end_row + ROWS; row += ROWS, stage = stage == STAGES - 1 ? 0 : stage + 1, side ^= 1) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        fetch(row + (STAGES - 1) * ROWS, stage ? stage - 1 : STAGES - 1);
        if (row < end_row) {
          UNROLLED for (int i = 0; i < ROWS; ++i) {
            multiply(sums, weights, own_pixels + stage * STAGE_BYTES + i * PIXELS * PITCH, last_layer_cells);
            UNROLLED for (int j = 0; j < TILES * 4; ++j) own_sums[(side * ROWS + i) * ROW_SUMS + (j / 4 * 8 + j % 2) * SUM_PITCH + j / 2 % 2 * 8] = sums[0][j / 4][j % 4];
          }
        }
        UNROLLED for (const Target& target : targets) {
          if (row > first_row && target.column >= 0)
            write_out(p, column, bias, target, finished + (side ^ 1) * ROWS * ROW_SUMS, sample, (row - ROWS) * ROW_STRIDE - p.top, first_y, end_y);
        }
      }
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      __syncthreads();
      publish_statistics<IN_CHANNELS, THREADS>(p.epilogue, column, true, blockIdx.x, threadIdx.x, shared_memory(), 0);
    }
  }
};
}  // namespace conv::stem
