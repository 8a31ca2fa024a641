// The layer that every rung computes: a 3x3 filter with stride 1 and padding 1, in bfloat16, channels last.
//
//   x[pixel][in channel]     w[out channel][tap][in channel]     y[pixel][out channel]
//
// Pixels are counted along a row, then down the image, then through the batch.
// Tap 3 r + s is the filter's row r and column s.
#include <kernels/kit/common.cuh>

namespace tutorial {

constexpr int IN_CHANNELS = 64, OUT_CHANNELS = 64, TAPS = 9;
constexpr int VECTOR = 8;  // the elements in 16 bytes, which is the most that a thread moves at once

struct Position { int column, row, sample; };

struct Images {
  FastDivmod width, height;  // a division by one of these is a multiplication
  int pixels;                // in the whole batch

  DEVICE Position locate(int pixel) const {
    const int column = width.divmod(pixel), row = height.divmod(pixel);
    return {column, row, pixel};
  }

  // The pixel of x that a pixel of y reads through a tap. It is -1 in the padding, and past the end of the batch.
  DEVICE int source(int pixel, int tap) const {
    const Position at = locate(pixel);
    const int down = tap / 3 - 1, right = tap % 3 - 1;
    const bool inside = (pixel < pixels) & (u32(at.row + down) < height.value) & (u32(at.column + right) < width.value);
    return inside ? pixel + down * width.value + right : -1;
  }
};

DEVICE int filter_index(int out_channel, int tap, int in_channel) {
  return (out_channel * TAPS + tap) * IN_CHANNELS + in_channel;
}

struct ForwardParams {
  const bfloat16 *x, *w;
  bfloat16* y;
  Images images;
};
}  // namespace tutorial
