// The input gradient (dgrad) of a layer with few input channels. A GEMM with N = 3 would idle the tensor cores, so this
// one multiplies each pixel of the output's gradient by the whole filter, once, and adds up the overlaps (col2im).
//
//   GEMM view   M = pixels of one row of the gradient, K = output channels, N = (row phase, filter column, input channel):
//               the filter's elements that reach one vertical stride of the input. The filter is DEPTH such layers.
//   Tile        A persistent block of WARPS_M x WARPS_N warps goes down its tile, a row at a time. A warp has one M
//               fragment, and B's WARP_N columns in registers. Vertical overlaps are added in its DEPTH layers of
//               accumulators, which move up by one with each row. The finished layer goes to shared memory, where each
//               input element adds its TAPS horizontal overlaps.
//   Pipeline    cp.async, in STAGES stages of ROWS rows. While one is multiplied, the results of the one before are stored.
//   Bound by    reading the output's gradient; from 7x7 filters on, also by the tensor cores.
#pragma once
#include <kernels/conv/stem/operands.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::stem {

template <int CHANNELS, int HEIGHT, int WIDTH, int VERTICAL_STRIDE, int HORIZONTAL_STRIDE> struct FilterShape {
  static constexpr int IN_CHANNELS = CHANNELS, COLUMNS = WIDTH, ROW_STRIDE = VERTICAL_STRIDE, COLUMN_STRIDE = HORIZONTAL_STRIDE;
  static constexpr int DEPTH = (HEIGHT + ROW_STRIDE - 1) / ROW_STRIDE, TAPS = (WIDTH + COLUMN_STRIDE - 1) / COLUMN_STRIDE;
  static constexpr int SIZE = HEIGHT * WIDTH * CHANNELS, LAYER_SIZE = ROW_STRIDE * WIDTH * CHANNELS;
};

template <int TILE_M, int TILE_N, int K_STEPS, int ROWS, int STAGES> struct DgradStorage {
  static constexpr int PITCH = PADDED_ROW_BYTES<K_STEPS>, STAGE_BYTES = ROWS * TILE_M * PITCH;
  static constexpr int FINISHED_PITCH = TILE_M + 12, FINISHED_ROW = TILE_N * FINISHED_PITCH;  // 12 spreads it over the banks
  char stages[STAGES * STAGE_BYTES];
  float finished[2 * ROWS * FINISHED_ROW];  // double-buffered, as [row][n][pixel]
};

// ALIGNMENT is that of a pixel of the gradient.
template <class T, class Filter, int ALIGNMENT, int K_STEPS, int WARP_N, int WARPS_N, int WARPS_M, int ROWS, int STAGES,
          int BLOCKS, class Epilogue>
struct Dgrad {
  static constexpr int THREADS = WARPS_M * WARPS_N * WARP, MIN_BLOCKS = BLOCKS;
  static constexpr int TILE_M = MMA_M * WARPS_M, N_FRAGMENTS = WARP_N / MMA_N, PER_WORD = 4 / sizeof(T);
  using SharedStorage = DgradStorage<TILE_M, WARP_N * WARPS_N, K_STEPS, ROWS, STAGES>;
  static constexpr int PITCH = SharedStorage::PITCH, STAGE_BYTES = SharedStorage::STAGE_BYTES;
  static constexpr int FINISHED_PITCH = SharedStorage::FINISHED_PITCH, FINISHED_ROW = SharedStorage::FINISHED_ROW;
  static constexpr int IN_CHANNELS = Filter::IN_CHANNELS, DEPTH = Filter::DEPTH, TAPS = Filter::TAPS;
  static constexpr int ROW_STRIDE = Filter::ROW_STRIDE, COLUMN_STRIDE = Filter::COLUMN_STRIDE;
  // In storing, a thread keeps to one channel of a few of the input's columns, its targets.
  static constexpr int COLUMNS_AT_ONCE = THREADS / IN_CHANNELS;
  static constexpr int TARGETS = (TILE_M * COLUMN_STRIDE + COLUMNS_AT_ONCE - 1) / COLUMNS_AT_ONCE;
  using Fragment = typename Epilogue::template Fragment<1>;
  using Weights = u32[DEPTH][N_FRAGMENTS][K_STEPS][2];
  using Accumulators = float[DEPTH][N_FRAGMENTS][4];

  struct Params {
    const T *gradient, *weight;
    int height, width, out_height, out_width, out_channels;
    int pad_top, pad_left;
    int tiles, first_row, end_row, tile_rows;  // rows are counted in vertical strides of the padded input
    FastDivmod tiles_down, tiles_across;       // of one sample
    int tile_width;                            // in columns of the input
    Epilogue epilogue;
  };

  // Where a tile lies. Its gradient begins `start_row` rows down, and `first_pixel` pixels across.
  struct Place {
    int sample, first_column, first_row, first_pixel, start_row;
    const T* gradient;

    DEVICE Place(const Params& p, int tile) : sample(tile) {
      first_column = p.tiles_across.divmod(sample) * p.tile_width, first_row = p.first_row + p.tiles_down.divmod(sample) * p.tile_rows;
      first_pixel = max((first_column + p.pad_left) / COLUMN_STRIDE - (TAPS - 1), 0), start_row = max(first_row - (DEPTH - 1), 0);
      gradient = p.gradient + ((i64(sample) * p.out_height + start_row) * p.out_width + first_pixel) * p.out_channels;
    }
  };

  struct Target {
    int column;     // or -1
    int first_tap;  // where it lies in a finished row
    u32 taps;       // a bit for each that exists
  };

  static DEVICE void load_weights(Weights& weights, const Params& p, int first_n) {
    const int own_n = first_n + lane_index() / 4, own_channel = lane_index() % 4 * PER_WORD;
    const T* own = p.weight + own_channel * Filter::SIZE + own_n;
    UNROLLED for (int i = 0; i < DEPTH * N_FRAGMENTS; ++i) {
      const int n = MMA_N * (i % N_FRAGMENTS), layer_start = i / N_FRAGMENTS * Filter::LAYER_SIZE;
      const int layer_size = min(Filter::LAYER_SIZE + 0, Filter::SIZE - layer_start);
      const int channels = own_n + n < layer_size ? p.out_channels - own_channel : 0;
      const auto element = [&](int k) { return element_bits(own + k * Filter::SIZE + layer_start + n, k < channels); };
      UNROLLED for (int half = 0; half < 2 * K_STEPS; ++half) {
        const u32 word = PER_WORD == 2 ? element(8 * half) | element(8 * half + 1) << 16 : round_to_tf32(element(4 * half));
        weights[i / N_FRAGMENTS][i % N_FRAGMENTS][half / 2][half % 2] = word;
      }
    }
  }

  // Takes in one row of the gradient, which finishes layer 0. `last_layer_size` is counted from this lane's first n.
  static DEVICE void multiply(Accumulators& accumulators, const Weights& weights, u32 pixels, int last_layer_size) {
    UNROLLED for (int i = 0; i < DEPTH * N_FRAGMENTS * 4; ++i) {
      const int layer = i / (N_FRAGMENTS * 4), n = i / 4 % N_FRAGMENTS;
      accumulators[layer][n][i % 4] = layer + 1 < DEPTH ? accumulators[layer + 1][n][i % 4] : 0.0f;
    }
    UNROLLED for (int k_step = 0; k_step < K_STEPS; ++k_step) {
      u32 a[4];
      ldmatrix<false>(a, pixels + K_STEP_BYTES * k_step);
      for (u32& word : a) word = as_operand<T>(word);
      UNROLLED for (int i = 0; i < DEPTH * N_FRAGMENTS; ++i) {
        const u32(&b)[2] = weights[i / N_FRAGMENTS][i % N_FRAGMENTS][k_step];
        mma<T>(accumulators[i / N_FRAGMENTS][i % N_FRAGMENTS], a, b[0], b[1]);
      }
    }
    // The last layer may reach past the filter's end. Its zero weights there would spread a NaN.
    UNROLLED for (int i = 0; i < N_FRAGMENTS * 4; ++i)
      if (Filter::SIZE % Filter::LAYER_SIZE && accumulator_column(i, 0) >= last_layer_size)
        accumulators[DEPTH - 1][i / 4][i % 4] = 0;
  }

  static DEVICE Target find_target(const Params& p, int index, int first_column, int first_pixel) {
    const int own = threadIdx.x / IN_CHANNELS, within = index * COLUMNS_AT_ONCE + own, column = first_column + within;
    const int pixel = u32(column + p.pad_left) / COLUMN_STRIDE, phase = u32(column + p.pad_left) % COLUMN_STRIDE;
    u32 taps = 0;
    UNROLLED for (int i = 0; i < TAPS; ++i)
      taps |= u32(phase + i * COLUMN_STRIDE < Filter::COLUMNS && u32(pixel - i) < u32(p.out_width)) << i;
    const bool exists = own < COLUMNS_AT_ONCE && within < p.tile_width && column < p.width;
    const int n = phase * IN_CHANNELS + threadIdx.x % IN_CHANNELS;
    return {exists ? column : -1, n * FINISHED_PITCH + pixel - first_pixel, taps};
  }

  // Stores a target's elements in the ROWS * ROW_STRIDE input rows from `y` on, as far as they lie in [first_y, end_y).
  static DEVICE void store(const Params& p, Fragment& fragment, float bias, const Target& target, const float* finished,
                           int sample, int y, int first_y, int end_y) {
    constexpr int COUNT = ROWS * ROW_STRIDE, PHASE_STEP = Filter::COLUMNS * IN_CHANNELS * FINISHED_PITCH;
    constexpr int TAP_STEP = COLUMN_STRIDE * IN_CHANNELS * FINISHED_PITCH - 1;
    Vector<float, 1> totals[COUNT];
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      const float* overlaps = finished + target.first_tap + i / ROW_STRIDE * FINISHED_ROW + i % ROW_STRIDE * PHASE_STEP;
      totals[i][0] = bias;
      UNROLLED for (int tap = 0; tap < TAPS; ++tap)
        if (target.taps >> tap & 1) totals[i][0] += overlaps[tap * TAP_STEP];
    }
    const u32 first = (u32(sample) * p.height + y) * p.width + target.column;
    const auto value_of = [&](int i) { return convert<T>(totals[i]); };
    const auto unchecked = [&](int i) { return (first + i * p.width) & 0x7FFFFFFF; };  // the mask tells the compiler so
    const auto checked = [&](int i) { return y + i >= first_y && y + i < end_y ? int(first + i * p.width) : -1; };
    if (y >= first_y && y + COUNT <= end_y) store_rows<COUNT>(p.epilogue, fragment, unchecked, value_of);
    else store_rows<COUNT>(p.epilogue, fragment, checked, value_of);
  }

  static DEVICE void run(const Params& p) {
    const int lane = lane_index(), warp = warp_index(), warp_m = warp % WARPS_M, first_n = warp / WARPS_M * WARP_N;
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    const int ldmatrix_row = MMA_M * warp_m + lane % 16;
    const u32 own_pixels = shared_address(shared.stages) + ldmatrix_row * PITCH + matrix_half<true>(lane / 8) * 16;
    const int own_n = first_n + accumulator_column(0, lane);
    const int last_layer_size = Filter::SIZE - (DEPTH - 1) * Filter::LAYER_SIZE - own_n;
    float* own_finished = shared.finished + own_n * FINISHED_PITCH + MMA_M * warp_m + lane / 4;
    Place place(p, blockIdx.x);
    grid_dependency_sync_after(u64(place.gradient));
    Fragment fragment(p.epilogue, threadIdx.x % IN_CHANNELS);
    const float bias = p.epilogue.has_bias() ? p.epilogue.bias(threadIdx.x % IN_CHANNELS) : 0.0f;
    const int pixel_bytes = p.out_channels * sizeof(T);
    Weights weights;

    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      if (tile != blockIdx.x) place = Place(p, tile);
      const int sample = place.sample, first_column = place.first_column, first_row = place.first_row, first_pixel = place.first_pixel;
      const int start_row = place.start_row, end_row = min(first_row + p.tile_rows, p.end_row), end_of_gradient = min(end_row, p.out_height);
      const i64 row_elements = i64(p.out_width) * p.out_channels;
      const T* next_row = place.gradient;
      const auto produce = [&](int row, int stage) {
        if (row < end_row) {
          UNROLLED for (int i = 0; i < ROWS; ++i, next_row += row_elements) {
            const int existing = row + i < end_of_gradient ? p.out_width - first_pixel : 0;
            const PixelRange pixels{next_row, existing, pixel_bytes, pixel_bytes};
            char* target = shared.stages + stage * STAGE_BYTES + i * TILE_M * PITCH;
            copy_pixels<ALIGNMENT, K_STEPS * K_STEP_BYTES, PITCH, THREADS>(target, pixels, TILE_M);
          }
        }
        cp_async_commit();
      };
      NOT_UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) produce(start_row + stage * ROWS, stage);
      if (tile == blockIdx.x) load_weights(weights, p, first_n);
      Target targets[TARGETS];
      UNROLLED for (int i = 0; i < TARGETS; ++i) targets[i] = find_target(p, i, first_column, first_pixel);
      const int first_y = max(first_row * ROW_STRIDE - p.pad_top, 0), end_y = min(end_row * ROW_STRIDE - p.pad_top, p.height);

      Accumulators accumulators = {};
      NOT_UNROLLED for (int row = start_row, stage = 0, side = 0; row < end_row + ROWS;
                        row += ROWS, stage = stage == STAGES - 1 ? 0 : stage + 1, side ^= 1) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        produce(row + (STAGES - 1) * ROWS, stage ? stage - 1 : STAGES - 1);
        if (row < end_row) {
          UNROLLED for (int i = 0; i < ROWS; ++i) {
            multiply(accumulators, weights, own_pixels + stage * STAGE_BYTES + i * TILE_M * PITCH, last_layer_size);
            UNROLLED for (int j = 0; j < N_FRAGMENTS * 4; ++j) {
              const int n = accumulator_column(j, 0), m = accumulator_row(j, 0);
              own_finished[(side * ROWS + i) * FINISHED_ROW + n * FINISHED_PITCH + m] = accumulators[0][j / 4][j % 4];
            }
          }
        }
        UNROLLED for (const Target& target : targets) {
          if (row > first_row && target.column >= 0) {
            const float* finished = shared.finished + (side ^ 1) * ROWS * FINISHED_ROW;
            store(p, fragment, bias, target, finished, sample, (row - ROWS) * ROW_STRIDE - p.pad_top, first_y, end_y);
          }
        }
      }
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      __syncthreads();
      publish_statistics<IN_CHANNELS, THREADS>(p.epilogue, fragment, true, blockIdx.x, threadIdx.x, shared_memory(), 0);
    }
  }
};
}  // namespace conv::stem
