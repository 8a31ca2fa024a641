// The orders that the columns of a weight gradient's split-K workspace may have. The result is always channels-last.
#pragma once
#include <kernels/kit/split_k.cuh>

namespace conv {

struct ChannelsLast {
  int taps, channels;
  DEVICE int column(int tap, int channel) const { return tap * channels + channel; }
  DEVICE i64 source_of(i64 element) const { return element; }
};
struct SpatialLast {
  int taps, channels;
  DEVICE int column(int tap, int channel) const { return channel * taps + tap; }
  DEVICE i64 source_of(i64 element) const {
    const int within_row = element % (taps * channels);
    return element - within_row + column(within_row / channels, within_row % channels);
  }
};
}  // namespace conv
