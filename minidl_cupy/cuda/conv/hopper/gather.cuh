// The forward pass and the input gradient on Hopper. Strides, groups and phases all run in one launch.
//
//   GEMM view   M = a group's result channels, N = cells, K = source channels x the phase's taps. Cells are the
//               columns because wgmma's N is flexible, which lets a plan fit the tiles to the card.
//   Tile        A warpgroup holds 64 BLOCKS channels x CELLS cells. With TEAM = 2 the two consumer warpgroups share
//               their cells; with TEAM = 1 they take tiles in turn, and one stores while the other multiplies. A block
//               keeps its channels for life.
//   Pipeline    One warp feeds a ring of pixel runs and another a ring of filter tiles, both through the copy engine.
//               The plan's table of taps says when a run is loaded, and at which of its rows each tap starts: from a
//               load for every tap (im2col) to one load with a halo for all. A filter that fits stays resident.
//   Bound by    the tensor cores, once halo reuse keeps the loads under L2's rate; by memory at 1x1.
#pragma once
#include <conv/gemm/tile.cuh>
#include <conv/hopper/pipeline.cuh>
#include <epilogue.cuh>

constexpr int MAX_TAPS = 64, MAX_PHASES = 64;

struct TapUse { u16 first_row; u8 begins_run, ends_run; };
struct alignas(4) Tap { TapUse use; u16 offset[3], filter_tap; };
struct TapRange { u16 first_tap, end_tap, runs, first_cell[3]; };  // one phase

template <class T, int RANK, bool FILTER_TRANSPOSED, int BLOCKS, int CELLS, int TEAM, class Epilogue> struct HopperGather {
  static constexpr int THREADS = 3 * WARPGROUP, MIN_BLOCKS = 1;
  static constexpr int DEPTH = ROW_BYTES / sizeof(T), CHANNELS = 64 * BLOCKS, FILTER_BOXES = BLOCKS * TEAM, COUNT = 16 / sizeof(T);
  // Shared memory: each warpgroup's staging tile, then its cells' pixels, then the barriers. The rings follow.
  using Staged = Tile<T, BOX_BYTES / sizeof(T) / CHANNELS, CHANNELS>;
  static constexpr int PIXELS_AT = 2 * Staged::BYTES, BARRIERS_AT = PIXELS_AT + 2 * 256 * sizeof(int);
  static constexpr int OWN_BARRIER = 1, TURN_BARRIER = 3, CONSUMER_BARRIER = 5;
  using Sums = float[BLOCKS][CELLS / 2];
  using Column = typename Epilogue::template Column<COUNT>;

  struct Params {
    PixelSource<RANK> source;
    TensorMap filter;
    CellGrid<RANK> grid;
    int result_size[RANK], result_step[RANK], batch;
    int source_channels, result_channels, chunks, filter_taps, resident;
    RingShape runs, filters;
    Divisor channel_tiles, groups, phases, tiles_in_a_wave;
    int items, walkers;
    Tap taps[MAX_TAPS];
    TapRange ranges[MAX_PHASES];
    Epilogue epilogue;
  };

  struct Worker {
    const Params& p;
    Ring runs, filters;
    int first_channel, group, walker;

    // Calls work(item, first cell, phase) for this block's items. Phases differ in cost, so they rotate with each wave.
    template <class Work> DEVICE void for_each_item(Work work) const {
      for (int item = walker; item < p.items; item += p.walkers) {
        int tile = item;
        int turned = p.phases.peel(tile) + p.tiles_in_a_wave.divide(tile);
        work(item, tile * CELLS, p.ranges[p.phases.peel(turned)]);
      }
    }
  };

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    int index = blockIdx.x;
    const int first_channel = p.channel_tiles.peel(index) * TEAM * CHANNELS, group = p.groups.peel(index), warp = warp_index();
    Worker worker{p, {p.runs, base, base + BARRIERS_AT}, {p.filters, base, base + BARRIERS_AT + Ring::BARRIER_BYTES}, first_channel, group, index};
    if (threadIdx.x == 32) prefetch_tensor_map(p.source.map), prefetch_tensor_map(p.filter);
    worker.runs.init(threadIdx.x, 4 * TEAM), worker.filters.init(threadIdx.x, 4 * TEAM);
    fence_async_proxy();
    __syncthreads();
    follow_previous_kernel();

    if (warp >= 8) {
      shrink_registers<40>();
      if (warp == 8 && lane_index() == 0) load_runs(worker);
      if (warp == 9 && lane_index() == 0) load_filters(worker);
    } else {
      grow_registers<232>();
      consume(worker, warp / 4);
    }
  }

  static DEVICE void load_runs(Worker& worker) {
    const Params& p = worker.p;
    worker.for_each_item([&](int, int first_cell, const TapRange& phase) {
      int at[RANK + 2];
      p.grid.locate(at, first_cell, p.source.first, p.source.step);
      for (int chunk = 0; chunk < p.chunks; ++chunk) {
        at[0] = worker.group * p.source_channels + chunk * DEPTH;
#pragma unroll 1
        for (int t = phase.first_tap; t < phase.end_tap; ++t) {
          if (!p.taps[t].use.begins_run) continue;
          worker.runs.acquire(p.source.load_bytes);
          load_pixels(worker.runs.data(), p.source.map, worker.runs.full(), at, p.taps[t].offset);
          worker.runs.next();
        }
      }
    });
  }

  static DEVICE void load_filters(Worker& worker) {
    const Params& p = worker.p;
    Ring& ring = worker.filters;
    const auto load_taps = [&](int first_tap, int end_tap) {
      for (int chunk = 0; chunk < p.chunks; ++chunk)
#pragma unroll 1
        for (int t = first_tap; t < end_tap; ++t, ring.next()) {
          ring.acquire(FILTER_BOXES * BOX_BYTES);
#pragma unroll
          for (int box = 0; box < FILTER_BOXES; ++box) {
            const int summed = chunk * DEPTH, kept = worker.first_channel + 64 * box;
            const int at[] = {FILTER_TRANSPOSED ? kept : summed, p.taps[t].filter_tap, FILTER_TRANSPOSED ? summed : kept, worker.group};
            load_box(ring.data() + box * BOX_BYTES, p.filter, ring.full(), at);
          }
        }
    };
    if (!p.resident) return worker.for_each_item([&](int, int, const TapRange& phase) { load_taps(phase.first_tap, phase.end_tap); });
    load_taps(0, p.filter_taps);
    // The block must outlive the loads of taps that none of its phases waits for.
    for (int stage = 0; stage < p.filters.stages; ++stage, ring.next()) barrier_wait(ring.full(), 0);
  }

  static DEVICE void consume(Worker& worker, int warpgroup) {
    const Params& p = worker.p;
    const int thread = threadIdx.x % WARPGROUP, member = TEAM == 2 ? warpgroup : 0;
    const int first_channel = worker.first_channel + member * CHANNELS, group_start = worker.group * p.result_channels;
    const int own_channel = first_channel + thread % (CHANNELS / COUNT) * COUNT;
    const bool stores = own_channel < p.result_channels;
    Column column(p.epilogue, group_start + (stores ? own_channel : 0));
    int* const pixels = reinterpret_cast<int*>(shared_memory() + PIXELS_AT) + 256 * warpgroup;

    int turn = 0;
    worker.for_each_item([&](int item, int first_cell, const TapRange& phase) {
      if (TEAM == 1 && turn++ % 2 != warpgroup) {
        worker.runs.skip(p.chunks * phase.runs);
        if (!p.resident) worker.filters.skip(p.chunks * (phase.end_tap - phase.first_tap));
        return;
      }
      Sums sums;
#pragma unroll
      for (int row = 0; row < 2 * BLOCKS; ++row) {
        const int channel = min(first_channel + row / 2 * 64 + thread / WARP * 16 + row % 2 * 8 + thread % WARP / 4, p.result_channels - 1);
        const float bias = p.epilogue.has_bias() ? p.epilogue.bias(group_start + channel) : 0.0f;
#pragma unroll
        for (int i = 0; i < CELLS / 4; ++i) sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] = bias;
      }
      if (TEAM == 1 && item != worker.walker) sync_threads(TURN_BARRIER + warpgroup, 2 * WARPGROUP);
      multiply(worker, sums, phase, member, [&] {
        if (TEAM == 1 && item + p.walkers < p.items) signal_threads(TURN_BARRIER + 1 - warpgroup, 2 * WARPGROUP);
        sync_threads(OWN_BARRIER + warpgroup, WARPGROUP);  // the last tile's pixels have been read
        for (int cell = thread; cell < CELLS; cell += WARPGROUP) pixels[cell] = result_pixel(p, phase, first_cell + cell);
      });
      store(p, sums, column, stores, pixels, warpgroup);
    });

    if constexpr (Epilogue::GATHERS_STATISTICS) {
      // Once both warpgroups are done, their staging tiles serve as scratch.
      sync_threads(CONSUMER_BARRIER, 2 * WARPGROUP);
      char* const scratch = shared_memory() + warpgroup * Staged::BYTES;
      if constexpr (TEAM == 1) publish_statistics<CHANNELS / COUNT, 2 * WARPGROUP>(p.epilogue, column, stores, worker.walker, threadIdx.x, shared_memory(), CONSUMER_BARRIER);
      else publish_statistics<CHANNELS / COUNT, WARPGROUP>(p.epilogue, column, stores, worker.walker, thread, scratch, OWN_BARRIER + warpgroup);
    }
  }

  // The stages that the products in flight read. They are released once the next tap's have been issued.
  struct InUse {
    u32 run = 0, filter = 0;
    DEVICE void release() const {
      if (run && lane_index() == 0) barrier_arrive(run);
      if (filter && lane_index() == 0) barrier_arrive(filter);
    }
  };

  // `meanwhile` runs behind the last tap's products.
  template <class Meanwhile> static DEVICE void multiply(Worker& worker, Sums& sums, const TapRange& phase, int member, Meanwhile meanwhile) {
    const Params& p = worker.p;
    InUse in_use;
    for (int chunk = 0; chunk < p.chunks; ++chunk) {
      if (p.resident) worker.filters.stage = chunk * p.filter_taps + phase.first_tap, worker.filters.lap = 0;
      const int bytes = (p.source_channels - chunk * DEPTH) * sizeof(T);
      if (bytes > 96) multiply_chunk<4>(worker, sums, phase, member, in_use);
      else if (bytes > 64) multiply_chunk<3>(worker, sums, phase, member, in_use);
      else if (bytes > 32) multiply_chunk<2>(worker, sums, phase, member, in_use);
      else multiply_chunk<1>(worker, sums, phase, member, in_use);
    }
    meanwhile();
    wgmma_wait<0>();
    in_use.release();
#pragma unroll
    for (int i = 0; i < BLOCKS * CELLS / 2; ++i) pin_register(sums[i / (CELLS / 2)][i % (CELLS / 2)]);
  }

  // Every tap, over SLICES x 32 bytes of channels. A small tile's speed is this loop's latency, so it is kept short.
  template <int SLICES> static DEVICE void multiply_chunk(Worker& worker, Sums& sums, const TapRange& phase, int member, InUse& in_use) {
    const Params& p = worker.p;
    Ring &runs = worker.runs, &filters = worker.filters;
    const int end_tap = phase.end_tap;
#pragma unroll 1
    for (int t = phase.first_tap; t < end_tap; ++t, filters.next()) {
      const TapUse use = p.taps[t].use;
      const u64 filter = describe(filters.data() + member * BLOCKS * BOX_BYTES), run = describe(runs.data() + use.first_row * ROW_BYTES);
      filters.wait();
      if (use.begins_run) runs.wait();
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
          wgmma<T, FILTER_TRANSPOSED, false>(sums[block], advanced(filter, block * BOX_BYTES + slice * SLICE_BYTES<FILTER_TRANSPOSED>), advanced(run, slice * SLICE_BYTES<false>), true);
      wgmma_commit();
      wgmma_wait<1>();
      in_use.release();
      in_use = {use.ends_run ? runs.empty() : 0, p.resident ? 0 : filters.empty()};
      if (use.ends_run) runs.next();
    }
  }

  static DEVICE int result_pixel(const Params& p, const TapRange& phase, int cell) {
    u32 pixel = 0, pitch = 1;
    bool inside = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const int position = phase.first_cell[a] + p.grid.cells[a].peel(cell) * p.result_step[a];
      inside &= position < p.result_size[a];
      pixel += position * pitch, pitch *= p.result_size[a];
    }
    return inside && cell < p.batch ? int(pixel + cell * pitch) : -1;
  }

  // Turns the tile over in shared memory, a few cells at a time, so that each pixel's channels leave together.
  static DEVICE void store(const Params& p, const Sums& sums, Column& column, bool stores, const int* pixels, int warpgroup) {
    constexpr int ACROSS = CHANNELS / COUNT, ROW_STEP = WARPGROUP / ACROSS;
    char* const staged = shared_memory() + warpgroup * Staged::BYTES;
    const int thread = threadIdx.x % WARPGROUP, lane = lane_index(), warp_channel = thread / WARP * 16;
#pragma unroll
    for (int first = 0; first < CELLS; first += Staged::ROWS) {
      if (first) sync_threads(OWN_BARRIER + warpgroup, WARPGROUP);
#pragma unroll
      for (int row = 0; row < Staged::ROWS && first + row < CELLS; row += 16)
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
          const float* held = sums[block] + (first + row) / 2;
          const int channel = 64 * block + warp_channel;
          if constexpr (sizeof(T) == 2) {
            const u32 pairs[] = {pack<T>(held[0], held[1]), pack<T>(held[2], held[3]), pack<T>(held[4], held[5]), pack<T>(held[6], held[7])};
            store_matrices<true>(shared_address(staged) + Staged::offset(row + lane / 16 * 8 + lane % 8, channel + lane / 8 % 2 * 8), pairs);
          } else {
#pragma unroll
            for (int i = 0; i < 8; ++i) *Staged::at(staged, row + i / 4 * 8 + lane % 4 * 2 + i % 2, channel + i / 2 % 2 * 8 + lane / 4) = held[i];
          }
        }
      sync_threads(OWN_BARRIER + warpgroup, WARPGROUP);
      const auto row_of = [&](int i) { return thread / ACROSS + i * ROW_STEP; };
      store_pixels<Staged::ROWS / ROW_STEP>(
          p.epilogue, column, [&](int i) { return stores && first + i * ROW_STEP < CELLS ? pixels[first + row_of(i)] : -1; },
          [&](int i) { return load_vector<COUNT>(Staged::at(staged, row_of(i), thread % ACROSS * COUNT)); });
    }
  }
};
