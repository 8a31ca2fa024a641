// The block tile of rungs 3 to 6, which is 256 pixels by all the output channels, as it lies in shared memory.
#include <kernels/kit/tiles.cuh>
#include "layer.cuh"

namespace tutorial {

constexpr int TILE_PIXELS = 256;

// A row is 64 channels, which is ROW_BYTES. `at(tile, row, channel)` applies the swizzle.
using PixelTile = SwizzledTile<bfloat16, TILE_PIXELS, 64>;
using FilterTile = SwizzledTile<bfloat16, OUT_CHANNELS, IN_CHANNELS>;
struct KTile { char pixels[TILE_PIXELS][ROW_BYTES], filter[OUT_CHANNELS][ROW_BYTES]; };

// When 128 threads copy a tile, eight adjacent ones take a row, and each has a vector in every ROW_STEP-th row.
constexpr int ACROSS = 8, ROW_STEP = WARPGROUP / ACROSS, OWN_PIXELS = TILE_PIXELS / ROW_STEP;
DEVICE int copied_row(int i) { return threadIdx.x / ACROSS + i * ROW_STEP; }
DEVICE int copied_channel() { return threadIdx.x % ACROSS * VECTOR; }

// Copies a finished PixelTile to y. `pixel_of(row)` is -1 for a row that is to be dropped.
template <class PixelOf> DEVICE void copy_out(bfloat16* y, char* tile, PixelOf pixel_of) {
  Vector<bfloat16, VECTOR> values[OWN_PIXELS];
  UNROLLED for (int i = 0; i < OWN_PIXELS; ++i)
    values[i] = load_vector<VECTOR>(PixelTile::at(tile, copied_row(i), copied_channel()));
  UNROLLED for (int i = 0; i < OWN_PIXELS; ++i) {
    const int pixel = pixel_of(copied_row(i));
    if (pixel >= 0) store_vector(y + pixel * OUT_CHANNELS + copied_channel(), values[i]);
  }
}
}  // namespace tutorial
