// Rung 5: warp specialization on Hopper. A producer warp issues TMA loads, and a consumer warpgroup issues wgmmas.
//
//   GEMM view   M = output channels, N = pixels, K = taps x input channels. A K tile is one tap.
//   Tile        64 x 256, which is the shape of one wgmma. Blocks are persistent.
//   Pipeline    Four stages, each with a `full` and an `empty` mbarrier.
#include <kernels/kit/pipelines.cuh>
#include "block_tile.cuh"

namespace tutorial {

struct WarpgroupTile {
  WarpgroupAccumulators<OUT_CHANNELS, TILE_PIXELS> accumulators = {};

  // Issues the wgmmas of one tap, given the operands' addresses in shared memory. They run after this has returned.
  DEVICE void multiply(u32 filter, u32 pixels) {
    const u64 a = make_descriptor(filter), b = make_descriptor(pixels);
    UNROLLED for (int k = 0; k < ROW_BYTES; k += K_STEP_BYTES)
      wgmma<bfloat16, false, false>(accumulators[0], advance_descriptor(a, k), advance_descriptor(b, k));
  }

  // The epilogue. The accumulators' rows are channels and y's are pixels, so stmatrix transposes them.
  template <class PixelOf> DEVICE void store(bfloat16* y, char* staged, PixelOf pixel_of) {
    constexpr int BARRIER = 1;  // __syncthreads would wait for the producer too
    const int matrix = lane_index() / 8, channel = wgmma_warp_row() + matrix % 2 * 8;
    pin(accumulators);                       // the compiler must not read them before the last wgmma_wait
    named_barrier_sync(BARRIER, WARPGROUP);  // the tile before has been copied out
    UNROLLED for (int n = 0; n < TILE_PIXELS; n += 16) {
      const float* own = accumulators[0] + n / 2;  // this lane's eight, of the warp's 16 channels by 16 pixels
      u32 matrices[4];
      UNROLLED for (int i = 0; i < 4; ++i) matrices[i] = pack<bfloat16>(own[2 * i], own[2 * i + 1]);
      const int row = n + matrix / 2 * 8 + lane_index() % 8;
      stmatrix<true>(shared_address(staged) + PixelTile::offset(row, channel), matrices);
    }
    named_barrier_sync(BARRIER, WARPGROUP);
    copy_out(y, staged, pixel_of);
  }
};

struct TmaWgmma {
  static constexpr int CONSUMER_WARPS = 4, THREADS = (CONSUMER_WARPS + 1) * WARP, MIN_BLOCKS = 1, STAGES = 4;
  struct SharedStorage {
    KTile stages[STAGES];
    char staged[TILE_PIXELS][ROW_BYTES];
    StageBarriers barriers[STAGES];
  };
  struct Params {
    TensorMap x, w;
    bfloat16* y;
    Images images;
  };

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    const int warp = warp_index();
    const StageLayout layout{int(OFFSET_OF(SharedStorage, stages)), sizeof(KTile), STAGES};
    TmaPipeline pipeline{layout, base, base + OFFSET_OF(SharedStorage, barriers)};
    pipeline.init<THREADS / WARP>(warp, CONSUMER_WARPS);
    finish_prologue();
    if (warp == CONSUMER_WARPS) produce(p, pipeline);
    else consume(p, pipeline);
  }

  static DEVICE void produce(const Params& p, TmaPipeline& pipeline) {
    for (int first = blockIdx.x * TILE_PIXELS; first < p.images.pixels; first += gridDim.x * TILE_PIXELS) {
      const Position at = p.images.locate(first);
      NOT_UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
        // Waits for the stage to be empty, tells its `full` barrier how many bytes to expect, and has one lane load.
        pipeline.produce(sizeof(KTile), [&](u32 stage, u32 full) {
          const int window[] = {0, at.column - 1, at.row - 1, at.sample}, filter_column[] = {tap * IN_CHANNELS, 0};
          const u16 offset[] = {u16(tap % 3), u16(tap / 3)};
          tma_load_im2col(stage + OFFSET_OF(KTile, pixels), p.x, full, window, offset);
          tma_load(stage + OFFSET_OF(KTile, filter), p.w, full, filter_column);
        });
      }
    }
  }

  static DEVICE void consume(const Params& p, TmaPipeline& pipeline) {
    auto& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    for (int first = blockIdx.x * TILE_PIXELS; first < p.images.pixels; first += gridDim.x * TILE_PIXELS) {
      WarpgroupTile tile;
      NOT_UNROLLED for (int tap = 0; tap < TAPS; ++tap, pipeline.advance()) {
        pipeline.consumer_wait();
        wgmma_fence();
        tile.multiply(pipeline.data() + OFFSET_OF(KTile, filter), pipeline.data() + OFFSET_OF(KTile, pixels));
        wgmma_commit();
        wgmma_wait<0>();
        pipeline.consumer_release(pipeline.empty_barrier());
      }
      tile.store(p.y, shared.staged[0], [&](int row) { return first + row < p.images.pixels ? first + row : -1; });
    }
  }
};
}  // namespace tutorial
