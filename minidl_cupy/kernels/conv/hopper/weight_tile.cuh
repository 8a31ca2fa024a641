// What the two weight-gradient kernels share: which tile and terms a block takes, its loads, and its store.
// A stage holds GRADIENT_RUNS runs of the output's gradient, then INPUT_RUNS of the input, for STEP_CELLS cells.
#pragma once
#include <kernels/conv/exact_weight_grad.cuh>
#include <kernels/conv/hopper/cluster_sum.cuh>
#include <kernels/conv/hopper/pipeline.cuh>

constexpr int MAX_PATCHES = 64;

// The taps that one run of input pixels serves: `taps` adjacent ones in a row of the filter, from `first_tap` on.
struct Patch { u16 offset[3], first_tap, taps; };

// REPAIRS is for a tile that overhangs the output and writes `weight_grad` itself: see exact_weight_grad.cuh.
template <class T, int RANK, int GRADIENT_RUNS, int INPUT_RUNS, int STEP_CELLS, int CLUSTER, bool REPAIRS> struct WeightTile {
  static constexpr int DEPTH = ROW_BYTES / sizeof(T), GRADIENT_BYTES = GRADIENT_RUNS * STEP_CELLS * ROW_BYTES;

  struct Params {
    PixelSource<RANK> output_grad, input;
    CellGrid<RANK> grid;
    float* partials;  // one for each cluster of a tile; or null, to write `weight_grad`
    T* weight_grad;
    int in_channels, out_channels, taps;
    int least_steps, longer_splits, units;  // a unit is one patch of one chunk of channels
    int next_block;                         // bytes, within a stage
    RingShape stages;
    Divisor chunks, column_tiles, row_tiles, groups;
    Patch patches[MAX_PATCHES];
    Choose<REPAIRS, ExactWeightGrad<T>, NoRepair> exact;
  };

  const Params& p;
  int first_unit, first_row, group, partial, first_step, end_step;

  DEVICE WeightTile(const Params& p) : p(p), partial(blockIdx.x / CLUSTER) {
    first_unit = p.column_tiles.peel(partial) * INPUT_RUNS, first_row = p.row_tiles.peel(partial) * DEPTH * GRADIENT_RUNS, group = p.groups.peel(partial);
    const int split = partial * CLUSTER + blockIdx.x % CLUSTER;
    first_step = split * p.least_steps + min(split, p.longer_splits), end_step = first_step + p.least_steps + (split < p.longer_splits);
    if (warp_index() == 4 && is_elected()) prefetch_tensor_map(p.output_grad.map), prefetch_tensor_map(p.input.map);
  }

  // By one warp.
  DEVICE void load(Ring ring) const {
    const u16 no_offset[RANK] = {};
    int channels[INPUT_RUNS];
    Patch patches[INPUT_RUNS];
#pragma unroll
    for (int run = 0; run < INPUT_RUNS; ++run) {
      int unit = min(first_unit + run, p.units - 1);
      channels[run] = group * p.in_channels + DEPTH * p.chunks.peel(unit), patches[run] = p.patches[unit];
    }
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      int gradient_at[RANK + 2], input_at[RANK + 2];
      p.grid.locate(gradient_at, step * STEP_CELLS, p.output_grad.first, p.output_grad.step);
      p.grid.locate(input_at, step * STEP_CELLS, p.input.first, p.input.step);
      ring.template fill<same_type<T, float>>(GRADIENT_BYTES + INPUT_RUNS * p.input.load_bytes, [&](u32 stage, u32 barrier) {
#pragma unroll
        for (int run = 0; run < GRADIENT_RUNS; ++run) {
          gradient_at[0] = group * p.out_channels + first_row + DEPTH * run;
          load_pixels(stage + run * STEP_CELLS * ROW_BYTES, p.output_grad.map, barrier, gradient_at, no_offset);
        }
#pragma unroll
        for (int run = 0; run < INPUT_RUNS; ++run) {
          input_at[0] = channels[run];
          load_pixels(stage + GRADIENT_BYTES + run * STEP_CELLS * ROW_BYTES, p.input.map, barrier, input_at, patches[run].offset);
        }
      });
    }
  }

  // One warpgroup's sums lie in `sums`: ROWS output channels from `row` on, by BLOCKS x 64 input channels from `unit` on.
  // The cluster's blocks add them up and store them, eight rows each in turn.
  template <int ROWS, int BLOCKS, class Sum> DEVICE void store(const Sum& sums, int row, int unit) const {
    const i64 group_size = i64(p.out_channels) * p.taps * p.in_channels;
    NonFiniteProbe probe;
    sums.share(2 + threadIdx.x / WARPGROUP, WARPGROUP);
    if (!REPAIRS && p.partials) write<ROWS, BLOCKS>(sums, p.partials + (i64(partial) * p.groups.value + group) * group_size, row, unit, probe);
    else write<ROWS, BLOCKS>(sums, p.weight_grad + group * group_size, row, unit, probe);
    sums.finish();
    if constexpr (REPAIRS) {
      if (probe.found()) repair<ROWS, BLOCKS>(row, unit);
    }
  }

  // A thread stores four adjacent cells of each block, in this row of every 8 CLUSTER.
  static DEVICE int own_row() { return blockIdx.x % CLUSTER * 8 + threadIdx.x % WARPGROUP / 16; }
  static DEVICE int own_column(int block) { return 64 * block + threadIdx.x % 16 * 4; }
  // Where they lie in a row of the weight, or -1 if they don't exist.
  DEVICE int own_cell(int block, int left_unit) const {
    const int column = own_column(block), tap_in_patch = INPUT_RUNS == 1 ? block : 0;
    int unit = left_unit + column / DEPTH - tap_in_patch;
    if (unit >= p.units) return -1;
    const int channel = DEPTH * p.chunks.peel(unit) + column % DEPTH;
    const Patch& patch = p.patches[unit];
    return tap_in_patch < patch.taps && channel < p.in_channels ? (patch.first_tap + tap_in_patch) * p.in_channels + channel : -1;
  }

  template <int ROWS, int BLOCKS, class Sum, class Stored>
  DEVICE void write(const Sum& sums, Stored* matrix, int top_row, int left_unit, NonFiniteProbe& probe) const {
    const int rows_below = p.out_channels - top_row - own_row(), pitch = p.taps * p.in_channels;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const int cell = own_cell(block, left_unit);
      if (cell < 0) continue;
      Stored* const top = matrix + i64(top_row + own_row()) * pitch + cell;
      Vector<float, 4> totals[ROWS / 8 / CLUSTER];
#pragma unroll
      for (int i = 0; i < ROWS / 8 / CLUSTER; ++i)
        if (8 * CLUSTER * i < rows_below) totals[i] = sums.template total<4>(own_row() + 8 * CLUSTER * i, own_column(block));
#pragma unroll
      for (int i = 0; i < ROWS / 8 / CLUSTER; ++i) {
        if (8 * CLUSTER * i >= rows_below) continue;
        store_vector(top + i64(8 * CLUSTER * i) * pitch, convert<Stored>(totals[i]));
        probe.take(totals[i][0], totals[i][1]), probe.take(totals[i][2], totals[i][3]);
      }
    }
  }

  // Goes over the cells that this thread has stored.
  template <int ROWS, int BLOCKS> DEVICE void repair(int top_row, int left_unit) const {
#pragma unroll 1
    for (int index = 0; index < ROWS / 8 / CLUSTER * BLOCKS; ++index) {
      const int row = top_row + own_row() + index / BLOCKS * 8 * CLUSTER, in_row = own_cell(index % BLOCKS, left_unit);
      if (row >= p.out_channels || in_row < 0) continue;
      const int cell = (group * p.out_channels + row) * p.taps * p.in_channels + in_row;
      const u32 suspects = nan_bits(convert<float>(load_vector<4>(p.weight_grad + cell)));
      ExactSum<T, 4> exact(p.exact, cell, 0);
      while (exact.steps_left && (suspects & ~nan_bits(exact.sums))) exact.advance();
      store_where(suspects, p.weight_grad + cell, exact.sums);
    }
  }
};
