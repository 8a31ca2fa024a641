// A kernel that multiplies by zeros of its own turns a NaN or infinity into NaN in results that do not depend on it. So a
// warp watches the results that it puts in shared memory, and sums those that are NaN again.
#pragma once
#include <kernels/conv/strips/drain.cuh>

namespace conv::strips {

// GROUP is a group's channels, on both sides.
template <class T, class Row, class Window, int GROUP> struct Repair {
  u32 largest = 0;

  DEVICE u32 watched(u32 pair) { return largest = max_pair<T>(largest, pair), pair; }

  // One result from the definition. It stops at a NaN, and starts in the middle of the filter, which padding reaches last.
  template <class Pass, class Place> static DEVICE float exact_result(const Pass& p, const Place& at, int result_row, int channel) {
    constexpr u32 TAPS = Window::TAPS;
    const Placed& source = p.stack.source;
    const int first = channel / GROUP * GROUP;
    float sum = p.epilogue.has_bias() ? p.epilogue.bias(channel) : 0;
    NOT_UNROLLED for (u32 count = 0; count < TAPS * GROUP && sum == sum; ++count) {
      const u32 tap = (count / GROUP + TAPS / 2) % TAPS, row = tap / Window::S, other = first + count % GROUP;
      const u32 z = at.z + row / Window::R - source.front, y = result_row + row % Window::R - source.top, x = at.x + tap % Window::S - source.left;
      const i64 met = ((at.sample * source.depth + z) * source.height + y) * source.width + x;
      const T value = z < source.depth && y < source.height && x < source.width ? p.source[met * source.channels + other] : T{};
      const u32 element = Window::DGRAD ? (other * TAPS + TAPS - 1 - tap) * GROUP + channel - first : (channel * TAPS + tap) * GROUP + other - first;
      sum += widen(value) * widen(p.weight[element]);
    }
    return sum;
  }

  // The warp has written COLUMNS x CHANNELS results to `row`, which `drain` will take next.
  template <int COLUMNS, int CHANNELS, class Drain> DEVICE void run(const Drain& drain, char* row, int first_column, int first_channel) const {
    const Vector<float, 2> both = convert<float>(bit_cast<Vector<T, 2>>(largest));
    if (__builtin_expect(!any_in_warp(both[0] != both[0] || both[1] != both[1]), true)) return;
    __syncwarp();
    const Stack& stack = drain.p.stack;
    NOT_UNROLLED for (u32 index = lane_index(); index < COLUMNS * CHANNELS; index += WARP) {
      const int column = first_column + index / CHANNELS, own = first_channel + index % CHANNELS, channel = blockIdx.x * Row::CHANNELS + own;
      T* const value = reinterpret_cast<T*>(row + Row::offset(column, first_channel)) + index % CHANNELS;
      const auto at = drain.cursor.place(column);
      const bool exists = at.sample < stack.samples && at.x < stack.result.width && column < stack.result.columns && channel < stack.result.channels;
      if (exists && drain.cursor.row < stack.result.height && widen(*value) != widen(*value))
        *value = convert<T>(exact_result(drain.p, at, drain.cursor.row, channel));
    }
  }
};
}  // namespace conv::strips
