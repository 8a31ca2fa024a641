// The weight gradient on Hopper, in 16-bit types: wgmma cannot transpose TF32 operands.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = cells. Both operands are transposed.
//   Tile        A warpgroup holds 64 output channels x BLOCKS blocks of 64 input channels, over one split of K.
//               im2col: each block is a run of its own, of any tap. Halo: the blocks are adjacent taps, which read one
//               run a pixel apart. Warpgroups differ in their output channels or, if BY_FILTER_ROW, in their filter row.
//   Pipeline    One warp, a lane for each run, feeds one ring through the copy engine. split_sum.cuh adds the partials.
//   Bound by    the tensor cores with a halo, L2 without, and memory at 1x1.
#pragma once
#include <conv/hopper/pipeline.cuh>

constexpr int MAX_PATCHES = 64;

// The taps that one run of input pixels serves: `rows` x `columns` of the filter, from `first_tap` on.
struct Patch { u16 offset[3], first_tap, rows, columns; };

template <class T, int RANK, int WARPGROUPS, int BLOCKS, int STEP_CELLS, bool BY_FILTER_ROW> struct HopperWeightGrad {
  static constexpr int THREADS = WARPGROUPS * WARPGROUP + WARP, MIN_BLOCKS = 1, GRADIENT_RUNS = BY_FILTER_ROW ? 1 : WARPGROUPS;

  struct Params {
    PixelSource<RANK> input, output_grad;
    CellGrid<RANK> grid;
    float* partials;  // or null, to write `weight_grad`
    T* weight_grad;
    int in_channels, out_channels, taps, filter_width;
    int steps, splits, input_runs, units;  // a unit is one patch of one chunk of channels
    int next_block, next_filter_row;       // bytes, within a stage
    RingShape stages;
    Divisor chunks, column_tiles, row_tiles, groups;
    Patch patches[MAX_PATCHES];
  };

  struct Share { int first_unit, first_row, group, split, first_step, end_step; };

  static DEVICE void run(const Params& p) {
    int index = blockIdx.x;
    const int first_unit = p.column_tiles.peel(index) * p.input_runs, first_row = p.row_tiles.peel(index) * 64 * GRADIENT_RUNS, group = p.groups.peel(index);
    const Share share{first_unit, first_row, group, index, int(i64(p.steps) * index / p.splits), int(i64(p.steps) * (index + 1) / p.splits)};
    const u32 base = shared_base();
    Ring ring{p.stages, base, base};
    if (threadIdx.x == 32) prefetch_tensor_map(p.input.map), prefetch_tensor_map(p.output_grad.map);
    ring.init(threadIdx.x, 4 * WARPGROUPS);
    fence_async_proxy();
    __syncthreads();
    follow_previous_kernel();
    const int warpgroup = warp_index() / 4;
    if (warpgroup == WARPGROUPS) load(p, share, ring);
    else multiply(p, share, ring, warpgroup);
  }

  static DEVICE void load(const Params& p, const Share& share, Ring& ring) {
    const int lane = lane_index(), run = lane - GRADIENT_RUNS, gradient_bytes = GRADIENT_RUNS * p.output_grad.load_bytes;
    int patch = min(share.first_unit + max(run, 0), p.units - 1), at[RANK + 2];
    const int chunk = p.chunks.peel(patch);
    const u16 no_offset[RANK] = {};
    at[0] = run < 0 ? share.group * p.out_channels + share.first_row + 64 * lane : share.group * p.in_channels + 64 * chunk;
    for (int step = share.first_step; step < share.end_step; ++step, ring.next()) {
      if (lane == 0) ring.acquire(gradient_bytes + p.input_runs * p.input.load_bytes);
      __syncwarp();
      if (run < 0) {
        p.grid.locate(at, step * STEP_CELLS, p.output_grad.first, p.output_grad.step);
        load_pixels(ring.data() + lane * p.output_grad.load_bytes, p.output_grad.map, ring.full(), at, no_offset);
      } else if (run < p.input_runs) {
        p.grid.locate(at, step * STEP_CELLS, p.input.first, p.input.step);
        load_pixels(ring.data() + gradient_bytes + run * p.input.load_bytes, p.input.map, ring.full(), at, p.patches[patch].offset);
      }
    }
  }

  static DEVICE void multiply(const Params& p, const Share& share, Ring& ring, int warpgroup) {
    const int filter_row = BY_FILTER_ROW ? warpgroup : 0, gradient_run = BY_FILTER_ROW ? 0 : warpgroup;
    float sums[32 * BLOCKS] = {};
    u32 finished = 0;
    for (int step = share.first_step; step < share.end_step; ++step, ring.next()) {
      ring.wait();
      const u64 gradient = describe(ring.data() + gradient_run * p.output_grad.load_bytes);
      const u64 input = describe(ring.data() + GRADIENT_RUNS * p.output_grad.load_bytes + filter_row * p.next_filter_row, p.next_block);
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < STEP_CELLS / 16; ++slice)
        wgmma<T, true, true>(sums, advanced(gradient, slice * SLICE_BYTES<true>), advanced(input, slice * SLICE_BYTES<true>), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (finished && lane_index() == 0) barrier_arrive(finished);
      finished = ring.empty();
    }
    wgmma_wait<0>();
#pragma unroll
    for (float& sum : sums) pin_register(sum);
    const int first_row = share.first_row + 64 * gradient_run;
    const i64 group_size = i64(p.out_channels) * p.taps * p.in_channels;
    if (p.partials) store(p, share, sums, p.partials + (i64(share.split) * p.groups.value + share.group) * group_size, first_row, filter_row);
    else store(p, share, sums, p.weight_grad + share.group * group_size, first_row, filter_row);
  }

  template <class Stored> static DEVICE void store(const Params& p, const Share& share, const float (&sums)[32 * BLOCKS], Stored* matrix, int first_row, int filter_row) {
    const int lane = lane_index(), row = first_row + threadIdx.x % WARPGROUP / WARP * 16 + lane / 4;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const int filter_column = p.input_runs == 1 ? block : 0;
      int unit = share.first_unit + block - filter_column;
      if (unit >= p.units) return;
      const int channel = 64 * p.chunks.peel(unit) + lane % 4 * 2;
      const Patch& patch = p.patches[unit];
      if (filter_row >= patch.rows || filter_column >= patch.columns) return;
      const int tap = patch.first_tap + filter_row * p.filter_width + filter_column;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Stored* line = matrix + (i64(row + 8 * half) * p.taps + tap) * p.in_channels + channel;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* pair = sums + 32 * block + 4 * i + 2 * half;
          if (row + 8 * half < p.out_channels && channel + 8 * i < p.in_channels) store_vector(line + 8 * i, convert<Stored>(Vector<float, 2>{pair[0], pair[1]}));
        }
      }
    }
  }
};
