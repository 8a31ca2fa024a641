// Computes elements of a weight gradient again, straight from the definition.
//
// A tile that overhangs the output multiplies real inputs by gradients of zero, so a NaN or infinity in the input can
// make NaN of taps that never read it. A result that is not NaN has met no such product, so only NaNs come here. Their
// sum stops at its first NaN, and it visits the pixels in a scattered order, which soon finds any large patch.
#pragma once
#include <kernels/kit/split_k.cuh>

namespace conv {

template <class T> struct ExactWeightGrad {
  struct Axis { FastDivmod output, kernel; int input, stride, before, dilation; };

  const T *input, *gradient;
  Axis axes[3];  // innermost first
  FastDivmod group_in_channels, group_out_channels;
  int in_channels, out_channels, pixels;
  // A step takes adjacent pixels, one for each of the threads that share an element. The next is `hop` pixels on,
  // modulo `span`, which is the pixels rounded up to whole steps.
  int steps, span, hop;

  // One thread's share of WIDTH adjacent elements.
  template <int WIDTH> struct Sum {
    static constexpr int STEPS_AT_ONCE = 32;
    struct Element { int in_channel, out_channel, reach[3]; };

    const ExactWeightGrad& p;
    Element elements[WIDTH];
    u32 next_pixel;
    int steps_left;
    Vector<float, WIDTH> totals = {};

    DEVICE Sum(const ExactWeightGrad& p, int first_element, int sharer) : p(p), next_pixel(sharer), steps_left(p.steps) {
      UNROLLED for (int i = 0; i < WIDTH; ++i) {
        int index = first_element + i;
        const int channel = p.group_in_channels.divmod(index);
        UNROLLED for (int a = 0; a < 3; ++a)
          elements[i].reach[a] = p.axes[a].kernel.divmod(index) * p.axes[a].dilation - p.axes[a].before;
        elements[i].in_channel = p.group_out_channels.divide(index) * p.group_in_channels.value + channel;
        elements[i].out_channel = index;
      }
    }

    DEVICE void add_pixel(Vector<float, WIDTH>& to, int pixel) const {
      const T* gradients = p.gradient + i64(pixel) * p.out_channels;
      int sample = pixel;
      u32 origin[3];
      UNROLLED for (int a = 0; a < 3; ++a) origin[a] = u32(p.axes[a].output.divmod(sample)) * p.axes[a].stride;
      UNROLLED for (int i = 0; i < WIDTH; ++i) {
        u32 source = sample;
        bool inside = true;
        UNROLLED for (int a = 2; a >= 0; --a) {
          const u32 position = origin[a] + elements[i].reach[a];
          inside &= position < u32(p.axes[a].input), source = source * p.axes[a].input + position;
        }
        const T value = inside ? p.input[i64(source) * p.in_channels + elements[i].in_channel] : T{};
        to[i] += convert<float>(value) * convert<float>(gradients[elements[i].out_channel]);
      }
    }

    // Adds the next few steps.
    DEVICE void advance() {
      Vector<float, WIDTH> part = {};
      NOT_UNROLLED for (int count = min(steps_left, int(STEPS_AT_ONCE)); count > 0; --count, --steps_left) {
        if (next_pixel < p.pixels) add_pixel(part, next_pixel);
        if ((next_pixel += p.hop) >= p.span) next_pixel -= p.span;
      }
      UNROLLED for (int i = 0; i < WIDTH; ++i) totals[i] += part[i];
    }
  };
};
}  // namespace conv
