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
#include <conv/stem/operands.cuh>
#include <epilogue.cuh>

template <int CHANNELS, int HEIGHT, int WIDTH, int VERTICAL_STRIDE, int HORIZONTAL_STRIDE> struct FilterShape {
  static constexpr int IN_CHANNELS = CHANNELS, COLUMNS = WIDTH, ROW_STRIDE = VERTICAL_STRIDE, COLUMN_STRIDE = HORIZONTAL_STRIDE;
  static constexpr int DEPTH = (HEIGHT + ROW_STRIDE - 1) / ROW_STRIDE, TAPS = (WIDTH + COLUMN_STRIDE - 1) / COLUMN_STRIDE;
  static constexpr int CELLS = HEIGHT * WIDTH * CHANNELS, LAYER_CELLS = ROW_STRIDE * WIDTH * CHANNELS;
};

// K is STEPS multiplications long. UNIT is the alignment of a pixel of the gradient.
template <class T, class Filter, int UNIT, int STEPS, int TILES, int SLICES, int STRIPS, int ROWS, int STAGES, class Epilogue> struct StemInputGrad {
  static constexpr int IN_CHANNELS = Filter::IN_CHANNELS, DEPTH = Filter::DEPTH, TAPS = Filter::TAPS;
  static constexpr int ROW_STRIDE = Filter::ROW_STRIDE, COLUMN_STRIDE = Filter::COLUMN_STRIDE;
  static constexpr int THREADS = SLICES * STRIPS * WARP, MIN_BLOCKS = 1;
  static constexpr int PER_WORD = 4 / sizeof(T), PIXELS = 16 * STRIPS;
  static constexpr int PITCH = 32 * STEPS + 16, STAGE_BYTES = ROWS * PIXELS * PITCH;
  // Finished sums lie as [row][N][pixel], padded so that neither writes nor reads crowd a bank.
  static constexpr int SUM_PITCH = PIXELS + 12, ROW_SUMS = 8 * TILES * SLICES * SUM_PITCH;
  static constexpr int PIXELS_AT_ONCE = THREADS / IN_CHANNELS;  // in writing out, where a thread keeps to one channel
  using Column = typename Epilogue::template Column<1>;
  using Weights = u32[DEPTH][TILES][STEPS][2];
  using Sums = float[DEPTH][TILES][4];

  struct Params {
    const T *gradient, *weight;
    int height, width, out_height, out_width, out_channels;
    int top, left;
    // Rows are counted in vertical strides of the padded input. A sample has bands x segments tiles.
    int tiles, first_row, end_row, band_rows;
    Divisor bands, segments, segment_width;
    Epilogue epilogue;
  };

  // One input element in each stride of rows.
  struct alignas(16) Target {
    int first_sum;
    u32 taps;  // a bit for each that exists
    int phase, column;
  };

  static DEVICE void load_weights(Weights& weights, const Params& p, int first_n) {
    const int own_n = first_n + lane_index() / 4, own_channel = lane_index() % 4 * PER_WORD;
    const T* own = p.weight + own_channel * Filter::CELLS + own_n;
#pragma unroll
    for (int i = 0; i < DEPTH * TILES; ++i) {
      const int n = 8 * (i % TILES), layer_start = i / TILES * Filter::LAYER_CELLS;
      const int channels = own_n + n < min(Filter::LAYER_CELLS + 0, Filter::CELLS - layer_start) ? p.out_channels - own_channel : 0;
      const auto element = [&](int channel) { return element_bits(own + channel * Filter::CELLS + layer_start + n, channel < channels); };
#pragma unroll
      for (int half = 0; half < 2 * STEPS; ++half)
        weights[i / TILES][i % TILES][half / 2][half % 2] = PER_WORD == 2 ? element(8 * half) | element(8 * half + 1) << 16 : round_to_tf32(element(4 * half));
    }
  }

  // Takes in one row of the gradient, which finishes sums[0]. `last_layer_cells` is counted from this lane's first n.
  static DEVICE void multiply(Sums& sums, const Weights& weights, u32 pixels, int last_layer_cells) {
#pragma unroll
    for (int i = 0; i < DEPTH * TILES * 4; ++i) {
      const int layer = i / (TILES * 4), tile = i / 4 % TILES;
      sums[layer][tile][i % 4] = layer + 1 < DEPTH ? sums[layer + 1][tile][i % 4] : 0.0f;
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 gradients[4];
      load_matrices<false>(gradients, pixels + 32 * step);
      for (u32& word : gradients) word = as_operand<T>(word);
#pragma unroll
      for (int i = 0; i < DEPTH * TILES; ++i) {
        const u32(&pair)[2] = weights[i / TILES][i % TILES][step];
        mma<T>(sums[i / TILES][i % TILES], gradients, pair[0], pair[1]);
      }
    }
    // The last layer may reach past the filter's end. Its zero weights there would spread a NaN.
#pragma unroll
    for (int i = 0; i < TILES * 4; ++i)
      if (Filter::CELLS % Filter::LAYER_CELLS && i / 4 * 8 + i % 2 >= last_layer_cells) sums[DEPTH - 1][i / 4][i % 4] = 0.0f;
  }

  // Each thread lists the targets that it alone will read.
  static DEVICE void list_targets(Target* targets, int count, const Params& p, int first_column, int first_pixel) {
#pragma unroll 1
    for (int item = threadIdx.x; item < count; item += PIXELS_AT_ONCE * IN_CHANNELS) {
      int phase = item / IN_CHANNELS;
      const int column = first_column + p.segment_width.peel(phase);
      const int pixel = u32(column + p.left) / COLUMN_STRIDE, first_tap = u32(column + p.left) % COLUMN_STRIDE;
      u32 taps = 0;
#pragma unroll
      for (int i = 0; i < TAPS; ++i) taps |= u32(first_tap + i * COLUMN_STRIDE < Filter::COLUMNS && u32(pixel - i) < u32(p.out_width)) << i;
      const int n = (phase * Filter::COLUMNS + first_tap) * IN_CHANNELS + item % IN_CHANNELS;
      targets[item] = {n * SUM_PITCH + pixel - first_pixel, taps, phase, column};
    }
  }

  // Writes those of the ROWS strides of rows from `row` on that lie in [first_row, end_row).
  static DEVICE void write_out(const Params& p, Column& column, float bias, const Target* targets, int count, const float* finished,
                               int sample, int row, int first_row, int end_row) {
    constexpr int TAP_STEP = COLUMN_STRIDE * IN_CHANNELS * SUM_PITCH - 1;
    const int first_y = max(first_row * ROW_STRIDE - p.top, 0), end_y = min(end_row * ROW_STRIDE - p.top, p.height);
#pragma unroll 1
    for (int item = threadIdx.x; item < count; item += PIXELS_AT_ONCE * IN_CHANNELS) {
      const Target target = targets[item];
      if (target.column >= p.width) continue;
      const int y = row * ROW_STRIDE - p.top + target.phase;
      const auto pixel_of = [&](int i) {
        const bool inside = u32(y + i * ROW_STRIDE - first_y) < u32(end_y - first_y);
        return inside ? int((u32(sample) * p.height + y + i * ROW_STRIDE) * p.width + target.column) : -1;
      };
      Vector<float, 1> totals[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        totals[i][0] = bias;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          if (target.taps >> tap & 1) totals[i][0] += finished[i * ROW_SUMS + target.first_sum + tap * TAP_STEP];
      }
      store_pixels<ROWS>(p.epilogue, column, pixel_of, [&](int i) { return convert<T>(totals[i]); });
    }
  }

  static DEVICE void run(const Params& p) {
    const int lane = lane_index(), warp = warp_index(), strip = warp % STRIPS, first_n = warp / STRIPS * 8 * TILES;
    char* stages = shared_memory();
    float* finished = reinterpret_cast<float*>(stages + STAGES * STAGE_BYTES);  // two groups of rows
    Target* targets = reinterpret_cast<Target*>(finished + 2 * ROWS * ROW_SUMS);
    const int target_count = threadIdx.x < PIXELS_AT_ONCE * IN_CHANNELS ? ROW_STRIDE * p.segment_width.value * IN_CHANNELS : 0;
    const u32 own_pixels = shared_address(stages) + (16 * strip + lane % 16) * PITCH + lane / 16 * 16;
    const int own_n = first_n + 2 * (lane % 4), last_layer_cells = Filter::CELLS - (DEPTH - 1) * Filter::LAYER_CELLS - own_n;
    float* own_sums = finished + own_n * SUM_PITCH + 16 * strip + lane / 4;
    Column column(p.epilogue, threadIdx.x % IN_CHANNELS);
    const float bias = p.epilogue.has_bias() ? p.epilogue.bias(threadIdx.x % IN_CHANNELS) : 0.0f;
    const int pixel_bytes = p.out_channels * sizeof(T);
    Weights weights;

    for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
      int sample = index;
      const int first_column = p.segments.peel(sample) * p.segment_width.value;
      const int first_row = p.first_row + p.bands.peel(sample) * p.band_rows, end_row = min(first_row + p.band_rows, p.end_row);
      const int first_pixel = max((first_column + p.left) / COLUMN_STRIDE - (TAPS - 1), 0);
      const int start_row = max(first_row - (DEPTH - 1), 0), end_of_gradient = min(end_row, p.out_height);

      const i64 row_elements = i64(p.out_width) * p.out_channels;
      const T* next_row = p.gradient + (i64(sample) * p.out_height + start_row) * row_elements + i64(first_pixel) * p.out_channels;
      const auto fetch = [&](int row, int stage) {
        if (row < end_row) {
#pragma unroll
          for (int i = 0; i < ROWS; ++i, next_row += row_elements) {
            const PixelRun run{next_row, row + i < end_of_gradient ? p.out_width - first_pixel : 0, pixel_bytes, pixel_bytes};
            copy_pixels<UNIT, 32 * STEPS, PITCH, THREADS>(stages + stage * STAGE_BYTES + i * PIXELS * PITCH, run, PIXELS);
          }
        }
        commit_copies();
      };
#pragma unroll 1
      for (int stage = 0; stage < STAGES - 1; ++stage) fetch(start_row + stage * ROWS, stage);
      if (index == blockIdx.x) load_weights(weights, p, first_n);
      list_targets(targets, target_count, p, first_column, first_pixel);

      Sums sums = {};
#pragma unroll 1
      for (int row = start_row, stage = 0, side = 0; row < end_row + ROWS; row += ROWS, stage = stage == STAGES - 1 ? 0 : stage + 1, side ^= 1) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(row + (STAGES - 1) * ROWS, stage ? stage - 1 : STAGES - 1);
        if (row < end_row) {
#pragma unroll
          for (int i = 0; i < ROWS; ++i) {
            multiply(sums, weights, own_pixels + stage * STAGE_BYTES + i * PIXELS * PITCH, last_layer_cells);
#pragma unroll
            for (int j = 0; j < TILES * 4; ++j) own_sums[(side * ROWS + i) * ROW_SUMS + (j / 4 * 8 + j % 2) * SUM_PITCH + j / 2 % 2 * 8] = sums[0][j / 4][j % 4];
          }
        }
        if (row > first_row) write_out(p, column, bias, targets, target_count, finished + (side ^ 1) * ROWS * ROW_SUMS, sample, row - ROWS, first_row, end_row);
      }
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      __syncthreads();
      publish_statistics<IN_CHANNELS, THREADS>(p.epilogue, column, true, blockIdx.x, threadIdx.x, shared_memory(), 0);
    }
  }
};
