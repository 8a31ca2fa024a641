// Rung 6: halo reuse. One box of x serves all nine taps, and the filter is loaded once.
//
//   GEMM view   As in rung 5, but N counts points: the pixels, and a column and a row of padding for each image.
//   Pipeline    Two stages, each with the box of a whole tile.
#include "rung5_tma_wgmma.cuh"

namespace tutorial {

// The last tap reads two rows and two points further on than the first. A box has room for that much more.
constexpr int MAX_HALO = 128;

struct Points {
  Images padded;  // one wider and one taller than the real ones

  DEVICE int count() const { return padded.pixels; }
  // How many points on from tap 0 a tap reads.
  DEVICE int shift(int tap) const { return tap / 3 * padded.width.value + tap % 3; }

  // In y the padding comes after the pixels. There, and past the end, this is -1.
  DEVICE int output_pixel(int point) const {
    const Position at = padded.locate(point);
    const int width = padded.width.value - 1, height = padded.height.value - 1;
    const bool inside = (point < count()) & (at.row < height) & (at.column < width);
    return inside ? (at.sample * height + at.row) * width + at.column : -1;
  }

  // Loads the map's box of points from `first` on. `corner` is the row and column of an image's first point.
  DEVICE void load(u32 target, const TensorMap& map, u32 barrier, int first, int corner) const {
    const Position at = padded.locate(first);
    const int start[] = {0, at.column + corner, at.row + corner, at.sample};
    const u16 no_offset[2] = {};
    tma_load_im2col(target, map, barrier, start, no_offset);
  }
};

struct Halo {
  static constexpr int CONSUMER_WARPS = 4, THREADS = (CONSUMER_WARPS + 1) * WARP, MIN_BLOCKS = 1, STAGES = 2;
  struct Box { char points[TILE_PIXELS + MAX_HALO][ROW_BYTES]; };
  struct SharedStorage {
    Box stages[STAGES];
    char filter[TAPS][OUT_CHANNELS][ROW_BYTES], staged[TILE_PIXELS][ROW_BYTES];
    StageBarriers barriers[STAGES];
    u64 filter_full;
  };
  struct Params {
    TensorMap x, w;
    bfloat16* y;
    Points points;
    int box_bytes;
  };

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    const u32 filter = base + OFFSET_OF(SharedStorage, filter);
    const u32 filter_full = base + OFFSET_OF(SharedStorage, filter_full);
    const int warp = warp_index();
    const StageLayout layout{int(OFFSET_OF(SharedStorage, stages)), sizeof(Box), STAGES};
    TmaPipeline pipeline{layout, base, base + OFFSET_OF(SharedStorage, barriers)};
    pipeline.init<THREADS / WARP>(warp, CONSUMER_WARPS);
    if (threadIdx.x == 0) mbarrier_init(filter_full, 1);
    finish_prologue();
    if (warp == CONSUMER_WARPS) produce(p, pipeline, filter, filter_full);
    else consume(p, pipeline, filter, filter_full);
  }

  static DEVICE void produce(const Params& p, TmaPipeline& pipeline, u32 filter, u32 filter_full) {
    if (elect_one()) {
      mbarrier_arrive_expect_tx(filter_full, TAPS * FilterTile::BYTES);
      UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
        const int filter_column[] = {tap * IN_CHANNELS, 0};
        tma_load(filter + tap * FilterTile::BYTES, p.w, filter_full, filter_column);
      }
    }
    for (int first = blockIdx.x * TILE_PIXELS; first < p.points.count(); first += gridDim.x * TILE_PIXELS)
      pipeline.produce(p.box_bytes, [&](u32 stage, u32 full) { p.points.load(stage, p.x, full, first, -1); });
  }

  static DEVICE void consume(const Params& p, TmaPipeline& pipeline, u32 filter, u32 filter_full) {
    auto& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    mbarrier_wait(filter_full, 0);
    for (int first = blockIdx.x * TILE_PIXELS; first < p.points.count(); first += gridDim.x * TILE_PIXELS) {
      WarpgroupTile tile;
      pipeline.consumer_wait();
      wgmma_fence();
      UNROLLED for (int tap = 0; tap < TAPS; ++tap)  // halo reuse is the second address
        tile.multiply(filter + tap * FilterTile::BYTES, pipeline.data() + p.points.shift(tap) * ROW_BYTES);
      wgmma_commit();
      wgmma_wait<0>();
      pipeline.consumer_release(pipeline.empty_barrier());
      pipeline.advance();
      tile.store(p.y, shared.staged[0], [&](int row) { return p.points.output_pixel(first + row); });
    }
  }
};
}  // namespace tutorial
