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

// The maxima so far, and the taps that held them first. A NaN wins its lane, but if IN_PAIRS leaves the wrong tap.
template <class T, class Tap, int COUNT> struct Pooled {
  static constexpr bool IN_PAIRS = HAS_NAN_EXTREMES && is_16_bit_float<T> && sizeof(Tap) == 1 && COUNT % 4 == 0;
  Vector<T, COUNT> values;
  Vector<Tap, COUNT> taps;

  DEVICE void offer(const Vector<T, COUNT>& lanes, int tap) {
    if constexpr (IN_PAIRS) {
      // Comparisons issue at half rate, so the signs of differences stand in for them, four at once. Adding 0 clears -0.
      auto best = bit_cast<Vector<u32, COUNT / 2>>(values), offered = bit_cast<Vector<u32, COUNT / 2>>(lanes);
      auto winners = bit_cast<Vector<u32, COUNT / 4>>(taps);
      constexpr u32 ONES = same_type<T, half> ? 0x3C003C00 : 0x3F803F80, SIGNS = 0x80008000;
      const auto lead = [&](int i) { return fma_pair<T>(offered[i], ONES | SIGNS, fma_pair<T>(best[i], ONES, 0)); };
      UNROLLED for (int i = 0; i < COUNT / 4; ++i) {
        const u32 beaten = sign_bytes(lead(2 * i), lead(2 * i + 1));
        winners[i] = (winners[i] & ~beaten) | (__byte_perm(tap, 0, 0) & beaten);
      }
      UNROLLED for (int i = 0; i < COUNT / 2; ++i) best[i] = max_pair<T>(best[i], offered[i]);
      values = bit_cast<Vector<T, COUNT>>(best), taps = bit_cast<Vector<Tap, COUNT>>(winners);
    } else {
      const auto best = convert<Compute<T>>(values), offered = convert<Compute<T>>(lanes);
      EACH_LANE if (offered[i] > best[i] || offered[i] != offered[i]) values[i] = lanes[i], taps[i] = tap;
    }
  }
};

// `input(cell)` gives a cell's lanes. A tap in the padding is swapped for the nearest one outside it, which is cheaper
// than masking, and seeing a cell twice changes no winner.
template <class T, class Tap, int COUNT, class Input>
DEVICE Pooled<T, Tap, COUNT> max_pool(const PoolWindow& window, PoolCell at, Input input) {
  const PoolAxis &D = window.d, &H = window.h, &W = window.w;
  const auto visit = [&](int d, int h, int w, auto take) {
    const PoolCell tap{D.clamp_tap(at.d, d), H.clamp_tap(at.h, h), W.clamp_tap(at.w, w)};
    take(input(PoolCell{D.read(at.d, tap.d), H.read(at.h, tap.h), W.read(at.w, tap.w)}), (tap.d * H.kernel + tap.h) * W.kernel + tap.w);
  };
  Pooled<T, Tap, COUNT> best;
  if (D.reads_only_padding(at.d) || H.reads_only_padding(at.h) || W.reads_only_padding(at.w)) {
    EACH_LANE best.values[i] = convert<T>(worst<Compute<T>, true>()), best.taps[i] = 0;
    return best;
  }
  UNROLLED for (int d = 0; d < D.kernel; ++d)
    UNROLLED for (int h = 0; h < H.kernel; ++h)
      UNROLLED for (int w = 0; w < W.kernel; ++w)
        visit(d, h, w, [&](const Vector<T, COUNT>& lanes, int tap) {
          if (d + h + w) return best.offer(lanes, tap);
          best.values = lanes;
          EACH_LANE best.taps[i] = tap;
        });
  const auto maxima = convert<Compute<T>>(best.values);
  bool has_nan = false;
  EACH_LANE has_nan |= best.IN_PAIRS && maxima[i] != maxima[i];
  NOT_UNROLLED for (int at = 0; has_nan && at < D.kernel * H.kernel * W.kernel; ++at)  // of NaNs the last wins
    visit(at / W.kernel / H.kernel, at / W.kernel % H.kernel, at % W.kernel, [&](const Vector<T, COUNT>& lanes, int tap) {
      const auto values = convert<Compute<T>>(lanes);
      EACH_LANE if (values[i] != values[i]) best.taps[i] = tap;
    });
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

// One window that may hold an input cell: its gradient, its winners, and the tap that reads the cell, or else -1.
template <class T, class Tap, int COUNT> struct Claim {
  Held<T, COUNT> gradient;
  Held<Tap, COUNT> winners;
  int tap;

  DEVICE bool has_won(int i) const {
    if constexpr (sizeof(Tap) == 1 && COUNT % 4 == 0)  // four lanes share a comparison, and none is unpacked
      return !((winners.words[i / 4] ^ __byte_perm(tap, 0, 0)) & 0xFFu << i % 4 * 8);
    else return convert<int>(winners)[i] == tap;
  }
  DEVICE void add_to(Vector<Compute<T>, COUNT>& sums) const {
    if (tap < 0) return;
    const auto values = convert<Compute<T>>(gradient);
    EACH_LANE if (has_won(i)) sums[i] += values[i];
  }
};

// Calls `take(number, claim)` for each such window. `gradient(cell)` and `taps(cell)` give an output cell's lanes.
template <class T, class Tap, int COUNT, class Gradient, class Taps, class Take>
DEVICE void for_each_claim(const PoolWindow& window, PoolCell at, Gradient gradient, Taps taps, Take take) {
  int number = 0;
  UNROLLED for (int back_d = 0; back_d < window.d.overlap(); ++back_d)
    UNROLLED for (int back_h = 0; back_h < window.h.overlap(); ++back_h)
      UNROLLED for (int back_w = 0; back_w < window.w.overlap(); ++back_w) {
        const Covering d(window.d, at.d, back_d), h(window.h, at.h, back_h), w(window.w, at.w, back_w);
        const bool valid = d.valid && h.valid && w.valid;
        const PoolCell cell = valid ? PoolCell{d.output, h.output, w.output} : PoolCell{};
        const int tap = valid ? (d.tap * window.h.kernel + h.tap) * window.w.kernel + w.tap : -1;
        take(number++, Claim<T, Tap, COUNT>{gradient(cell), taps(cell), tap});
      }
}

// A few windows' claims are held as they were loaded, so that fetching them waits for nothing.
template <class T, class Tap, int COUNT, int WINDOWS> struct HeldPoolGrad {
  Claim<T, Tap, COUNT> claims[WINDOWS];

  template <class Gradient, class Taps> static DEVICE HeldPoolGrad fetch(const PoolWindow& window, PoolCell at, Gradient gradient, Taps taps) {
    HeldPoolGrad held;
    for_each_claim<T, Tap, COUNT>(window, at, gradient, taps, [&](int number, const auto& claim) { held.claims[number] = claim; });
    return held;
  }
  DEVICE Vector<Compute<T>, COUNT> sums() const {
    Vector<Compute<T>, COUNT> found = {};
    UNROLLED for (const auto& claim : claims) claim.add_to(found);
    return found;
  }
};

// Many are added up as they come.
template <class T, class Tap, int COUNT> struct SummedPoolGrad {
  Vector<Compute<T>, COUNT> found;

  template <class Gradient, class Taps> static DEVICE SummedPoolGrad fetch(const PoolWindow& window, PoolCell at, Gradient gradient, Taps taps) {
    SummedPoolGrad summed = {};
    for_each_claim<T, Tap, COUNT>(window, at, gradient, taps, [&](int, const auto& claim) { claim.add_to(summed.found); });
    return summed;
  }
  DEVICE Vector<Compute<T>, COUNT> sums() const { return found; }
};
