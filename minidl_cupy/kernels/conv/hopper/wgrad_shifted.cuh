// The weight gradient of a narrow layer at stride 1 on Hopper, in 16-bit types. Both operands are shifted, so that few
// channels fill a wgmma and each pixel is loaded about once.
//
//   GEMM view   M = the filter's rows x output channels, N = its columns x input channels, K = the pixels of the input's
//               rows and the output's columns. Both operands are transposed.
//   Tile        A chunk of each side's channels and one plane of the filter, with a warpgroup for each 64 of M. A stage is
//               a patch of ROWS K steps, one below the other. The gradient's box has a halo above it, and the input's to its right.
//   Pipeline    matmul's wgmma main loop, behind one producer warp. SplitKReduce adds up the workspace.
//   Bound by    memory, or TMA where pixels straddle sectors.
#pragma once
#include <kernels/matmul/wgmma.cuh>

namespace conv::hopper {

constexpr int PATCH_COLUMNS = K_STEP_BYTES / 2;

// The stages follow it.
struct alignas(1024) ShiftedStorage { StageBarriers stages[MAX_STAGES]; };

// What a box leaves of a chunk's place, and the rows that fill M up, reach only results that are dropped.
template <class T, int R, int S, int OUT_CHUNK, int IN_CHUNK, int ROWS> struct ShiftedWgrad {
  static constexpr int WARPGROUPS = (R * OUT_CHUNK + WGMMA_M - 1) / WGMMA_M, THREADS = WARPGROUPS * WARPGROUP + WARP, MIN_BLOCKS = 1;
  static constexpr int PANELS = WGMMA_M / OUT_CHUNK, N = S * IN_CHUNK;
  static constexpr int OUT_PITCH = OUT_CHUNK * sizeof(T), GRADIENT_ROW = PATCH_COLUMNS * OUT_PITCH;
  static constexpr int IN_PITCH = IN_CHUNK * sizeof(T), INPUT_ROW = (PATCH_COLUMNS + S - 1) * IN_PITCH;
  static constexpr int INPUT_AT = ((ROWS + WARPGROUPS * PANELS - 1) * GRADIENT_ROW + 1023) / 1024 * 1024;
  static constexpr int STAGE_BYTES = INPUT_AT + (ROWS * INPUT_ROW + 1023) / 1024 * 1024;
  using Accumulators = WarpgroupAccumulators<WGMMA_M, N>;

  struct Params {
    TensorMap gradient, input;
    float* workspace;
    int in_channels, out_channels;  // of a group
    int left, top, front, box_bytes;
    FastDivmod across, down, depth;  // an image's patches, and a sample's images
    FastDivmod planes;               // of the filter
    TileGrid grid;                   // whose batches are the groups' planes
    KSplits k_splits;
    StageLayout stages;
  };

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    const TmaPipeline pipeline{p.stages, base, base};
    const int warpgroup = warp_index() / 4;
    TileGrid::WorkTile tile = p.grid.template locate<OUT_CHUNK, IN_CHUNK>(blockIdx.x);
    const int plane = p.planes.divmod(tile.batch);
    if (warpgroup == WARPGROUPS && elect_one()) prefetch_tensor_map(p.gradient), prefetch_tensor_map(p.input);
    pipeline.template init<THREADS / WARP>(warp_index(), 4 * WARPGROUPS);
    publish_barriers();
    if (warpgroup == WARPGROUPS) produce(p, pipeline, tile, plane);
    else grid_dependency_sync(), consume(p, pipeline, tile, plane, warpgroup);
  }

  static DEVICE void produce(const Params& p, TmaPipeline pipeline, const TileGrid::WorkTile& tile, int plane) {
    const KRange patches = p.k_splits.range(tile.split);
    NOT_UNROLLED for (int patch = patches.begin; patch < patches.end; ++patch) {
      int sample = patch;
      const int x = p.across.divmod(sample) * PATCH_COLUMNS, y = p.down.divmod(sample) * ROWS, z = p.depth.divmod(sample);
      const int in_gradient[] = {tile.batch * p.out_channels + tile.first_m, x, y - (R - 1), z, sample};
      const int in_input[] = {tile.batch * p.in_channels + tile.first_n, x - p.left, y - p.top, z + plane - p.front, sample};
      pipeline.produce(p.box_bytes, [&](u32 stage, u32 barrier) {
        tma_load(stage, p.gradient, barrier, in_gradient), tma_load(stage + INPUT_AT, p.input, barrier, in_input);
      });
    }
  }

  // A's panels lie a row of the patch apart, and B's a pixel.
  static DEVICE void consume(const Params& p, const TmaPipeline& pipeline, const TileGrid::WorkTile& tile, int plane, int warpgroup) {
    Accumulators accumulators = {};
    matmul::wgmma_main_loop(accumulators, pipeline, p.k_splits.range(tile.split), [&](const TmaPipeline& pipeline, u32 in_use) {
      pipeline.consumer_wait();
      const u64 gradient = make_descriptor<OUT_PITCH>(pipeline.data() + warpgroup * PANELS * GRADIENT_ROW, GRADIENT_ROW);
      const u64 input = make_descriptor<IN_PITCH>(pipeline.data() + INPUT_AT, IN_PITCH);
      wgmma_fence();
      UNROLLED for (int row = 0; row < ROWS; ++row)
        wgmma<T, true, true>(accumulators[0], advance_descriptor(gradient, row * GRADIENT_ROW), advance_descriptor(input, row * INPUT_ROW));
      wgmma_commit();
      wgmma_wait<1>();
      pipeline.consumer_release(in_use);
    });

    const int groups = p.grid.batches.value / p.planes.value, first_in = tile.first_n + accumulator_column(0, lane_index());
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int m = warpgroup * WGMMA_M + wgmma_warp_row() + accumulator_row(2 * half, lane_index());
      const int out = tile.first_m + m % OUT_CHUNK, r = R - 1 - m / OUT_CHUNK;
      const i64 filter = (i64(tile.split) * groups + tile.batch) * p.out_channels + out;
      float* const row = p.workspace + ((filter * p.planes.value + plane) * R + r) * S * p.in_channels + first_in;
      UNROLLED for (int n = 0; n < N; n += MMA_N) {
        const float* const two = accumulators[0] + n / 2 + 2 * half;
        if (r >= 0 && out < p.out_channels && first_in + n % IN_CHUNK < p.in_channels)
          store_vector(row + n / IN_CHUNK * p.in_channels + n % IN_CHUNK, Vector<float, 2>{two[0], two[1]});
      }
    }
  }
};
}  // namespace conv::hopper
