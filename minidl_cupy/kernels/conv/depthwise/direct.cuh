// Any convolution whose groups have one input channel each: 3 axes, any filter, stride, dilation, multiplier and type.
//
//   GEMM view   None: each channel is a convolution of its own, on CUDA cores.
//   Tile        A thread takes WIDTH channels of one pixel at a time. With a channel multiplier WIDTH is 1.
//   Pipeline    None. A few taps' loads are in flight together, and the reuse of pixels is left to L1.
//   Bound by    instruction issue.
#pragma once
#include <kernels/conv/depthwise/thread_map.cuh>

namespace conv::depthwise {

constexpr int DIRECT_THREADS = 256, WGRAD_TAPS = 9;

// The taps that join one position of the result to the source, and the source's position that the first of them meets.
struct TapRange { int tap, count, source; };

// Output p and tap r meet input p * stride - before + r * dilation.
struct DirectAxis {
  FastDivmod input, output, stride, dilation;
  int taps, before;
  // Along an input position's range, the tap grows by `tap_step` and the output falls by `output_step`.
  FastDivmod tap_step;
  int output_step;

  DEVICE TapRange taps_of_output(int position) const {
    const int origin = position * stride.value - before;
    const int first = origin < 0 ? dilation.divide(-origin - 1) + 1 : 0;
    const int end = origin < input.value ? min(dilation.divide(input.value - 1 - origin) + 1, taps) : 0;
    return {first, end - first, origin + first * dilation.value};
  }

  DEVICE TapRange taps_of_input(int position) const {
    const int padded = position + before, excess = padded - (output.value - 1) * stride.value;
    const int last = min(dilation.divide(padded), taps - 1);
    int tap = excess > 0 ? dilation.divide(excess - 1) + 1 : 0;
    while (tap <= last) {
      int source = padded - tap * dilation.value;
      const int remainder = stride.divmod(source);
      if (remainder == 0) return {tap, tap_step.divide(last - tap) + 1, source};
      tap += dilation.value == 1 ? remainder : 1;
    }
    return {};
  }
};

// If STAGED, the block's filters fit in shared memory.
template <class T, int WIDTH, bool DGRAD, bool STAGED, class Epilogue> struct DirectFpropDgrad {
  static constexpr int THREADS = DIRECT_THREADS, MIN_BLOCKS = 2;
  using Number = Compute<T>;
  using Numbers = Vector<Number, WIDTH>;
  static_assert(STAGED || WIDTH == 1);

  struct Params {
    const T *source, *weight;
    DirectAxis axes[3];
    FastDivmod multiplier, taps;
    int source_channels, pixels;
    ThreadMap threads;
    Epilogue epilogue;
  };

  // How many filters go into one result channel.
  static DEVICE int filters_per_channel(const Params& p) { return DGRAD ? p.multiplier.value : 1; }

  // Lays the filters out as [filter of the channel][tap][channel].
  static DEVICE void stage_filters(const Params& p, const Thread<WIDTH>& me) {
    const int taps = filters_per_channel(p) * p.taps.value;
    for (int index = threadIdx.x; index < me.block_channels * taps; index += blockDim.x) {
      const int channel = DGRAD ? p.multiplier.divide(p.taps.divide(index)) : p.taps.divide(index);
      const T weight = p.weight[me.first_channel * taps + index];
      reinterpret_cast<T*>(shared_memory())[(index - channel * taps) * me.block_channels + channel] = weight;
    }
    __syncthreads();
  }

  static DEVICE void add_pixel(Numbers& accumulator, const Params& p, const Thread<WIDTH>& me, int pixel) {
    TapRange ranges[3];
    int tap_steps[3], source_steps[3], first_tap = 0, first_source = 0, tap_pitch = 1, source_pitch = 1;
    UNROLLED for (int i = 2; i >= 0; --i) {
      const DirectAxis& axis = p.axes[i];
      ranges[i] = DGRAD ? axis.taps_of_input(axis.input.divmod(pixel)) : axis.taps_of_output(axis.output.divmod(pixel));
      if (ranges[i].count <= 0) return;
      first_tap += ranges[i].tap * tap_pitch;
      first_source += ranges[i].source * source_pitch;
      tap_steps[i] = (DGRAD ? axis.tap_step.value : 1) * tap_pitch;
      source_steps[i] = (DGRAD ? -axis.output_step : axis.dilation.value) * source_pitch;
      tap_pitch *= axis.taps;
      source_pitch *= DGRAD ? axis.output.value : axis.input.value;
    }
    first_source += pixel * source_pitch;
    const T* source = p.source + (DGRAD ? me.channel * p.multiplier.value : p.multiplier.divide(me.channel));
    const T* weight = STAGED ? reinterpret_cast<const T*>(shared_memory()) + me.column * WIDTH
                             : p.weight + me.channel * filters_per_channel(p) * p.taps.value;
    const int weight_pitch = STAGED ? me.block_channels : 1;
    NOT_UNROLLED for (int filter = 0; filter < filters_per_channel(p); ++filter, first_tap += p.taps.value, ++source) {
      NOT_UNROLLED for (int z = 0; z < ranges[0].count; ++z) {
        NOT_UNROLLED for (int y = 0; y < ranges[1].count; ++y) {
          const int row_tap = first_tap + z * tap_steps[0] + y * tap_steps[1];
          const int row_source = first_source + z * source_steps[0] + y * source_steps[1];
          add_row(accumulator, source + i64(row_source) * p.source_channels, i64(source_steps[2]) * p.source_channels,
                  weight + row_tap * weight_pitch, tap_steps[2] * weight_pitch, ranges[2].count);
        }
      }
    }
  }

  static DEVICE void add_row(Numbers& accumulator, const T* source, i64 source_step, const T* weight, int weight_step,
                             int count) {
    constexpr int IN_FLIGHT = 4;
    NOT_UNROLLED for (; count > 0; count -= IN_FLIGHT) {
      Vector<T, WIDTH> values[IN_FLIGHT];
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i, source += source_step) {
        if (i < count) values[i] = load_vector<WIDTH>(source);
      }
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i, weight += weight_step) {
        if (i < count) multiply_add(accumulator, convert<Number>(values[i]), convert<Number>(load_vector<WIDTH>(weight)));
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Thread<WIDTH> me(p.threads);
    const Numbers bias = me.template bias<Number>(p.epilogue);
    if constexpr (STAGED) stage_filters(p, me);
    typename Epilogue::template Fragment<WIDTH> fragment(p.epilogue, me.active ? me.channel : 0);
    for (u32 pixel = me.first_tile(); me.active && pixel < p.pixels; pixel += me.tile_step()) {
      const auto fetched = fragment.fetch(p.epilogue, pixel);
      Numbers accumulator = bias;
      add_pixel(accumulator, p, me, pixel);
      fragment.store(p.epilogue, pixel, convert<T>(accumulator), fetched);
    }
    me.publish(p.epilogue, fragment);
  }
};

// Block (x, y, z) takes split y of the output's pixels, for TAPS taps at a time from z * TAPS on.
template <class T, int WIDTH> struct DirectWgrad {
  static constexpr int THREADS = DIRECT_THREADS, MIN_BLOCKS = 2, TAPS = WGRAD_TAPS;
  using Number = Compute<T>;
  using Numbers = Vector<Number, WIDTH>;

  struct Params {
    const T *input, *gradient;
    Number* workspace;
    DirectAxis axes[3];
    FastDivmod multiplier;
    int taps, in_channels, pixels;
    ThreadMap threads;
  };

  // How far a tap reaches from the first: along each axis, and as a flat index.
  struct alignas(16) Reach { int along[3], flat; };

  static DEVICE Reach reach_of(const Params& p, int tap) {
    Reach reach = {};
    UNROLLED for (int i = 2, pitch = 1; i >= 0; pitch *= p.axes[i].input.value, --i) {
      reach.along[i] = tap % p.axes[i].taps * p.axes[i].dilation.value;
      reach.flat += reach.along[i] * pitch;
      tap /= p.axes[i].taps;
    }
    return reach;
  }

  static DEVICE void add_pixel(Numbers (&accumulators)[TAPS], const Params& p, const Reach* reaches, int channel, int pixel) {
    const Vector<T, WIDTH> gradient = load_vector<WIDTH>(p.gradient + i64(pixel) * p.threads.channels + channel);
    u32 origin[3], flat = 0, pitch = 1;
    UNROLLED for (int i = 2; i >= 0; --i) {
      origin[i] = p.axes[i].output.divmod(pixel) * p.axes[i].stride.value - p.axes[i].before;
      flat += origin[i] * pitch;
      pitch *= p.axes[i].input.value;
    }
    flat += pixel * pitch;
    const T* input = p.input + p.multiplier.divide(channel);
    Vector<T, WIDTH> values[TAPS] = {};
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      const Reach reach = reaches[tap];
      bool inside = true;
      UNROLLED for (int i = 0; i < 3; ++i) inside &= origin[i] + reach.along[i] < u32(p.axes[i].input.value);
      if (inside) values[tap] = load_vector<WIDTH>(input + i64(flat + reach.flat) * p.in_channels);
    }
    UNROLLED for (int tap = 0; tap < TAPS; ++tap)
      multiply_add(accumulators[tap], convert<Number>(values[tap]), convert<Number>(gradient));
  }

  static DEVICE void run(const Params& p) {
    const Thread<WIDTH> me(p.threads);
    Reach* reaches = reinterpret_cast<Reach*>(shared_memory());
    for (int first = blockIdx.z * TAPS; first < p.taps; first += gridDim.z * TAPS) {
      if (threadIdx.x < TAPS) reaches[threadIdx.x] = reach_of(p, first + threadIdx.x);
      __syncthreads();
      Numbers accumulators[TAPS] = {};
      for (u32 pixel = me.first_tile(); me.active && pixel < p.pixels; pixel += me.tile_step())
        add_pixel(accumulators, p, reaches, me.channel, pixel);
      __syncthreads();
      Number* split = p.workspace + (i64(blockIdx.y) * p.threads.channels + me.first_channel) * p.taps + first;
      me.reduce(accumulators, [&](int element, const Numbers& totals) {
        UNROLLED for (int i = 0; i < WIDTH; ++i) {
          const int channel = (element + i) / TAPS, tap = (element + i) % TAPS;
          if (first + tap < p.taps) split[channel * p.taps + tap] = totals[i];
        }
      });
      __syncthreads();
    }
  }
};
}  // namespace conv::depthwise
