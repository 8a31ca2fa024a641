// What the two wgrad kernels share: which tile and which split of K a block takes, its producer, and its store.
#pragma once
#include <kernels/conv/exact_weight_grad.cuh>
#include <kernels/conv/hopper/im2col.cuh>

namespace conv::hopper {

// The taps that one box of the input serves: `taps` adjacent ones in a row of the filter, from `first_tap` on.
struct TapGroup { u16 offset[3], first_tap, taps; };

// The stages follow it, and at the end the accumulators take their place.
struct alignas(1024) WgradStorage {
  StageBarriers stages[MAX_STAGES];
  StageBarriers transposed[MAX_STAGES];  // for TF32, which uses the `full` ones
};

// A stage holds GRADIENT_BOXES boxes of the output's gradient, then INPUT_BOXES of the input, each of TILE_K points.
// Repair is ExactWeightGrad for a tile that overhangs the output and writes `weight_grad` itself, and else NoRepair.
template <class T, int RANK, int GRADIENT_BOXES, int INPUT_BOXES, int TILE_K, int CLUSTER, class Repair> struct WgradBlock {
  static constexpr int CHUNK = ROW_BYTES / sizeof(T), BOX_BYTES = TILE_K * ROW_BYTES, INPUT_AT = GRADIENT_BOXES * BOX_BYTES;
  static constexpr int STAGES_FREE_BARRIER = 1, WARPGROUP_BARRIER = 2;
  static constexpr bool REPAIRS = !same_type<Repair, NoRepair>;

  struct Params {
    Im2colSource<RANK> output_grad, input;
    PointGrid<RANK> points;
    float* workspace;  // with a partial for each cluster of a tile; or null, to write `weight_grad`
    T* weight_grad;
    int in_channels, out_channels, taps;
    KSplits k_splits;
    int input_boxes;    // of the whole weight: one for each tap group and chunk
    int leading_bytes;  // within a stage, from 64 columns of the input to the next
    StageLayout stages;
    FastDivmod chunks;
    TileGrid grid;  // whose N counts input boxes, and whose batches are the groups
    TapGroup tap_groups[MAX_TAPS];
    Repair repair;
  };

  const Params& p;
  int first_box, first_row, group, partial;
  KRange k_tiles;

  DEVICE WgradBlock(const Params& p) : p(p) {
    const TileGrid::WorkTile tile = p.grid.template locate<CHUNK * GRADIENT_BOXES, INPUT_BOXES>(blockIdx.x / CLUSTER);
    first_box = tile.first_n, first_row = tile.first_m, group = tile.batch, partial = tile.split;
    k_tiles = p.k_splits.range(partial * CLUSTER + blockIdx.x % CLUSTER);
    if (warp_index() == 4 && elect_one()) prefetch_tensor_map(p.output_grad.map), prefetch_tensor_map(p.input.map);
  }

  DEVICE TmaPipeline pipeline() const {
    const u32 base = shared_base();
    return {p.stages, base, base + OFFSET_OF(WgradStorage, stages)};
  }

  // By one warp.
  DEVICE void produce(TmaPipeline pipeline) const {
    const u16 no_offset[RANK] = {};
    int channels[INPUT_BOXES];
    TapGroup tap_groups[INPUT_BOXES];
    UNROLLED for (int box = 0; box < INPUT_BOXES; ++box) {
      int index = min(first_box + box, p.input_boxes - 1);
      channels[box] = group * p.in_channels + CHUNK * p.chunks.divmod(index), tap_groups[box] = p.tap_groups[index];
    }
    NOT_UNROLLED for (int k = k_tiles.begin; k < k_tiles.end; ++k) {
      int gradient_at[RANK + 2], input_at[RANK + 2];
      p.points.locate(gradient_at, k * TILE_K, p.output_grad);
      p.points.locate(input_at, k * TILE_K, p.input);
      pipeline.template produce<same_type<T, float>>(INPUT_AT + INPUT_BOXES * p.input.box_bytes, [&](u32 stage, u32 barrier) {
        UNROLLED for (int box = 0; box < GRADIENT_BOXES; ++box) {
          gradient_at[0] = group * p.out_channels + first_row + CHUNK * box;
          tma_load_im2col(stage + box * BOX_BYTES, p.output_grad.map, barrier, gradient_at, no_offset);
        }
        UNROLLED for (int box = 0; box < INPUT_BOXES; ++box) {
          input_at[0] = channels[box];
          tma_load_im2col(stage + INPUT_AT + box * BOX_BYTES, p.input.map, barrier, input_at, tap_groups[box].offset);
        }
      });
    }
  }

  // Once all WARPGROUPS consumers are done with the stages: room there for one's ROWS of the weight.
  template <int WARPGROUPS, int ROWS, int PITCH> DEVICE ClusterReduce<PITCH, CLUSTER> staging(int warpgroup) const {
    named_barrier_sync(STAGES_FREE_BARRIER, WARPGROUPS * WARPGROUP);
    return {reinterpret_cast<float*>(shared_memory() + p.stages.offset) + warpgroup * ROWS * PITCH};
  }

  // A warpgroup has staged ROWS output channels from `row` on, by PANELS of 64 columns from input box `box` on. The
  // cluster's blocks add them up and store them, eight rows each in turn.
  template <int ROWS, int PANELS, class Cluster> DEVICE void store(const Cluster& cluster, int row, int box) const {
    const i64 group_size = i64(p.out_channels) * p.taps * p.in_channels;
    NonFiniteProbe probe;
    cluster.publish(WARPGROUP_BARRIER + threadIdx.x / WARPGROUP, WARPGROUP);
    if (!REPAIRS && p.workspace)
      write<ROWS, PANELS>(cluster, p.workspace + (i64(partial) * p.grid.batches.value + group) * group_size, row, box, probe);
    else write<ROWS, PANELS>(cluster, p.weight_grad + group * group_size, row, box, probe);
    cluster.finish();
    if constexpr (REPAIRS) {
      if (probe.found()) repair<ROWS, PANELS>(row, box);
    }
  }

  // A thread stores four adjacent elements of each panel, in this row of every ROW_STEP.
  static constexpr int ROW_STEP = 8 * CLUSTER;
  static DEVICE int own_row() { return blockIdx.x % CLUSTER * 8 + threadIdx.x % WARPGROUP / 16; }
  static DEVICE int own_column(int panel) { return 64 * panel + threadIdx.x % 16 * 4; }
  // Where they lie in a row of the weight, or -1 if they don't exist. Panels that share a box are adjacent taps.
  DEVICE int weight_column(int panel, int left_box) const {
    const int column = own_column(panel), tap = INPUT_BOXES == 1 ? panel : 0;
    int index = left_box + column / CHUNK - tap;
    if (index >= p.input_boxes) return -1;
    const int channel = CHUNK * p.chunks.divmod(index) + column % CHUNK;
    const TapGroup& taps = p.tap_groups[index];
    return tap < taps.taps && channel < p.in_channels ? (taps.first_tap + tap) * p.in_channels + channel : -1;
  }

  template <int ROWS, int PANELS, class Cluster, class Stored>
  DEVICE void write(const Cluster& cluster, Stored* matrix, int top_row, int left_box, NonFiniteProbe& probe) const {
    const int rows_below = p.out_channels - top_row - own_row(), pitch = p.taps * p.in_channels;
    UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
      const int column = weight_column(panel, left_box);
      if (column < 0) continue;
      Stored* const top = matrix + i64(top_row + own_row()) * pitch + column;
      Vector<float, 4> totals[ROWS / ROW_STEP];
      UNROLLED for (int i = 0; i < ROWS / ROW_STEP; ++i)
        if (ROW_STEP * i < rows_below) totals[i] = cluster.template total<4>(own_row() + ROW_STEP * i, own_column(panel));
      UNROLLED for (int i = 0; i < ROWS / ROW_STEP; ++i) {
        if (ROW_STEP * i >= rows_below) continue;
        store_vector(top + i64(ROW_STEP * i) * pitch, convert<Stored>(totals[i]));
        probe.take(totals[i][0], totals[i][1]), probe.take(totals[i][2], totals[i][3]);
      }
    }
  }

  // Goes over the elements that this thread has stored.
  template <int ROWS, int PANELS> DEVICE void repair(int top_row, int left_box) const {
    NOT_UNROLLED for (int index = 0; index < ROWS / ROW_STEP * PANELS; ++index) {
      const int row = top_row + own_row() + index / PANELS * ROW_STEP, column = weight_column(index % PANELS, left_box);
      if (row >= p.out_channels || column < 0) continue;
      const int element = (group * p.out_channels + row) * p.taps * p.in_channels + column;
      const u32 suspects = nan_bits(convert<float>(load_vector<4>(p.weight_grad + element)));
      typename Repair::template Sum<4> exact(p.repair, element, 0);
      while (exact.steps_left && (suspects & ~nan_bits(exact.totals))) exact.advance();
      store_where(suspects, p.weight_grad + element, exact.totals);
    }
  }
};
}  // namespace conv::hopper
