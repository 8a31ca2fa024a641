// `Resample`, for COUNT lanes of one output cell. It is bound by memory: neighbouring cells find their shared taps in L1.
#pragma once
#include <compiler/codegen/elements.cuh>

template <class Index> struct SourceCell { Index d, h, w; };

// One output's column of an axis's two tables. The loads of UNROLL taps are in flight at once.
template <class T, class Index, int UNROLL> struct AxisTaps {
  const i64* index;
  Index index_stride;
  const T* weight;
  Index weight_stride;
  int count;

  template <class Visit> DEVICE void each(Visit visit) const {
    NOT_UNROLLED for (int first = 0; first < count; first += UNROLL)
      UNROLLED for (int step = 0; step < UNROLL; ++step) {
        const int tap = min(first + step, count - 1);
        const T share = weight[tap * weight_stride];
        visit(Index(index[tap * index_stride]), first + step < count ? share : T(0));
      }
  }
};

struct NoAxis {
  template <class Visit> DEVICE void each(Visit visit) const { visit(0, 1); }
};

// `source(cell)` gives a cell's lanes. It is not asked for a tap of weight 0.
template <class T, int COUNT, class Index, class D, class H, class W, class Source>
DEVICE Vector<T, COUNT> resample(const D& depth, const H& height, const W& width, Source source) {
  using Lanes = decltype(source(SourceCell<Index>{}));
  Vector<T, COUNT> sums;
  EACH_LANE sums[i] = -T(0);  // so that one tap of weight 1 keeps the sign of a zero
  depth.each([&](Index d, T plane_weight) {
    height.each([&](Index h, T row_weight) {
      width.each([&](Index w, T cell_weight) {
        const T weight = plane_weight * row_weight * cell_weight;
        Lanes lanes = {};
        if (weight != 0) lanes = source(SourceCell<Index>{d, h, w});
        const auto values = convert<T>(lanes);
        EACH_LANE {
          if constexpr (same_type<T, float>) sums[i] = fmaf(weight, values[i], sums[i]);
          else sums[i] = fma(weight, values[i], sums[i]);
        }
      });
    });
  });
  return sums;
}
