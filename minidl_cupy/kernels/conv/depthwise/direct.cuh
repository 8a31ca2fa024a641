// Any convolution whose groups have one input channel each: 3 axes, any filter, stride, dilation, multiplier and type.
//
//   GEMM view   None: each channel is a convolution of its own, on CUDA cores.
//   Tile        A thread takes WIDTH output channels of COLUMNS pixels in one row. It loads a stretch of a source row
//               once for TAPS taps of a filter row. The pixels are spaced so that, with any dilation, they share it.
//   Pipeline    None. A row's loads are in flight together, and the reuse between rows is left to L1.
//   Bound by    instruction issue.
#pragma once
#include <kernels/conv/depthwise/thread_map.cuh>

namespace conv::depthwise {

constexpr int DIRECT_THREADS = 256;

// The taps that join some positions of the result to the source, and a position that the first of them meets there.
struct TapRange { int tap, count, source; };

// Output p and tap r meet input p * stride - before + r * dilation.
struct DirectAxis {
  FastDivmod input, output, stride, dilation;
  int taps, before;
  // Along an input position's range, the tap grows by `tap_step` and the output falls by `output_step`.
  FastDivmod tap_step;
  int output_step;

  // Of outputs from `first` to `last`. The source is that of `first`.
  DEVICE TapRange taps_of_outputs(int first, int last) const {
    const int origin = first * stride.value - before, last_origin = last * stride.value - before;
    const int tap = last_origin < 0 ? dilation.divide(-last_origin - 1) + 1 : 0;
    const int end = origin < input.value ? min(dilation.divide(input.value - 1 - origin) + 1, taps) : 0;
    return {tap, end - tap, origin + tap * dilation.value};
  }

  // Of inputs of one phase, from `first` to `last`. The source is that of `last`.
  DEVICE TapRange taps_of_inputs(int first, int last) const {
    const int padded = last + before, excess = first + before - (output.value - 1) * stride.value;
    const int last_tap = min(dilation.divide(padded), taps - 1);
    int tap = excess > 0 ? dilation.divide(excess - 1) + 1 : 0;
    while (tap <= last_tap) {
      int source = padded - tap * dilation.value;
      const int remainder = stride.divmod(source);
      if (remainder == 0) return {tap, tap_step.divide(last_tap - tap) + 1, source};
      tap += dilation.value == 1 ? remainder : 1;
    }
    return {};
  }
};

// Each row of the result, over all samples and outer axes, is cut into `across` tiles of pixels that lie `spacing` apart.
struct RowTiling {
  FastDivmod across, spacing;
  int tiles;

  // Returns the tile's first column, and leaves its row in `tile`.
  template <int COLUMNS> DEVICE int first_column(int& tile) const {
    int block = across.divmod(tile);
    const int phase = spacing.divmod(block);
    return block * spacing.value * COLUMNS + phase;
  }
};

// A thread's shape. Its pixel i and tap t meet pixel i * DOWN + t of the stretch. With a channel multiplier, SHARE
// adjacent output channels have one input channel.
template <int WIDTH_, int SHARE_, int COLUMNS_, int TAPS_, int DOWN_> struct DirectShape {
  static constexpr int WIDTH = WIDTH_, SHARE = SHARE_, COLUMNS = COLUMNS_, TAPS = TAPS_, DOWN = DOWN_;
  static constexpr int STRETCH = (COLUMNS - 1) * DOWN + TAPS;
};

// Up to COUNT pixels at the same columns of one row after another. Those outside the row read as zero.
template <int COUNT> struct Stretch {
  u32 inside = 0;
  i64 first, step;  // in elements

  DEVICE Stretch(int column, int column_step, int count, int width, int channels)
      : first(i64(column) * channels), step(i64(column_step) * channels) {
    UNROLLED for (int i = 0; i < COUNT; ++i) inside |= u32(i < count && u32(column) + u32(i) * column_step < u32(width)) << i;
  }

  template <class T, int WIDTH> DEVICE void read(Vector<T, WIDTH> (&pixels)[COUNT], const T* row) const {
    row += first;
    UNROLLED for (int i = 0; i < COUNT; ++i, row += step) {
      pixels[i] = {};
      if (inside >> i & 1) pixels[i] = load_vector<WIDTH>(row);
    }
  }
};

// Widens a pixel, and repeats each channel for the outputs that share it.
template <int WIDTH, class T, int LOADED> DEVICE Vector<Compute<T>, WIDTH> spread(const Vector<T, LOADED>& pixel) {
  const auto wide = convert<Compute<T>>(pixel);
  Vector<Compute<T>, WIDTH> values;
  UNROLLED for (int i = 0; i < WIDTH; ++i) values[i] = wide[i / (WIDTH / LOADED)];
  return values;
}

// If STAGED, the block's filters fit in shared memory. Dgrad walks its pixels and the source from right to left.
template <class T, class Shape, bool DGRAD, bool STAGED, class Epilogue> struct DirectFpropDgrad {
  static constexpr int THREADS = DIRECT_THREADS, MIN_BLOCKS = 2;
  static constexpr int WIDTH = Shape::WIDTH, SHARE = Shape::SHARE, COLUMNS = Shape::COLUMNS, TAPS = Shape::TAPS;
  static constexpr int LOADED = DGRAD ? WIDTH : WIDTH / SHARE, STORED = DGRAD ? WIDTH / SHARE : WIDTH;
  using Number = Compute<T>;
  using Numbers = Vector<Number, WIDTH>;
  static_assert(STAGED || WIDTH == 1);

  struct Params {
    const T *source, *weight;
    DirectAxis axes[3];
    // Dgrad sums the output channels of an input channel in `rounds` vectors. Fprop has one round.
    FastDivmod multiplier, taps, rounds;
    int source_channels;
    RowTiling tiling;
    ThreadMap threads;
    Epilogue epilogue;
  };

  static DEVICE int first_filter(const Params& p, int channel) { return DGRAD ? channel * p.multiplier.value : channel; }

  // Lays the filters out as [round][tap][thread][WIDTH].
  static DEVICE void stage_filters(const Params& p, const Thread<STORED>& me) {
    const T* weight = p.weight + first_filter(p, me.first_channel) * p.taps.value;
    for (int index = threadIdx.x; index < first_filter(p, me.block_channels) * p.taps.value; index += blockDim.x) {
      int filter = index;
      const int tap = p.taps.divmod(filter);
      int thread = filter / WIDTH;
      const int row = p.rounds.divmod(thread) * p.taps.value + tap;
      const int place = (row * p.threads.columns.value + thread) * WIDTH + filter % WIDTH;
      reinterpret_cast<Number*>(shared_memory())[place] = convert<Number>(weight[index]);
    }
    __syncthreads();
  }

  static DEVICE Numbers filter_at(const Params& p, const Thread<STORED>& me, int tap) {
    if constexpr (STAGED) return reinterpret_cast<const Numbers*>(shared_memory())[tap * p.threads.columns.value + me.column];
    else return {convert<Number>(p.weight[first_filter(p, me.channel) * p.taps.value + tap])};
  }

  static DEVICE void add_tile(Numbers (&accumulators)[COLUMNS], const Params& p, const Thread<STORED>& me, int row, int column) {
    TapRange ranges[3];
    int tap_steps[3], source_steps[3], first_tap = 0, first_row = 0, tap_pitch = 1, row_pitch = 1;
    UNROLLED for (int i = 2; i >= 0; --i) {
      const DirectAxis& axis = p.axes[i];
      const int first = i == 2 ? column : (DGRAD ? axis.input : axis.output).divmod(row);
      const int last = i == 2 ? first + (COLUMNS - 1) * p.tiling.spacing.value : first;
      ranges[i] = DGRAD ? axis.taps_of_inputs(first, last) : axis.taps_of_outputs(first, last);
      if (ranges[i].count <= 0) return;
      first_tap += ranges[i].tap * tap_pitch;
      tap_steps[i] = (DGRAD ? axis.tap_step.value : 1) * tap_pitch;
      source_steps[i] = (DGRAD ? -axis.output_step : axis.dilation.value) * row_pitch;
      tap_pitch *= axis.taps;
      if (i < 2) first_row += ranges[i].source * row_pitch, row_pitch *= (DGRAD ? axis.output : axis.input).value;
    }
    first_row += row * row_pitch;
    const int width = (DGRAD ? p.axes[2].output : p.axes[2].input).value;
    const T* source = p.source + (DGRAD ? first_filter(p, me.channel) : p.multiplier.divide(me.channel));
    NOT_UNROLLED for (int x = 0; x < ranges[2].count; x += TAPS) {
      const int taps = min(ranges[2].count - x, int(TAPS)), count = Shape::STRETCH - TAPS + taps;
      const Stretch<Shape::STRETCH> stretch(ranges[2].source + x * source_steps[2], source_steps[2], count, width, p.source_channels);
      NOT_UNROLLED for (int round = 0; round < (DGRAD ? p.rounds.value : 1); ++round) {
        NOT_UNROLLED for (int z = 0; z < ranges[0].count; ++z) {
          NOT_UNROLLED for (int y = 0; y < ranges[1].count; ++y) {
            const int source_pixel = (first_row + z * source_steps[0] + y * source_steps[1]) * width;
            const int tap = round * p.taps.value + first_tap + z * tap_steps[0] + y * tap_steps[1] + x * tap_steps[2];
            Vector<T, LOADED> pixels[Shape::STRETCH];
            stretch.read(pixels, source + i64(source_pixel) * p.source_channels + round * WIDTH);
            add_row(accumulators, pixels, taps, [&](int t) { return filter_at(p, me, tap + t * tap_steps[2]); });
          }
        }
      }
    }
  }

  template <class Filter>
  static DEVICE void add_row(Numbers (&accumulators)[COLUMNS], const Vector<T, LOADED> (&pixels)[Shape::STRETCH], int taps, Filter filter) {
    Numbers values[Shape::STRETCH];
    UNROLLED for (int i = 0; i < Shape::STRETCH; ++i) values[i] = spread<WIDTH>(pixels[i]);
    UNROLLED for (int t = 0; t < TAPS; ++t) {
      if (t > 0 && t >= taps) break;
      const Numbers weights = filter(t);
      UNROLLED for (int i = 0; i < COLUMNS; ++i) multiply_add(accumulators[i], values[i * Shape::DOWN + t], weights);
    }
  }

  static DEVICE void run(const Params& p) {
    const Thread<STORED> me(p.threads);
    const auto bias = me.template bias<Number>(p.epilogue);
    if constexpr (STAGED) stage_filters(p, me);
    typename Epilogue::template Fragment<STORED> fragment(p.epilogue, me.active ? me.channel : 0);
    const int width = (DGRAD ? p.axes[2].input : p.axes[2].output).value;
    for (u32 tile = me.first_tile(); me.active && tile < p.tiling.tiles; tile += me.tile_step()) {
      int row = tile;
      const int column = p.tiling.template first_column<COLUMNS>(row);
      Numbers accumulators[COLUMNS] = {};
      add_tile(accumulators, p, me, row, column);
      const auto pixel_of = [&](int i) {
        const int own = column + (DGRAD ? COLUMNS - 1 - i : i) * p.tiling.spacing.value;
        return own < width ? row * width + own : -1;
      };
      store_rows<COLUMNS>(p.epilogue, fragment, pixel_of, [&](int i) {
        auto totals = bias;
        UNROLLED for (int j = 0; j < WIDTH; ++j) totals[j / (WIDTH / STORED)] += accumulators[i][j];
        return convert<T>(totals);
      });
    }
    me.publish(p.epilogue, fragment);
  }
};

// Block (x, y, z) takes split y of the output's tiles. Each z is a patch of the filter, of ROWS x TAPS taps.
template <class T, class Shape, int ROWS> struct DirectWgrad {
  static constexpr int THREADS = DIRECT_THREADS, MIN_BLOCKS = 2;
  static constexpr int WIDTH = Shape::WIDTH, COLUMNS = Shape::COLUMNS, TAPS = Shape::TAPS;
  using Number = Compute<T>;
  using Numbers = Vector<Number, WIDTH>;

  struct Params {
    const T *input, *gradient;
    Number* workspace;
    DirectAxis axes[3];
    FastDivmod multiplier, patches_across, patches_down;
    int patches, taps, in_channels;
    RowTiling tiling;
    ThreadMap threads;
  };

  struct Tap { int z, y, x; };

  static DEVICE void add_tile(Numbers (&accumulators)[ROWS * TAPS], const Params& p, Tap tap, int channel, int row) {
    const DirectAxis &z = p.axes[0], &y = p.axes[1], &x = p.axes[2];
    const auto source_of = [](const DirectAxis& axis, int output, int tap) {
      return output * axis.stride.value - axis.before + tap * axis.dilation.value;
    };
    const int column = p.tiling.template first_column<COLUMNS>(row);
    const T* gradient = p.gradient + i64(row * x.output.value) * p.threads.channels + channel;
    const int output_y = y.output.divmod(row), source_z = source_of(z, z.output.divmod(row), tap.z);
    if (u32(source_z) >= u32(z.input.value)) return;
    const Stretch<COLUMNS> own(column, p.tiling.spacing.value, COLUMNS, x.output.value, p.threads.channels);
    Vector<T, WIDTH> gradients[COLUMNS];
    own.read(gradients, gradient);
    const int count = Shape::STRETCH - TAPS + min(x.taps - tap.x, int(TAPS));
    const Stretch<Shape::STRETCH> stretch(source_of(x, column, tap.x), x.dilation.value, count, x.input.value, p.in_channels);
    UNROLLED for (int r = 0; r < ROWS; ++r) {
      if (tap.y + r >= y.taps) break;
      const int source_y = source_of(y, output_y, tap.y + r);
      if (u32(source_y) >= u32(y.input.value)) continue;
      const int source_pixel = ((row * z.input.value + source_z) * y.input.value + source_y) * x.input.value;
      Vector<T, WIDTH / Shape::SHARE> pixels[Shape::STRETCH];
      stretch.read(pixels, p.input + i64(source_pixel) * p.in_channels + p.multiplier.divide(channel));
      Numbers values[Shape::STRETCH];
      UNROLLED for (int i = 0; i < Shape::STRETCH; ++i) values[i] = spread<WIDTH>(pixels[i]);
      UNROLLED for (int i = 0; i < COLUMNS; ++i) {
        if (!(own.inside >> i & 1)) break;  // a gradient of zero would make NaN of a NaN that no output reads
        const Numbers factor = convert<Number>(gradients[i]);
        UNROLLED for (int t = 0; t < TAPS; ++t) multiply_add(accumulators[r * TAPS + t], values[i * Shape::DOWN + t], factor);
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Thread<WIDTH> me(p.threads);
    for (int patch = blockIdx.z; patch < p.patches; patch += gridDim.z) {
      Tap first = {patch};
      first.x = p.patches_across.divmod(first.z) * TAPS;
      first.y = p.patches_down.divmod(first.z) * ROWS;
      Numbers accumulators[ROWS * TAPS] = {};
      for (u32 tile = me.first_tile(); me.active && tile < p.tiling.tiles; tile += me.tile_step())
        add_tile(accumulators, p, first, me.channel, tile);
      Number* split = p.workspace + (i64(blockIdx.y) * p.threads.channels + me.first_channel) * p.taps;
      me.reduce(accumulators, [&](int element, const Numbers& totals) {
        UNROLLED for (int i = 0; i < WIDTH; ++i) {
          const int channel = (element + i) / (ROWS * TAPS), tap = (element + i) % (ROWS * TAPS);
          const int y = first.y + tap / TAPS, x = first.x + tap % TAPS, height = p.axes[1].taps, width = p.axes[2].taps;
          if (y < height && x < width) split[channel * p.taps + (first.z * height + y) * width + x] = totals[i];
        }
      });
      __syncthreads();
    }
  }
};
}  // namespace conv::depthwise
