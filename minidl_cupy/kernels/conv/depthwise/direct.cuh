// Any convolution whose groups have one input channel each: 3 axes, any filter, stride, dilation, multiplier and type.
//
// There is no GEMM. A thread takes WIDTH channels of one pixel at a time, and leaves the reuse of pixels to L1.
// With a channel multiplier WIDTH is 1. Bound: instruction issue.
#pragma once
#include <kernels/conv/depthwise/team.cuh>

namespace conv::depthwise {

// The taps that join one result cell to the source, and the source cell that the first of them meets.
struct TapRun { int tap, count, source; };

// Output p and tap r meet input p * stride - before + r * dilation.
struct DirectAxis {
  FastDivmod input, output, stride, dilation;
  int taps, before;
  // Along an input cell's run, the tap grows by `period` and the output falls by `fall`.
  FastDivmod period;
  int fall;

  DEVICE TapRun run_of_output(int cell) const {
    const int origin = cell * stride.value - before;
    const int first = origin < 0 ? dilation.divide(-origin - 1) + 1 : 0;
    const int end = origin < input.value ? min(dilation.divide(input.value - 1 - origin) + 1, taps) : 0;
    return {first, end - first, origin + first * dilation.value};
  }

  DEVICE TapRun run_of_input(int cell) const {
    const int padded = cell + before, excess = padded - (output.value - 1) * stride.value;
    const int last = min(dilation.divide(padded), taps - 1);
    int tap = excess > 0 ? dilation.divide(excess - 1) + 1 : 0;
    while (tap <= last) {
      int source = padded - tap * dilation.value;
      const int remainder = stride.divmod(source);
      if (remainder == 0) return {tap, period.divide(last - tap) + 1, source};
      tap += dilation.value == 1 ? remainder : 1;
    }
    return {};
  }
};

// The forward pass, or if TRANSPOSED the input gradient. If STAGED, the slab's filters fit in shared memory.
template <class T, int WIDTH, bool TRANSPOSED, bool STAGED, class Epilogue> struct DirectConv {
  static constexpr int THREADS = 256, MIN_BLOCKS = 2;
  using Sum = Compute<T>;
  using Sums = Vector<Sum, WIDTH>;
  static_assert(STAGED || WIDTH == 1);

  struct Params {
    const T *source, *weight;
    DirectAxis axes[3];
    FastDivmod multiplier, taps;
    int source_channels, pixels;
    Team team;
    Epilogue epilogue;
  };

  // How many filters go into one result channel.
  static DEVICE int filters_per_channel(const Params& p) { return TRANSPOSED ? p.multiplier.value : 1; }

  // Lays the filters out as [filter of the channel][tap][channel].
  static DEVICE void stage_filters(const Params& p, const Member<WIDTH>& me) {
    const int cells = filters_per_channel(p) * p.taps.value;
    for (int cell = threadIdx.x; cell < me.slab_size * cells; cell += blockDim.x) {
      const int channel = TRANSPOSED ? p.multiplier.divide(p.taps.divide(cell)) : p.taps.divide(cell);
      reinterpret_cast<T*>(shared_memory())[(cell - channel * cells) * me.slab_size + channel] = p.weight[me.slab_begin * cells + cell];
    }
    __syncthreads();
  }

  static DEVICE void add_pixel(Sums& sum, const Params& p, const Member<WIDTH>& me, int pixel) {
    TapRun runs[3];
    int tap_steps[3], source_steps[3], first_tap = 0, first_source = 0, tap_pitch = 1, source_pitch = 1;
    UNROLLED for (int i = 2; i >= 0; --i) {
      const DirectAxis& axis = p.axes[i];
      runs[i] = TRANSPOSED ? axis.run_of_input(axis.input.divmod(pixel)) : axis.run_of_output(axis.output.divmod(pixel));
      if (runs[i].count <= 0) return;
      first_tap += runs[i].tap * tap_pitch;
      first_source += runs[i].source * source_pitch;
      tap_steps[i] = (TRANSPOSED ? axis.period.value : 1) * tap_pitch;
      source_steps[i] = (TRANSPOSED ? -axis.fall : axis.dilation.value) * source_pitch;
      tap_pitch *= axis.taps;
      source_pitch *= TRANSPOSED ? axis.output.value : axis.input.value;
    }
    first_source += pixel * source_pitch;
    const T* source = p.source + (TRANSPOSED ? me.channel * p.multiplier.value : p.multiplier.divide(me.channel));
    const T* weight = STAGED ? reinterpret_cast<const T*>(shared_memory()) + me.column * WIDTH
                             : p.weight + me.channel * filters_per_channel(p) * p.taps.value;
    const int weight_pitch = STAGED ? me.slab_size : 1;
    NOT_UNROLLED for (int filter = 0; filter < filters_per_channel(p); ++filter, first_tap += p.taps.value, ++source) {
      NOT_UNROLLED for (int z = 0; z < runs[0].count; ++z) {
        NOT_UNROLLED for (int y = 0; y < runs[1].count; ++y) {
          const int row_tap = first_tap + z * tap_steps[0] + y * tap_steps[1];
          const int row_source = first_source + z * source_steps[0] + y * source_steps[1];
          add_row(sum, source + i64(row_source) * p.source_channels, i64(source_steps[2]) * p.source_channels,
                  weight + row_tap * weight_pitch, tap_steps[2] * weight_pitch, runs[2].count);
        }
      }
    }
  }

  static DEVICE void add_row(Sums& sum, const T* source, i64 source_step, const T* weight, int weight_step, int count) {
    constexpr int IN_FLIGHT = 4;
    NOT_UNROLLED for (; count > 0; count -= IN_FLIGHT) {
      Vector<T, WIDTH> values[IN_FLIGHT];
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i, source += source_step) {
        if (i < count) values[i] = load_vector<WIDTH>(source);
      }
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i, weight += weight_step) {
        if (i < count) multiply_add(sum, convert<Sum>(values[i]), convert<Sum>(load_vector<WIDTH>(weight)));
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Member<WIDTH> me(p.team);
    const Sums bias = me.template bias<Sum>(p.epilogue);
    if constexpr (STAGED) stage_filters(p, me);
    typename Epilogue::template Fragment<WIDTH> results(p.epilogue, me.active ? me.channel : 0);
    for (u32 pixel = me.first_item(); me.active && pixel < p.pixels; pixel += me.item_step()) {
      const auto fetched = results.fetch(p.epilogue, pixel);
      Sums sum = bias;
      add_pixel(sum, p, me, pixel);
      results.store(p.epilogue, pixel, convert<T>(sum), fetched);
    }
    me.publish(p.epilogue, results);
  }
};

// Block (x, y, z) sums split y of the output pixels for TAPS taps at a time, from z * TAPS on.
template <class T, int WIDTH, int TAPS> struct DirectWeightGrad {
  static constexpr int THREADS = 256, MIN_BLOCKS = 2;
  using Sum = Compute<T>;
  using Sums = Vector<Sum, WIDTH>;

  struct Params {
    const T *input, *gradient;
    Sum* partials;
    DirectAxis axes[3];
    FastDivmod multiplier;
    int taps, in_channels, pixels;
    Team team;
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

  static DEVICE void add_pixel(Sums (&sums)[TAPS], const Params& p, const Reach* reaches, int channel, int pixel) {
    const Vector<T, WIDTH> gradient = load_vector<WIDTH>(p.gradient + i64(pixel) * p.team.channels + channel);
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
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) multiply_add(sums[tap], convert<Sum>(values[tap]), convert<Sum>(gradient));
  }

  static DEVICE void run(const Params& p) {
    const Member<WIDTH> me(p.team);
    Reach* reaches = reinterpret_cast<Reach*>(shared_memory());
    for (int first = blockIdx.z * TAPS; first < p.taps; first += gridDim.z * TAPS) {
      if (threadIdx.x < TAPS) reaches[threadIdx.x] = reach_of(p, first + threadIdx.x);
      __syncthreads();
      Sums sums[TAPS] = {};
      for (u32 pixel = me.first_item(); me.active && pixel < p.pixels; pixel += me.item_step()) add_pixel(sums, p, reaches, me.channel, pixel);
      __syncthreads();
      Sum* partial = p.partials + (i64(blockIdx.y) * p.team.channels + me.slab_begin) * p.taps + first;
      me.add_up(sums, [&](int first_cell, const Sums& totals) {
        UNROLLED for (int i = 0; i < WIDTH; ++i) {
          const int channel = (first_cell + i) / TAPS, tap = (first_cell + i) % TAPS;
          if (first + tap < p.taps) partial[channel * p.taps + tap] = totals[i];
        }
      });
      __syncthreads();
    }
  }
};
}  // namespace conv::depthwise
