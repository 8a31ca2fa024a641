// Max pooling and its gradient, for COUNT channels of one cell. Small windows arrive as constants, so that the loops
// unroll. Every load is unconditional, so that a whole window's loads are in flight at once.
#pragma once
#include <compiler/codegen/elements.cuh>

// Output p and tap r read input p * stride - before + r * dilation.
struct PoolAxis {
  int kernel, stride, dilation, before, input, output;

  DEVICE int read(int position, int tap) const { return position * stride - before + tap * dilation; }
  // The nearest tap that reads no padding, if there is one.
  DEVICE int clamp_tap(int position, int tap) const {
    const int start = read(position, 0);
    return max(min(tap, max(input - 1 - start, 0) / dilation), ceil_div(max(-start, 0), dilation));
  }
  DEVICE bool reads_only_padding(int position) const {
    const int first = clamp_tap(position, 0);
    return first >= kernel || read(position, first) >= input;
  }
  // How many windows can hold one input cell.
  DEVICE int overlap() const { return (kernel - 1) * dilation / stride + 1; }
};

struct PoolWindow { PoolAxis d, h, w; };
struct PoolCell { int d, h, w; };

template <class T, int COUNT> struct Pooled {
  Vector<T, COUNT> values;
  Vector<int, COUNT> taps;
};

// `input(cell)` gives a cell's lanes. A tap in the padding is swapped for the nearest one outside it, which is cheaper
// than masking, and seeing a cell twice changes no winner.
template <class T, int COUNT, class Input> DEVICE Pooled<T, COUNT> max_pool(const PoolWindow& window, PoolCell at, Input input) {
  const PoolAxis &D = window.d, &H = window.h, &W = window.w;
  Pooled<T, COUNT> best;
  if (D.reads_only_padding(at.d) || H.reads_only_padding(at.h) || W.reads_only_padding(at.w)) {
    EACH_LANE best.values[i] = worst<T, true>(), best.taps[i] = 0;
    return best;
  }
  UNROLLED for (int d = 0; d < D.kernel; ++d)
    UNROLLED for (int h = 0; h < H.kernel; ++h)
      UNROLLED for (int w = 0; w < W.kernel; ++w) {
        const PoolCell tap{D.clamp_tap(at.d, d), H.clamp_tap(at.h, h), W.clamp_tap(at.w, w)};
        const Vector<T, COUNT> values = input(PoolCell{D.read(at.d, tap.d), H.read(at.h, tap.h), W.read(at.w, tap.w)});
        const bool is_first = d + h + w == 0;
        EACH_LANE {
          if (is_first || values[i] > best.values[i] || values[i] != values[i]) best.taps[i] = (tap.d * H.kernel + tap.h) * W.kernel + tap.w;
          best.values[i] = is_first ? values[i] : op::maximum_(best.values[i], values[i]);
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

// A `tap` of -1 is none.
template <class Tap, int COUNT> DEVICE bool has_won(const PoolWindow& window, const Vector<Tap, COUNT>& winners, int i, int tap) {
  if constexpr (sizeof(Tap) == 1 && COUNT % 4 == 0) {
    if (window.d.kernel * window.h.kernel * window.w.kernel < 256) {  // four lanes share a comparison, and none is unpacked
      const u32 differences = bit_cast<Vector<u32, COUNT / 4>>(winners)[i / 4] ^ __byte_perm(tap, 0, 0);
      return !(differences & 0xFFu << i % 4 * 8);
    }
  }
  return winners[i] == tap;
}

// `gradient(cell)` and `taps(cell)` give an output cell's lanes.
template <class T, int COUNT, class Gradient, class Taps>
DEVICE Vector<T, COUNT> max_pool_grad(const PoolWindow& window, PoolCell at, Gradient gradient, Taps taps) {
  Vector<T, COUNT> sums = {};
  UNROLLED for (int back_d = 0; back_d < window.d.overlap(); ++back_d)
    UNROLLED for (int back_h = 0; back_h < window.h.overlap(); ++back_h)
      UNROLLED for (int back_w = 0; back_w < window.w.overlap(); ++back_w) {
        const Covering d(window.d, at.d, back_d), h(window.h, at.h, back_h), w(window.w, at.w, back_w);
        const bool valid = d.valid && h.valid && w.valid;
        const PoolCell cell = valid ? PoolCell{d.output, h.output, w.output} : PoolCell{};
        const int tap = valid ? (d.tap * window.h.kernel + h.tap) * window.w.kernel + w.tap : -1;
        const auto values = convert<T>(gradient(cell));
        const auto winners = taps(cell);
        EACH_LANE if (has_won(window, winners, i, tap)) sums[i] += values[i];
      }
  return sums;
}
