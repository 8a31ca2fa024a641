// TMA's im2col mode walks a batch of images as one long row of points, and a load brings a box: one chunk (128 bytes)
// of the channels, for each of so many points in a row.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace conv {

constexpr int IM2COL_TAPS = 64, IM2COL_PHASES = 64;

// Along each axis, innermost first, point j is position first + j * step.
template <int RANK> struct Im2colSource {
  TensorMap map;
  int first[RANK], step[RANK], box_points;
};

// An axis whose taps share a box has a few more points than the result has positions. Their results are dropped.
template <int RANK> struct PointGrid {
  FastDivmod sizes[RANK];

  // Where the box that starts at `point` begins, as (channel, positions..., sample). The channel is left to the caller.
  DEVICE void locate(int (&at)[RANK + 2], int point, const Im2colSource<RANK>& source) const {
    UNROLLED for (int a = 0; a < RANK; ++a) at[1 + a] = source.first[a] + sizes[a].divmod(point) * source.step[a];
    at[RANK + 1] = point;
  }
};
}  // namespace conv
