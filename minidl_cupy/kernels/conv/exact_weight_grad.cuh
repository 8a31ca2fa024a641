// Sums cells of a weight gradient again, straight from the definition.
//
// A tile that overhangs the output multiplies real inputs by gradients of zero, so a NaN or infinity in the input can
// make NaN of taps that never read it. A result that is not NaN has met no such product. So only NaN cells come here.
// Their sum stops at its first NaN, and it visits the pixels in a scattered order, which soon finds any large patch.
#pragma once
#include <kernels/kit/common.cuh>

// Stands in a kernel's Params where no tile overhangs.
struct NoRepair {};

template <class T> struct ExactWeightGrad {
  struct Axis { Divisor output, kernel; int input, stride, before, dilation; };

  const T *input, *gradient;
  Axis axes[3];  // innermost first
  Divisor group_in_channels, group_out_channels;
  int in_channels, out_channels, pixels;
  // A step takes adjacent pixels, one for each of the threads that share a cell. The next is `hop` pixels on,
  // modulo `span`, which is the pixels rounded up to whole steps.
  int steps, span, hop;
};

// One thread's share of WIDTH adjacent cells.
template <class T, int WIDTH> struct ExactSum {
  static constexpr int STEPS_AT_ONCE = 32;
  struct Cell { int in_channel, out_channel, reach[3]; };

  const ExactWeightGrad<T>& p;
  Cell cells[WIDTH];
  u32 next_pixel;
  int steps_left;
  Vector<float, WIDTH> sums = {};

  DEVICE ExactSum(const ExactWeightGrad<T>& p, int first_cell, int sharer) : p(p), next_pixel(sharer), steps_left(p.steps) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      int index = first_cell + i;
      const int channel = p.group_in_channels.peel(index);
#pragma unroll
      for (int a = 0; a < 3; ++a) cells[i].reach[a] = p.axes[a].kernel.peel(index) * p.axes[a].dilation - p.axes[a].before;
      cells[i].in_channel = p.group_out_channels.divide(index) * p.group_in_channels.value + channel, cells[i].out_channel = index;
    }
  }

  DEVICE void add_pixel(Vector<float, WIDTH>& to, int pixel) const {
    const T* gradients = p.gradient + i64(pixel) * p.out_channels;
    int sample = pixel;
    u32 origin[3];
#pragma unroll
    for (int a = 0; a < 3; ++a) origin[a] = u32(p.axes[a].output.peel(sample)) * p.axes[a].stride;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      u32 source = sample;
      bool inside = true;
#pragma unroll
      for (int a = 2; a >= 0; --a) {
        const u32 position = origin[a] + cells[i].reach[a];
        inside &= position < u32(p.axes[a].input), source = source * p.axes[a].input + position;
      }
      const T value = inside ? p.input[i64(source) * p.in_channels + cells[i].in_channel] : T{};
      to[i] += convert<float>(value) * convert<float>(gradients[cells[i].out_channel]);
    }
  }

  // Adds the next few steps.
  DEVICE void advance() {
    Vector<float, WIDTH> part = {};
#pragma unroll 1
    for (int count = min(steps_left, int(STEPS_AT_ONCE)); count > 0; --count, --steps_left) {
      if (next_pixel < p.pixels) add_pixel(part, next_pixel);
      if ((next_pixel += p.hop) >= p.span) next_pixel -= p.span;
    }
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[i] += part[i];
  }
};

// A bit for each value that is NaN.
template <int WIDTH> DEVICE u32 nan_bits(const Vector<float, WIDTH>& values) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) bits |= u32(values[i] != values[i]) << i;
  return bits;
}

template <class T, int WIDTH> DEVICE void store_where(u32 bits, T* target, const Vector<float, WIDTH>& values) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    if (bits >> i & 1) target[i] = convert<T>(values[i]);
}
