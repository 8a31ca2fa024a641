// The forward pass and the input gradient on Hopper. Strides, groups and phases all run in one launch.
//
//   GEMM view   M = a group's result channels, N = cells, K = source channels x the phase's taps. Cells are the
//               columns because wgmma's N is flexible, which lets a plan fit the tiles to the card.
//   Tile        A warpgroup holds 64 BLOCKS channels x CELLS cells. With TEAM = 2 the two consumer warpgroups share
//               their cells; with TEAM = 1 they take tiles in turn, and one stores while the other multiplies. A block
//               keeps its channels for life. Where tiles are too few to fill the card, a cluster of SPLITS blocks takes
//               one tile, and its blocks share the source channels out.
//   Pipeline    One warp feeds a ring of pixel runs and another a ring of filter tiles, both through TMA.
//               The plan's table of taps says when a run is loaded, and at which of its rows each tap starts: from a
//               load for every tap (im2col) to one load with a halo for all. A filter that fits stays resident.
//   Bound by    the tensor cores, once halo reuse keeps the loads under L2's rate; by memory at 1x1.
#pragma once
#include <kernels/kit/tiles.cuh>
#include <kernels/conv/hopper/cluster_sum.cuh>
#include <kernels/conv/hopper/turned.cuh>
#include <kernels/kit/epilogue.cuh>

constexpr int MAX_TAPS = 64, MAX_PHASES = 64;

struct TapUse { u16 first_row; u8 begins_run, ends_run; };  // `begins_run` counts the run's taps, in the first of them
struct alignas(4) Tap { TapUse use; u16 offset[3], filter_tap; };
struct TapRange { u16 first_tap, end_tap, runs, first_cell[3]; };  // one phase

// The source channels come in chunks of four 32-byte slices, and the last chunk has LAST_SLICES.
template <class T, int RANK, bool FILTER_TRANSPOSED, int BLOCKS, int CELLS, int TEAM, int SPLITS, int LAST_SLICES, class Epilogue> struct HopperGather {
  static constexpr int THREADS = 3 * WARPGROUP, MIN_BLOCKS = 1;
  static constexpr int DEPTH = ROW_BYTES / sizeof(T), CHANNELS = 64 * BLOCKS, COUNT = 16 / sizeof(T), ACROSS = CHANNELS / COUNT;
  static constexpr bool TURNED = FILTER_TRANSPOSED && sizeof(T) == 4;  // the filter passes through registers
  static constexpr int BOX_CHANNELS = TURNED ? 32 : 64;
  // Shared memory: each warpgroup's staging tile, then its cells' pixels, then the barriers. The rings follow.
  using Staged = Tile<T, BOX_BYTES / sizeof(T) / CHANNELS, CHANNELS>;
  static constexpr int PIXELS_AT = 2 * Staged::BYTES, BARRIERS_AT = PIXELS_AT + 2 * 256 * sizeof(int);
  static constexpr int OWN_BARRIER = 1, TURN_BARRIER = 3, CONSUMER_BARRIER = 5;
  using Sums = float[BLOCKS][CELLS / 2];
  using SplitSums = ClusterSum<CHANNELS + 4, SPLITS>;
  using Column = typename Epilogue::template Column<COUNT>;
  static_assert(SPLITS == 1 || TEAM == 1);
  static_assert(LAST_SLICES == 4 || (SPLITS == 1 && !TURNED));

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
    int first_chunk = p.chunks * SplitSums::rank() / SPLITS, end_chunk = p.chunks * (SplitSums::rank() + 1) / SPLITS;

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
    int index = blockIdx.x / SPLITS;
    const int first_channel = p.channel_tiles.peel(index) * TEAM * CHANNELS, group = p.groups.peel(index), warp = warp_index();
    Worker worker{p, {p.runs, base, base + BARRIERS_AT}, {p.filters, base, base + BARRIERS_AT + Ring::BARRIER_BYTES}, first_channel, group, index};
    if (warp == 11 && is_elected()) prefetch_tensor_map(p.source.map), prefetch_tensor_map(p.filter);
    worker.runs.template init<12>(warp, 4 * TEAM), worker.filters.template init<12>(warp, 4 * TEAM);
    fence_async_proxy();
    __syncthreads();
    follow_previous_kernel();

    if (warp >= 8) {
      shrink_registers<40>();
      if (warp == 8) load_runs(worker);
      if (warp == 9) load_filters(worker);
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
      const int first_tap = phase.first_tap, end_tap = phase.end_tap;
      int t = first_tap;
      at[0] = worker.group * p.source_channels + worker.first_chunk * DEPTH;
#pragma unroll 1
      for (int left = (worker.end_chunk - worker.first_chunk) * phase.runs; left > 0; --left) {
        const Tap tap = p.taps[t];
        worker.runs.fill(p.source.load_bytes, [&](u32 stage, u32 barrier) { load_pixels(stage, p.source.map, barrier, at, tap.offset); });
        if ((t += tap.use.begins_run) == end_tap) t = first_tap, at[0] += DEPTH;
      }
    });
  }

  static DEVICE void load_filters(Worker& worker) {
    const Params& p = worker.p;
    Ring& ring = worker.filters;
    const auto load_taps = [&](int first_tap, int end_tap) {
      int t = first_tap, summed = worker.first_chunk * DEPTH;
#pragma unroll 1
      for (int left = (worker.end_chunk - worker.first_chunk) * (end_tap - first_tap); left > 0; --left) {
        const int filter_tap = p.taps[t].filter_tap;
        ring.template fill<TURNED>(BLOCKS * TEAM * BOX_BYTES, [&](u32 stage, u32 barrier) {
#pragma unroll
          for (int channel = 0; channel < TEAM * CHANNELS; channel += BOX_CHANNELS) {
            const int kept = worker.first_channel + channel;
            const int at[] = {FILTER_TRANSPOSED ? kept : summed, filter_tap, FILTER_TRANSPOSED ? summed : kept, worker.group};
            load_box(stage + channel * ROW_BYTES, p.filter, barrier, at);
          }
        });
        if (++t == end_tap) t = first_tap, summed += DEPTH;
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
    const int own_channel = first_channel + thread % ACROSS * COUNT;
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
        const int channel = min(first_channel + row / 2 * 64 + summed_channel(row % 2), p.result_channels - 1);
        const float bias = SPLITS == 1 && p.epilogue.has_bias() ? p.epilogue.bias(group_start + channel) : 0.0f;
#pragma unroll
        for (int i = 0; i < CELLS / 4; ++i) sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] = bias;
      }
      pin(sums);
      if (TEAM == 1 && item != worker.walker) sync_threads(TURN_BARRIER + warpgroup, 2 * WARPGROUP);
      multiply(worker, sums, phase, member, [&] {
        if (TEAM == 1 && item + p.walkers < p.items) signal_threads(TURN_BARRIER + 1 - warpgroup, 2 * WARPGROUP);
        sync_threads(OWN_BARRIER + warpgroup, WARPGROUP);  // the last tile's pixels have been read
        for (int cell = thread; cell < CELLS; cell += WARPGROUP) pixels[cell] = result_pixel(p, phase, first_cell + cell);
      });
      if constexpr (SPLITS == 1) store(p, sums, column, stores, pixels, warpgroup);
      else lay_out(p, sums);
    });
    if constexpr (SPLITS > 1) store_share(p, column, stores, group_start + own_channel);

    if constexpr (Epilogue::GATHERS_STATISTICS) {
      // Once both warpgroups are done, their staging tiles serve as scratch.
      sync_threads(CONSUMER_BARRIER, 2 * WARPGROUP);
      char* const scratch = shared_memory() + warpgroup * Staged::BYTES;
      if constexpr (TEAM == 1) publish_statistics<ACROSS, 2 * WARPGROUP>(p.epilogue, column, stores, worker.walker * SPLITS + SplitSums::rank(), threadIdx.x, shared_memory(), CONSUMER_BARRIER);
      else publish_statistics<ACROSS, WARPGROUP>(p.epilogue, column, stores, worker.walker, thread, scratch, OWN_BARRIER + warpgroup);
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
    const int chunks = worker.end_chunk - worker.first_chunk;
    if (p.resident) worker.filters.stage = phase.first_tap, worker.filters.lap = 0;
    // If sums that no product has touched could reach the wait, ptxas would serialize the products.
    if (chunks * (phase.end_tap - phase.first_tap) <= 0) return meanwhile();
    multiply_chunks<4>(worker, sums, phase, chunks - (LAST_SLICES < 4), member, in_use);
    if constexpr (LAST_SLICES < 4) multiply_chunks<LAST_SLICES>(worker, sums, phase, 1, member, in_use);
    meanwhile();
    wgmma_wait<0>();
    if constexpr (TURNED) __syncwarp();  // one lane releases what all have read
    in_use.release();
    pin(sums);
  }

  // Every tap of some chunks, over SLICES x 32 bytes of each. A small tile's speed is this loop's latency, so it is
  // one loop, kept short.
  template <int SLICES> static DEVICE void multiply_chunks(Worker& worker, Sums& sums, const TapRange& phase, int chunks, int member, InUse& in_use) {
    const Params& p = worker.p;
    Ring &runs = worker.runs, &filters = worker.filters;
    const int first_tap = phase.first_tap, end_tap = phase.end_tap, other_taps = p.resident ? p.filter_taps - (end_tap - first_tap) : 0;
    int t = first_tap;
#pragma unroll 1
    for (int left = chunks * (end_tap - first_tap); left > 0; --left) {
      const TapUse use = p.taps[t].use;
      const u32 filter = filters.data() + member * BLOCKS * BOX_BYTES;
      const u64 run = describe(runs.data() + use.first_row * ROW_BYTES);
      filters.wait();
      if (use.begins_run) runs.wait();
      if constexpr (TURNED) {
        multiply_turned(sums, filter, run, [&] { in_use.release(); });
      } else {
        wgmma_begin();
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
          for (int block = 0; block < BLOCKS; ++block)
            wgmma<T, FILTER_TRANSPOSED, false>(sums[block], advanced(describe(filter), block * BOX_BYTES + slice * SLICE_BYTES<FILTER_TRANSPOSED>), advanced(run, slice * SLICE_BYTES<false>));
        wgmma_commit();
        wgmma_wait<1>();
        in_use.release();
      }
      in_use = {use.ends_run ? runs.empty() : 0, p.resident ? 0 : filters.empty()};
      if (use.ends_run) runs.next();
      filters.next();
      if (++t == end_tap) t = first_tap, filters.stage += other_taps;
    }
  }

  // Which of a block's 64 channels this thread sums in the first or the second of its rows.
  static DEVICE int summed_channel(int row) {
    return TURNED ? turned_channel() + row : threadIdx.x % WARPGROUP / WARP * 16 + row * 8 + lane_index() / 4;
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
    constexpr int ROW_STEP = WARPGROUP / ACROSS;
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
          if constexpr (sizeof(T) == 2) {
            const u32 pairs[] = {pack<T>(held[0], held[1]), pack<T>(held[2], held[3]), pack<T>(held[4], held[5]), pack<T>(held[6], held[7])};
            store_matrices<true>(shared_address(staged) + Staged::offset(row + lane / 16 * 8 + lane % 8, 64 * block + warp_channel + lane / 8 % 2 * 8), pairs);
          } else {
#pragma unroll
            for (int i = 0; i < 8; ++i) *Staged::at(staged, row + i / 4 * 8 + lane % 4 * 2 + i % 2, 64 * block + summed_channel(i / 2 % 2)) = held[i];
          }
        }
      sync_threads(OWN_BARRIER + warpgroup, WARPGROUP);
      const auto row_of = [&](int i) { return thread / ACROSS + i * ROW_STEP; };
      store_pixels<Staged::ROWS / ROW_STEP>(
          p.epilogue, column, [&](int i) { return stores && first + i * ROW_STEP < CELLS ? pixels[first + row_of(i)] : -1; },
          [&](int i) { return load_vector<COUNT>(Staged::at(staged, row_of(i), thread % ACROSS * COUNT)); });
    }
  }

  // A split tile is its block's only one, so its sums can take the rings' place.
  static DEVICE SplitSums split_sums(const Params& p) { return {reinterpret_cast<float*>(shared_memory() + p.runs.offset)}; }

  static DEVICE void lay_out(const Params& p, const Sums& sums) {
    sync_threads(OWN_BARRIER, WARPGROUP);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
#pragma unroll
      for (int i = 0; i < CELLS / 2; ++i) *split_sums(p).at(i / 4 * 8 + lane_index() % 4 * 2 + i % 2, 64 * block + summed_channel(i / 2 % 2)) = sums[block][i];
  }

  // Each block of the cluster adds up and stores its share of the cells, with both warpgroups.
  static DEVICE void store_share(const Params& p, Column& column, bool stores, int channel) {
    const SplitSums sums = split_sums(p);
    const int* const pixels = reinterpret_cast<int*>(shared_memory() + PIXELS_AT);
    float bias[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) bias[i] = stores && p.epilogue.has_bias() ? p.epilogue.bias(channel + i) : 0.0f;
    sums.share(CONSUMER_BARRIER, 2 * WARPGROUP);
#pragma unroll 2
    for (int row = threadIdx.x / ACROSS; row < CELLS / SPLITS; row += 2 * WARPGROUP / ACROSS) {
      const int cell = row * SPLITS + sums.rank();
      const int pixel = pixels[cell];
      if (!stores || pixel < 0) continue;
      const auto fetched = column.fetch(p.epilogue, pixel);
      Vector<float, COUNT> totals = sums.template total<COUNT>(cell, threadIdx.x % ACROSS * COUNT);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) totals[i] += bias[i];
      column.store(p.epilogue, pixel, convert<T>(totals), fetched);
    }
    sums.finish();
  }
};
