// What the two wgrad kernels share: which tile and which split of K a block takes, its producer, and its store.
#pragma once
#include <kernels/conv/exact_weight_grad.cuh>
#include <kernels/conv/im2col.cuh>
#include <kernels/matmul/wgmma.cuh>

namespace conv::hopper {

// The taps that one box of the input serves: `taps` adjacent ones in a row of the filter, from `first_tap` on.
struct TapGroup { u16 offset[3], first_tap, taps; };
constexpr int HALO_TAPS = 3;

// The stages follow it, and at the end the accumulators take their place.
struct alignas(1024) WgradStorage {
  StageBarriers stages[MAX_STAGES];
  StageBarriers transposed[MAX_STAGES];  // for TF32, which uses the `full` ones
};

// A stage holds GRADIENT_BOXES boxes of the output's gradient, then INPUT_BOXES of the input, each of TILE_K points.
// HALO is the channels of an input box that taps share, or else 0. The last channels have narrower boxes, as in fprop.
// Repair is ExactWeightGrad for a tile that overhangs the output and writes `weight_grad` itself, and else NoRepair.
template <class T, int RANK, int GRADIENT_BOXES, int INPUT_BOXES, int TILE_K, int HALO, int CLUSTER, class Repair>
struct WgradBlock {
  static constexpr int CHUNK = ROW_BYTES / sizeof(T), BOX_BYTES = TILE_K * ROW_BYTES, INPUT_AT = GRADIENT_BOXES * BOX_BYTES;
  static constexpr int INPUT_CHUNK = HALO ? HALO : CHUNK, PANEL = HALO ? HALO : 64;
  static constexpr int STAGES_FREE_BARRIER = 1, WARPGROUP_BARRIER = 2;
  static constexpr bool REPAIRS = !same_type<Repair, NoRepair>;

  struct Params {
    Im2colSource<RANK> output_grad, input;
    TensorMap last_output_grad, last_input;
    PointGrid<RANK> points;
    float* workspace;  // with a partial for each cluster of a tile; or null, to write `weight_grad`
    T* weight_grad;
    int in_channels, out_channels, taps;
    KSplits k_splits;
    int input_boxes;    // of the whole weight: one for each tap group and chunk
    int leading_bytes;  // within a stage, from one panel of the input's columns to the next
    StageLayout stages;
    FastDivmod chunks;
    TileGrid grid;  // whose N counts input boxes, and whose batches are the groups
    TapGroup tap_groups[IM2COL_TAPS];
    Repair repair;
  };

  const Params& p;
  int first_box, first_row, group, partial;
  KRange k_tiles;

  DEVICE WgradBlock(const Params& p) : p(p) {
    const TileGrid::WorkTile tile = p.grid.template locate<CHUNK * GRADIENT_BOXES, INPUT_BOXES>(blockIdx.x / CLUSTER);
    first_box = tile.first_n, first_row = tile.first_m, group = tile.batch, partial = tile.split;
    k_tiles = p.k_splits.range(partial * CLUSTER + blockIdx.x % CLUSTER);
    if (warp_index() == 4 && elect_one()) {
      if (p.out_channels >= CHUNK) prefetch_tensor_map(p.output_grad.map);
      if (p.out_channels % CHUNK) prefetch_tensor_map(p.last_output_grad);
      if (p.in_channels >= INPUT_CHUNK) prefetch_tensor_map(p.input.map);
      if (p.in_channels % INPUT_CHUNK) prefetch_tensor_map(p.last_input);
    }
  }

  DEVICE int input_at(int box) const { return INPUT_AT + box * (HALO ? p.input.box_points * HALO * int(sizeof(T)) : BOX_BYTES); }

  DEVICE TmaPipeline pipeline() const {
    const u32 base = shared_base();
    return {p.stages, base, base + OFFSET_OF(WgradStorage, stages)};
  }

  // By one warp.
  DEVICE void produce(TmaPipeline pipeline) const {
    const u16 no_offset[RANK] = {};
    const int rows = min(p.out_channels - first_row, GRADIENT_BOXES * CHUNK), boxes = p.input_boxes - first_box, end = (group + 1) * p.in_channels;
    int channels[INPUT_BOXES], elements = rows * TILE_K;
    TapGroup tap_groups[INPUT_BOXES];
    UNROLLED for (int box = 0; box < INPUT_BOXES; ++box) {
      int index = min(first_box + box, p.input_boxes - 1);
      channels[box] = group * p.in_channels + INPUT_CHUNK * p.chunks.divmod(index), tap_groups[box] = p.tap_groups[index];
      if (box < boxes) elements += min(end - channels[box], INPUT_CHUNK) * p.input.box_points;
    }
    NOT_UNROLLED for (int k = k_tiles.begin; k < k_tiles.end; ++k) {
      int in_gradient[RANK + 2], in_input[RANK + 2];
      p.points.locate(in_gradient, k * TILE_K, p.output_grad);
      p.points.locate(in_input, k * TILE_K, p.input);
      pipeline.template produce<same_type<T, float>>(elements * sizeof(T), [&](u32 stage, u32 barrier) {
        UNROLLED for (int box = 0; box < GRADIENT_BOXES; ++box) {
          const TensorMap& map = CHUNK * (box + 1) <= rows ? p.output_grad.map : p.last_output_grad;
          in_gradient[0] = group * p.out_channels + first_row + CHUNK * box;
          if (CHUNK * box < rows) tma_load_im2col(stage + box * BOX_BYTES, map, barrier, in_gradient, no_offset);
        }
        UNROLLED for (int box = 0; box < INPUT_BOXES; ++box) {
          in_input[0] = opaque(channels[box]);  // or each box's map would be kept in registers
          const TensorMap& map = in_input[0] + INPUT_CHUNK <= end ? p.input.map : p.last_input;
          if (box < boxes) tma_load_im2col(stage + input_at(box), map, barrier, in_input, tap_groups[box].offset);
        }
      });
    }
  }

  // Once all WARPGROUPS consumers are done with the stages: room there for one's ROWS of the weight.
  template <int WARPGROUPS, int ROWS, int PITCH> DEVICE ClusterReduce<PITCH, CLUSTER> staging(int warpgroup) const {
    named_barrier_sync(STAGES_FREE_BARRIER, WARPGROUPS * WARPGROUP);
    return {reinterpret_cast<float*>(shared_memory() + p.stages.offset) + warpgroup * ROWS * PITCH};
  }

  // A warpgroup has staged ROWS output channels from `row` on, by PANELS of PANEL columns from input box `box` on. The
  // cluster's blocks add them up and store them, a few rows each in turn.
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
  static constexpr int ROW_THREADS = PANEL / 4, BLOCK_ROWS = WARPGROUP / ROW_THREADS, ROW_STEP = BLOCK_ROWS * CLUSTER;
  static_assert(ROW_STEP <= WGMMA_M);
  static DEVICE int own_row() { return blockIdx.x % CLUSTER * BLOCK_ROWS + threadIdx.x % WARPGROUP / ROW_THREADS; }
  static DEVICE int own_column(int panel) { return PANEL * panel + threadIdx.x % ROW_THREADS * 4; }
  // Where they lie in a row of the weight, or -1 if they don't exist. Panels that share a box are adjacent taps.
  DEVICE int weight_column(int panel, int left_box) const {
    const int column = own_column(panel), tap = HALO ? panel : 0;
    int index = left_box + column / INPUT_CHUNK - tap;
    if (index >= p.input_boxes) return -1;
    const int channel = INPUT_CHUNK * p.chunks.divmod(index) + column % INPUT_CHUNK;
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
