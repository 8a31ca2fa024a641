// Rung 7: the weight gradient, by split-K.
//
//   GEMM view   M = output channels, N = taps x input channels, K = rung 6's points. Both operands are transposed.
//   Tile        All of dw, over one split of K. Each of three warpgroups has a row of the filter: 64 x 192.
//   Pipeline    Four stages, each with 128 points of dy, and the same of x with their halo.
#include "rung6_halo.cuh"

namespace tutorial {

constexpr int WEIGHTS = OUT_CHANNELS * TAPS * IN_CHANNELS;

// Block `split` writes workspace[split], a float32 partial in the shape of dw.
struct PartialWeightGrad {
  static constexpr int CONSUMER_WARPS = 12, THREADS = (CONSUMER_WARPS + 1) * WARP, MIN_BLOCKS = 1;
  static constexpr int WARPGROUP_N = 3 * IN_CHANNELS, TILE_K = 128, STAGES = 4;
  struct Stage { char dy[TILE_K][ROW_BYTES], x[TILE_K + MAX_HALO][ROW_BYTES]; };
  struct SharedStorage {
    Stage stages[STAGES];
    StageBarriers barriers[STAGES];
  };
  struct Params {
    TensorMap dy, x;
    float* workspace;
    Points points;
    int k_tiles, loaded_bytes;
  };

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    const int warp = warp_index(), split = blockIdx.x, splits = gridDim.x;
    const StageLayout layout{int(OFFSET_OF(SharedStorage, stages)), sizeof(Stage), STAGES};
    TmaPipeline pipeline{layout, base, base + OFFSET_OF(SharedStorage, barriers)};
    pipeline.init<THREADS / WARP>(warp, CONSUMER_WARPS);
    finish_prologue();
    const int begin = p.k_tiles * split / splits, end = p.k_tiles * (split + 1) / splits;
    if (warp == CONSUMER_WARPS) produce(p, pipeline, begin, end);
    else consume(p, pipeline, end - begin, warp / 4, p.workspace + split * WEIGHTS);
  }

  static DEVICE void produce(const Params& p, TmaPipeline& pipeline, int begin, int end) {
    NOT_UNROLLED for (int k_tile = begin; k_tile < end; ++k_tile)
      pipeline.produce(p.loaded_bytes, [&](u32 stage, u32 full) {
        p.points.load(stage + OFFSET_OF(Stage, dy), p.dy, full, k_tile * TILE_K, 0);
        p.points.load(stage + OFFSET_OF(Stage, x), p.x, full, k_tile * TILE_K, -1);
      });
  }

  static DEVICE void consume(const Params& p, TmaPipeline& pipeline, int k_tiles, int filter_row, float* partial) {
    const int first_tap = 3 * filter_row;
    WarpgroupAccumulators<OUT_CHANNELS, WARPGROUP_N> accumulators = {};
    NOT_UNROLLED for (int k_tile = 0; k_tile < k_tiles; ++k_tile, pipeline.advance()) {
      const u64 a = make_descriptor(pipeline.data() + OFFSET_OF(Stage, dy));
      // Each 64 columns of B begin ROW_BYTES after those before: one point on, which is the next tap.
      const u32 x = pipeline.data() + OFFSET_OF(Stage, x) + p.points.shift(first_tap) * ROW_BYTES;
      const u64 b = make_descriptor(x, ROW_BYTES);
      pipeline.consumer_wait();
      wgmma_fence();
      UNROLLED for (int k = 0; k < TILE_K * ROW_BYTES; k += 16 * ROW_BYTES)  // K runs down the rows
        wgmma<bfloat16, true, true>(accumulators[0], advance_descriptor(a, k), advance_descriptor(b, k));
      wgmma_commit();
      wgmma_wait<0>();
      pipeline.consumer_release(pipeline.empty_barrier());
    }

    pin(accumulators);
    UNROLLED for (int i = 0; i < WARPGROUP_N / 2; i += 2) {
      const int m = wgmma_warp_row() + accumulator_row(i, lane_index()), n = accumulator_column(i, lane_index());
      const Vector<float, 2> pair{accumulators[0][i], accumulators[0][i + 1]};
      store_vector(partial + filter_index(m, first_tap, 0) + n, pair);
    }
  }
};

// Adds the partials in the order of the splits, and rounds once.
struct AddPartials {
  static constexpr int THREADS = 128, MIN_BLOCKS = 1;
  static_assert(WEIGHTS % THREADS == 0);
  struct Params {
    const float* workspace;
    bfloat16* dw;
    int splits;
  };

  static DEVICE void run(const Params& p) {
    const int element = blockIdx.x * THREADS + threadIdx.x;
    float total = 0;
#pragma unroll 32  // for many loads in flight
    for (int split = 0; split < p.splits; ++split) total += p.workspace[split * WEIGHTS + element];
    p.dw[element] = convert<bfloat16>(total);
  }
};
}  // namespace tutorial
