// Max pooling and its gradient, for COUNT channels of one cell. Small windows arrive as constants, so that the loops
// unroll. Every load is unconditional, from a clamped cell, so that a whole window's loads are in flight at once.
#pragma once
#include <fused/elements.cuh>

// Output p and tap r read input p * stride - before + r * dilation.
struct PoolAxis {
  int kernel, stride, dilation, before, input, output;

  DEVICE int read(int position, int tap) const { return position * stride - before + tap * dilation; }
  DEVICE int first_tap(int position) const { return ceil_div(max(-read(position, 0), 0), dilation); }
  // How many windows can hold one input cell.
  DEVICE int overlap() const { return (kernel - 1) * dilation / stride + 1; }
};

struct PoolWindow { PoolAxis d, h, w; };
struct PoolCell { int d, h, w; };

template <class T, int COUNT> struct Pooled {
  Vector<T, COUNT> values;
  Vector<int, COUNT> taps;
};

// `input(cell)` gives a cell's lanes.
template <class T, int COUNT, class Input> DEVICE Pooled<T, COUNT> max_pool(const PoolWindow& window, PoolCell at, Input input) {
  const PoolAxis &D = window.d, &H = window.h, &W = window.w;
  Pooled<T, COUNT> best;
  const int first = (D.first_tap(at.d) * H.kernel + H.first_tap(at.h)) * W.kernel + W.first_tap(at.w);
  EACH_LANE best.values[i] = worst<T, true>(), best.taps[i] = first;
#pragma unroll
  for (int d = 0; d < D.kernel; ++d)
#pragma unroll
    for (int h = 0; h < H.kernel; ++h)
#pragma unroll
      for (int w = 0; w < W.kernel; ++w) {
        const PoolCell cell{D.read(at.d, d), H.read(at.h, h), W.read(at.w, w)};
        const bool inside = u32(cell.d) < u32(D.input) && u32(cell.h) < u32(H.input) && u32(cell.w) < u32(W.input);
        const Vector<T, COUNT> values = input(inside ? cell : PoolCell{});
        EACH_LANE if (inside & (values[i] > best.values[i] | values[i] != values[i])) {
          best.values[i] = values[i], best.taps[i] = (d * H.kernel + h) * W.kernel + w;
        }
      }
  return best;
}

// The `back`-th last window along one axis that may hold an input cell, and the tap that would read the cell.
struct Covering {
  int output, tap;
  bool valid;

  DEVICE Covering(const PoolAxis& axis, int input, int back) {
    const u32 padded = input + axis.before, distance = padded % axis.stride + back * axis.stride;
    output = padded / axis.stride - back, tap = distance / axis.dilation;
    valid = u32(output) < u32(axis.output) && tap < axis.kernel && distance % axis.dilation == 0;
  }
};

// `gradient(cell)` and `taps(cell)` give an output cell's lanes.
template <class T, int COUNT, class Gradient, class Taps>
DEVICE Vector<T, COUNT> max_pool_grad(const PoolWindow& window, PoolCell at, Gradient gradient, Taps taps) {
  Vector<T, COUNT> sums = {};
#pragma unroll
  for (int back_d = 0; back_d < window.d.overlap(); ++back_d)
#pragma unroll
    for (int back_h = 0; back_h < window.h.overlap(); ++back_h)
#pragma unroll
      for (int back_w = 0; back_w < window.w.overlap(); ++back_w) {
        const Covering d(window.d, at.d, back_d), h(window.h, at.h, back_h), w(window.w, at.w, back_w);
        const bool valid = d.valid && h.valid && w.valid;
        const PoolCell cell = valid ? PoolCell{d.output, h.output, w.output} : PoolCell{};
        const int tap = valid ? (d.tap * window.h.kernel + h.tap) * window.w.kernel + w.tap : -1;
        const auto values = convert<T>(gradient(cell));
        const auto winners = taps(cell);
        EACH_LANE if (winners[i] == tap) sums[i] += values[i];
      }
  return sums;
}
