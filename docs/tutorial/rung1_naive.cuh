// Rung 1: the definition, with one thread for each element of y.
#include "layer.cuh"

namespace tutorial {

struct Naive {
  static constexpr int THREADS = 256, MIN_BLOCKS = 1;
  using Params = ForwardParams;

  static DEVICE void run(const Params& p) {
    const int element = blockIdx.x * THREADS + threadIdx.x;
    const int pixel = element / OUT_CHANNELS, out_channel = element % OUT_CHANNELS;
    if (pixel >= p.images.pixels) return;

    float accumulator = 0;
    for (int tap = 0; tap < TAPS; ++tap) {
      const int source = p.images.source(pixel, tap);
      if (source < 0) continue;
      const bfloat16 *x = p.x + source * IN_CHANNELS, *w = p.w + filter_index(out_channel, tap, 0);
      for (int c = 0; c < IN_CHANNELS; ++c) accumulator += convert<float>(x[c]) * convert<float>(w[c]);
    }
    p.y[element] = convert<bfloat16>(accumulator);
  }
};
}  // namespace tutorial
