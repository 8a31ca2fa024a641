// The forward pass (fprop) and the input gradient (dgrad) on Hopper. Strides, groups and phases all run in one launch.
//
//   GEMM view   M = a group's result channels, N = points, K = source channels x the phase's taps. The points are N
//               because wgmma's N is flexible, which lets a plan fit the tiles to the card.
//   Tile        A warpgroup holds WARPGROUP_M x TILE_N. The two consumer warpgroups are COOPERATIVE, one above the
//               other on the same points, or else play ping-pong. Blocks are persistent, and keep their channels for
//               life. Where tiles are too few for the card, a cluster of SPLITS blocks splits one tile's K.
//   Pipeline    Two TmaPipelines, each with a producer warp: one of filter tiles (A) and one of im2col boxes (B). The
//               plan's table of taps says when a box is loaded, and at which of its rows each tap starts: from a box for
//               every tap to one with a halo for all. A filter that fits is stationary: it is loaded once.
//   Bound by    the tensor cores, once halo reuse keeps the loads under L2's rate; by memory at 1x1.
#pragma once
#include <kernels/conv/im2col.cuh>
#include <kernels/kit/epilogue.cuh>
#include <kernels/kit/split_k.cuh>
#include <kernels/matmul/wgmma.cuh>

namespace conv::hopper {

struct TapUse { u16 first_row; u8 begins_box, ends_box; };  // `begins_box` counts the box's taps, in the first of them
struct alignas(4) Tap { TapUse use; u16 offset[3], filter_tap; };
struct FilterMaps { TensorMap whole, last_m; };
struct Phase { u16 first_tap, end_tap, boxes, first_position[3]; };

// The stages of both pipelines follow it.
struct alignas(1024) FpropDgradStorage {
  char staging[2 * M_FRAGMENT_BYTES];  // for each consumer warpgroup: a part of its tile, on the way out
  int pixels[2 * MAX_WGMMA_N];         // and the result's pixel for each point of its tile
  StageBarriers boxes[MAX_STAGES], filters[MAX_STAGES];
};

// A K tile is one tap of one chunk of the source channels. The last chunk has LAST_K_STEPS.
//
// TMA is slow to write zeros for what overhangs an array, so the last channels of each side have smaller boxes. What
// those leave in a stage is not multiplied, or reaches only results that are dropped.
template <class T, int RANK, bool DGRAD, int WARPGROUP_M, int TILE_N, bool COOPERATIVE, int SPLITS, int LAST_K_STEPS,
          class Epilogue>
struct FpropDgrad {
  static constexpr int THREADS = 3 * WARPGROUP, MIN_BLOCKS = 1, BOX_WARP = 8, FILTER_WARP = 9;
  static constexpr int TILE_M = COOPERATIVE ? 2 * WARPGROUP_M : WARPGROUP_M, M_FRAGMENTS = WARPGROUP_M / WGMMA_M;
  static constexpr int CHUNK = ROW_BYTES / sizeof(T), VECTOR = 16 / sizeof(T), ACROSS = WARPGROUP_M / VECTOR;
  static constexpr bool A_IN_REGISTERS = DGRAD && same_type<T, float>;  // dgrad's filter is transposed
  static constexpr bool SHORT_LAST = LAST_K_STEPS < K_TILE_STEPS;
  static constexpr int BOX_M = A_IN_REGISTERS ? 32 : 64, LAST_BYTES = LAST_K_STEPS * K_STEP_BYTES;
  static constexpr int WARPGROUP_BARRIER = 1, PING_PONG_BARRIER = 3, CONSUMER_BARRIER = 5;  // the first two are pairs
  using Accumulators = WarpgroupAccumulators<WARPGROUP_M, TILE_N>;
  using Staged = SwizzledTile<T, M_FRAGMENT_BYTES / sizeof(T) / WARPGROUP_M, WARPGROUP_M>;  // points x channels
  using Cluster = ClusterReduce<WARPGROUP_M + 4, SPLITS>;
  using Fragment = typename Epilogue::template Fragment<VECTOR>;
  static_assert(SPLITS == 1 || !COOPERATIVE);
  static_assert(LAST_K_STEPS == K_TILE_STEPS || (SPLITS == 1 && !A_IN_REGISTERS));

  struct Params {
    Im2colSource<RANK> source;
    TensorMap short_source;
    FilterMaps filter, short_filter;
    PointGrid<RANK> points;
    int result_size[RANK], result_step[RANK];
    int source_channels, result_channels, chunks, filter_taps, stationary;
    StageLayout box_stages, filter_stages;
    FastDivmod m_tiles, groups;
    FastDivmod samples;  // whose statistics are kept apart, so that a block keeps to one; or 1 for the whole batch
    int sample_images, sample_points;
    RotatingPhases rotation;
    PersistentScheduler scheduler;  // of the (N tile, phase) pairs, among the blocks that have the same channels and sample
    Tap taps[IM2COL_TAPS];
    Phase phases[IM2COL_PHASES];
    Epilogue epilogue;
  };

  struct Block {
    const Params& p;
    TmaPipeline boxes, filters;
    int first_m, group, sample, index;
    int first_chunk = p.chunks * Cluster::rank() / SPLITS, end_chunk = p.chunks * (Cluster::rank() + 1) / SPLITS;

    // Calls work(work tile, first point, phase).
    template <class Work> DEVICE void for_each_tile(Work work) const {
      p.scheduler.for_each(index, [&](int work_tile) {
        int n_tile = work_tile;
        const Phase& phase = p.phases[p.rotation.divmod(n_tile)];
        work(work_tile, sample * p.sample_points + n_tile * TILE_N, phase);
      });
    }
  };

  static DEVICE FpropDgradStorage& shared() { return *reinterpret_cast<FpropDgradStorage*>(shared_memory()); }

  static DEVICE void run(const Params& p) {
    const u32 base = shared_base();
    int index = blockIdx.x / SPLITS;
    const int first_m = p.m_tiles.divmod(index) * TILE_M, group = p.groups.divmod(index), sample = p.samples.divmod(index), warp = warp_index();
    const u32 boxes = base + OFFSET_OF(FpropDgradStorage, boxes), filters = base + OFFSET_OF(FpropDgradStorage, filters);
    Block block{p, {p.box_stages, base, boxes}, {p.filter_stages, base, filters}, first_m, group, sample, index};
    constexpr int WARPS = THREADS / WARP, WARPS_ON_A_TILE = COOPERATIVE ? 8 : 4;
    if (warp == WARPS - 1 && elect_one()) prefetch_maps(p);
    block.boxes.template init<WARPS>(warp, WARPS_ON_A_TILE), block.filters.template init<WARPS>(warp, WARPS_ON_A_TILE);
    publish_barriers();

    if (warp >= BOX_WARP) {
      setmaxnreg_dec<40>();
      if (warp == BOX_WARP) produce_boxes(block);
      if (warp == FILTER_WARP) produce_filters(block);
    } else {
      setmaxnreg_inc<232>();
      grid_dependency_sync();
      consume(block, warp / 4);
    }
  }

  // ---- The producers

  static DEVICE void prefetch_maps(const Params& p) {
    const auto prefetch = [&](const TensorMap& source, const FilterMaps& filter) {
      prefetch_tensor_map(source);
      if (p.result_channels >= BOX_M) prefetch_tensor_map(filter.whole);
      if (p.result_channels % BOX_M) prefetch_tensor_map(filter.last_m);
    };
    if (!SHORT_LAST || p.chunks > 1) prefetch(p.source.map, p.filter);
    if (SHORT_LAST) prefetch(p.short_source, p.short_filter);
  }

  static DEVICE void produce_boxes(Block& block) {
    const Params& p = block.p;
    block.for_each_tile([&](int, int first_point, const Phase& phase) {
      int at[RANK + 2];
      p.points.locate(at, first_point, p.source);
      const int first_tap = phase.first_tap, end_tap = phase.end_tap;
      int t = first_tap;
      at[0] = block.group * p.source_channels + block.first_chunk * CHUNK;
      NOT_UNROLLED for (int left = (block.end_chunk - block.first_chunk) * phase.boxes; left > 0; --left) {
        const Tap tap = p.taps[t];
        const bool is_short = SHORT_LAST && left <= phase.boxes;
        block.boxes.produce(p.source.box_points * (is_short ? LAST_BYTES : ROW_BYTES), [&](u32 stage, u32 barrier) {
          tma_load_im2col(stage, is_short ? p.short_source : p.source.map, barrier, at, tap.offset);
        });
        if ((t += tap.use.begins_box) == end_tap) t = first_tap, at[0] += CHUNK;
      }
    });
  }

  static DEVICE void produce_filters(Block& block) {
    const Params& p = block.p;
    const int rows = min(p.result_channels - block.first_m, TILE_M);
    TmaPipeline& filters = block.filters;
    const auto load_taps = [&](int first_tap, int end_tap) {
      int t = first_tap, k = block.first_chunk * CHUNK;
      NOT_UNROLLED for (int left = (block.end_chunk - block.first_chunk) * (end_tap - first_tap); left > 0; --left) {
        const int filter_tap = p.taps[t].filter_tap;
        const bool is_short = SHORT_LAST && left <= end_tap - first_tap;
        const FilterMaps& maps = is_short ? p.short_filter : p.filter;
        filters.template produce<A_IN_REGISTERS>(rows * (is_short ? LAST_BYTES : ROW_BYTES), [&](u32 stage, u32 barrier) {
          UNROLLED for (int row = 0; row < TILE_M; row += BOX_M) {
            const int m = block.first_m + row, at[] = {DGRAD ? m : k, filter_tap, DGRAD ? k : m, block.group};
            if (row < rows) tma_load(stage + row * ROW_BYTES, row + BOX_M <= rows ? maps.whole : maps.last_m, barrier, at);
          }
        });
        if (++t == end_tap) t = first_tap, k += CHUNK;
      }
    };
    if (!p.stationary)
      return block.for_each_tile([&](int, int, const Phase& phase) { load_taps(phase.first_tap, phase.end_tap); });
    load_taps(0, p.filter_taps);
    // The block must outlive the loads of taps that none of its phases waits for.
    for (int stage = 0; stage < p.filter_stages.stages; ++stage, filters.advance()) mbarrier_wait(filters.full_barrier(), 0);
  }

  // ---- The consumers

  static DEVICE void consume(Block& block, int warpgroup) {
    const Params& p = block.p;
    const int thread = threadIdx.x % WARPGROUP, member = COOPERATIVE ? warpgroup : 0;
    const int first_m = block.first_m + member * WARPGROUP_M, group_start = block.group * p.result_channels;
    const int own_channel = first_m + thread % ACROSS * VECTOR;
    const bool stores = own_channel < p.result_channels;
    Fragment fragment(p.epilogue, group_start + (stores ? own_channel : 0));
    int* const pixels = shared().pixels + MAX_WGMMA_N * warpgroup;

    int turn = 0;
    block.for_each_tile([&](int work_tile, int first_point, const Phase& phase) {
      if (!COOPERATIVE && turn++ % 2 != warpgroup) {  // the other warpgroup's tile
        block.boxes.advance(p.chunks * phase.boxes);
        if (!p.stationary) block.filters.advance(p.chunks * (phase.end_tap - phase.first_tap));
        return;
      }
      Accumulators accumulators;
      UNROLLED for (int row = 0; row < 2 * M_FRAGMENTS; ++row) {
        const int channel = min(first_m + row / 2 * WGMMA_M + channel_of(row % 2), p.result_channels - 1);
        const float bias = SPLITS == 1 && p.epilogue.has_bias() ? p.epilogue.bias(group_start + channel) : 0.0f;
        UNROLLED for (int n = 0; n < TILE_N / 4; ++n) accumulators[row / 2][accumulator_in_row(row % 2, n)] = bias;
      }
      pin(accumulators);
      if (!COOPERATIVE && work_tile != block.index) PingPong<PING_PONG_BARRIER>::wait(warpgroup);
      multiply(block, accumulators, phase, member, [&] {
        if (!COOPERATIVE && !p.scheduler.is_last(work_tile)) PingPong<PING_PONG_BARRIER>::hand_over(warpgroup);
        named_barrier_sync(WARPGROUP_BARRIER + warpgroup, WARPGROUP);  // the last tile's pixels have been read
        for (int n = thread; n < TILE_N; n += WARPGROUP) pixels[n] = result_pixel(block, phase, first_point + n);
      });
      if constexpr (SPLITS == 1) store(p, accumulators, fragment, stores, pixels, warpgroup);
      else lay_out_split(p, accumulators);
    });
    if constexpr (SPLITS > 1) reduce_splits(p, fragment, stores, group_start + own_channel);

    if constexpr (Epilogue::GATHERS_STATISTICS) {
      if (!COOPERATIVE) named_barrier_sync(WARPGROUP_BARRIER + warpgroup, WARPGROUP);  // for racecheck: see docs/contributing.md
      named_barrier_sync(CONSUMER_BARRIER, 2 * WARPGROUP);  // both staging tiles are free, and serve as scratch
      const int slot = (block.index * SPLITS + Cluster::rank()) * p.samples.value + block.sample;
      if constexpr (COOPERATIVE) {
        char* const scratch = shared().staging + warpgroup * Staged::BYTES;
        const int barrier = WARPGROUP_BARRIER + warpgroup;
        publish_statistics<ACROSS, WARPGROUP>(p.epilogue, fragment, stores, slot, thread, scratch, barrier);
      } else {
        publish_statistics<ACROSS, 2 * WARPGROUP>(p.epilogue, fragment, stores, slot, threadIdx.x, shared_memory(),
                                                  CONSUMER_BARRIER);
      }
    }
  }

  // The empty barriers of the stages that the MMAs in flight read.
  struct InUse {
    u32 box = 0, filter = 0;
    DEVICE void release() const { TmaPipeline::consumer_release(box), TmaPipeline::consumer_release(filter); }
  };

  // matmul::wgmma_main_loop, over two pipelines that advance at their own rates. `meanwhile` runs behind the last MMAs.
  template <class Meanwhile>
  static DEVICE void multiply(Block& block, Accumulators& accumulators, const Phase& phase, int member, Meanwhile meanwhile) {
    InUse in_use;
    const int chunks = block.end_chunk - block.first_chunk;
    if (block.p.stationary) block.filters.stage = phase.first_tap, block.filters.phase_bit = 0;
    // If untouched accumulators could reach the wait, ptxas would serialize the MMAs.
    if (chunks * (phase.end_tap - phase.first_tap) <= 0) return meanwhile();
    multiply_chunks<K_TILE_STEPS>(block, accumulators, phase, chunks - SHORT_LAST, member, in_use);
    if constexpr (SHORT_LAST) multiply_chunks<LAST_K_STEPS>(block, accumulators, phase, 1, member, in_use);
    meanwhile();
    wgmma_wait<0>();
    if constexpr (A_IN_REGISTERS) __syncwarp();  // one lane releases what all have read
    in_use.release();
    pin(accumulators);
  }

  // Every tap of some chunks. A small tile's speed is this loop's latency, so it is one loop, kept short.
  template <int K_STEPS>
  static DEVICE void multiply_chunks(Block& block, Accumulators& accumulators, const Phase& phase, int chunks,
                                     int member, InUse& in_use) {
    const Params& p = block.p;
    TmaPipeline &boxes = block.boxes, &filters = block.filters;
    const int first_tap = phase.first_tap, end_tap = phase.end_tap;
    const int other_taps = p.stationary ? p.filter_taps - (end_tap - first_tap) : 0;
    int t = first_tap;
    NOT_UNROLLED for (int left = chunks * (end_tap - first_tap); left > 0; --left) {
      const TapUse use = p.taps[t].use;
      const u32 a = filters.data() + member * M_FRAGMENTS * M_FRAGMENT_BYTES;
      const u64 b = make_descriptor(boxes.data() + use.first_row * ROW_BYTES);  // halo reuse is this one addition
      filters.consumer_wait();
      if (use.begins_box) boxes.consumer_wait();
      if constexpr (A_IN_REGISTERS) matmul::wgmma_k_tile_transposed_tf32(accumulators, a, b, [&] { in_use.release(); });
      else matmul::wgmma_k_tile<T, DGRAD, false, K_STEPS>(accumulators, a, b), in_use.release();
      in_use = {use.ends_box ? boxes.empty_barrier() : 0, p.stationary ? 0 : filters.empty_barrier()};
      if (use.ends_box) boxes.advance();
      filters.advance();
      if (++t == end_tap) t = first_tap, filters.stage += other_taps;
    }
  }

  // ---- The epilogue

  // Which of an M fragment's 64 channels this thread has in its upper (0) or its lower (1) accumulators.
  static DEVICE int channel_of(int half) {
    if constexpr (A_IN_REGISTERS) return matmul::transposed_tf32_row() + half;
    else return wgmma_warp_row() + 8 * half + accumulator_row(0, lane_index());
  }

  // Or -1, for a point in the padding or past the end.
  static DEVICE int result_pixel(const Block& block, const Phase& phase, int point) {
    const Params& p = block.p;
    u32 pixel = 0, pitch = 1;
    bool inside = true;
    UNROLLED for (int a = 0; a < RANK; ++a) {
      const int position = phase.first_position[a] + p.points.sizes[a].divmod(point) * p.result_step[a];
      inside &= position < p.result_size[a];
      pixel += position * pitch, pitch *= p.result_size[a];
    }
    return inside && point < (block.sample + 1) * p.sample_images ? int(pixel + point * pitch) : -1;
  }

  // Transposes the tile in shared memory, a few points at a time, so that each pixel's channels leave together.
  static DEVICE void store(const Params& p, const Accumulators& accumulators, Fragment& fragment, bool stores,
                           const int* pixels, int warpgroup) {
    constexpr int ROW_STEP = WARPGROUP / ACROSS, OWN_ROWS = Staged::ROWS / ROW_STEP;
    char* const staged = shared().staging + warpgroup * Staged::BYTES;
    const int thread = threadIdx.x % WARPGROUP, lane = lane_index(), warp_m = thread / WARP * MMA_M;
    const auto row_of = [&](int i) { return thread / ACROSS + i * ROW_STEP; };
    const auto pixel_of = [&](int i) { return stores && i * ROW_STEP < TILE_N ? pixels[row_of(i)] : -1; };
    RowBatch<OWN_ROWS, Epilogue, Fragment> batch(p.epilogue, fragment);
    UNROLLED for (int first = 0; first < TILE_N; first += Staged::ROWS) {
      if (first) named_barrier_sync(WARPGROUP_BARRIER + warpgroup, WARPGROUP);
      UNROLLED for (int row = 0; row < Staged::ROWS && first + row < TILE_N; row += 16)
        UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m) {
          const float* eight = accumulators[m] + (first + row) / 2;  // this thread's, of 16 points
          if constexpr (sizeof(T) == 2) {
            u32 matrices[4];
            UNROLLED for (int i = 0; i < 4; ++i) matrices[i] = pack<T>(eight[2 * i], eight[2 * i + 1]);
            const u32 address = shared_address(staged);
            const int point = row + 8 * matrix_half<true>(lane / 8) + lane % 8;
            const int channel = WGMMA_M * m + warp_m + matrix_row<true>(lane / 8);
            stmatrix<true>(address + Staged::offset(point, channel), matrices);
          } else {
            UNROLLED for (int i = 0; i < 8; ++i) {
              const int point = row + accumulator_column(i, lane);
              *Staged::at(staged, point, WGMMA_M * m + channel_of(i / 2 % 2)) = eight[i];
            }
          }
        }
      named_barrier_sync(WARPGROUP_BARRIER + warpgroup, WARPGROUP);
      if (!first) {
        UNROLLED for (int i = 0; i < OWN_ROWS; ++i) batch.fetch(i, pixel_of(i));
        if constexpr (FETCHES<Fragment>) {  // so that the tile waits for memory once, and not for each few points
          constexpr int SHARERS = 4;  // of the two sectors that a miss fetches; each takes other rows
#pragma unroll 4
          for (int i = OWN_ROWS + thread % SHARERS; i < TILE_N / ROW_STEP; i += SHARERS)
            if (const int pixel = pixel_of(i); pixel >= 0) fragment.prefetch(p.epilogue, pixel);
        }
      }
      const auto values_of = [&](int i) { return load_vector<VECTOR>(Staged::at(staged, row_of(i), thread % ACROSS * VECTOR)); };
      batch.store(values_of, [&](int i) {
        if (first + Staged::ROWS < TILE_N) batch.fetch(i, pixel_of(first / ROW_STEP + OWN_ROWS + i));
      });
    }
  }

  // A split tile is its block's only one, so its accumulators can take the stages' place.
  static DEVICE Cluster cluster_of(const Params& p) {
    return {reinterpret_cast<float*>(shared_memory() + p.box_stages.offset)};
  }

  static DEVICE void lay_out_split(const Params& p, const Accumulators& accumulators) {
    named_barrier_sync(WARPGROUP_BARRIER, WARPGROUP);
    UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m)
      UNROLLED for (int i = 0; i < TILE_N / 2; ++i)
        *cluster_of(p).at(accumulator_column(i, lane_index()), WGMMA_M * m + channel_of(i / 2 % 2)) = accumulators[m][i];
  }

  // Each block of the cluster adds up and stores its share of the points, with both warpgroups.
  static DEVICE void reduce_splits(const Params& p, Fragment& fragment, bool stores, int channel) {
    const Cluster cluster = cluster_of(p);
    float bias[VECTOR];
    UNROLLED for (int i = 0; i < VECTOR; ++i) bias[i] = stores && p.epilogue.has_bias() ? p.epilogue.bias(channel + i) : 0.0f;
    cluster.publish(CONSUMER_BARRIER, 2 * WARPGROUP);
#pragma unroll 2
    for (int row = threadIdx.x / ACROSS; row < TILE_N / SPLITS; row += 2 * WARPGROUP / ACROSS) {
      const int n = row * SPLITS + cluster.rank(), pixel = shared().pixels[n];
      if (!stores || pixel < 0) continue;
      const auto fetched = fragment.fetch(p.epilogue, pixel);
      Vector<float, VECTOR> totals = cluster.template total<VECTOR>(n, threadIdx.x % ACROSS * VECTOR);
      UNROLLED for (int i = 0; i < VECTOR; ++i) totals[i] += bias[i];
      fragment.store(p.epilogue, pixel, convert<T>(totals), fetched);
    }
    cluster.finish();
  }
};
}  // namespace conv::hopper
