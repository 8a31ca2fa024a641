// Rung 4: rung 3's tiles and MMAs, with the loads running ahead of them.
//
//   Pipeline    STAGES K tiles in shared memory. cp.async fills the others while the warps multiply one.
#include "rung3_mma.cuh"

namespace tutorial {

struct CpAsync {
  static constexpr int THREADS = 4 * WARP, MIN_BLOCKS = 2, STAGES = 2;
  struct SharedStorage { KTile stages[STAGES]; };
  using Params = ForwardParams;

  static DEVICE void run(const Params& p) {
    auto& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    const int first_pixel = blockIdx.x * TILE_PIXELS;
    const Loader loader(p, first_pixel);
    const auto copy = [](bfloat16* target, const bfloat16* source, bool inside) {
      cp_async<16>(shared_address(target), source, inside);
    };
    const auto start_loading = [&](int tap) {
      if (tap < TAPS) loader.load(shared.stages[tap % STAGES], tap, copy);
      cp_async_commit();  // even an empty group, since the wait counts groups
    };

    WarpTile warp_tile;
    UNROLLED for (int tap = 0; tap < STAGES - 1; ++tap) start_loading(tap);
    NOT_UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      cp_async_wait<STAGES - 2>();  // this thread's part of the tap has landed
      __syncthreads();              // so has everyone's, and nobody still reads the tap before
      start_loading(tap + STAGES - 1);
      warp_tile.multiply(shared.stages[tap % STAGES]);
    }
    __syncthreads();
    warp_tile.store(p, shared.stages[0].pixels[0], first_pixel);
  }
};
}  // namespace tutorial
