// The forward pass (fprop) and the input gradient (dgrad) of layers with few channels in a group.
//
//   GEMM view   M = points, N = a bundle's result channels, K = (tap, source channel) in vectors of 16 bytes. Any two
//               vectors make a K step, so 8 or 24 channels waste nothing.
//   Tile        A block has warps_m x warps_n warps, and a warp a stack of ROWS M fragments by WARP_N channels. REUSE taps
//               that lie one above the other share ROWS + REUSE - 1 fragments of A. A strided dgrad runs every phase.
//   Pipeline    The filter is stationary, boxes pass through pipeline.cuh, and the accumulators go straight from their
//               registers to the epilogue.
//   Bound by    memory up to about 32 channels, and then by the rate of mma.sync.
#pragma once
#include <kernels/conv/narrow/filter.cuh>
#include <kernels/conv/narrow/pipeline.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::narrow {

constexpr int MAX_PHASES = 16;

// Point p of a phase is the result's pixel p * result_step + (x, y, z), and its K is these entries of the K table.
struct Phase { int x, y, z, first_vector, vectors; };

// Where a vector of K lies, in bytes from a point's pointer and from a filter's row. The K table follows the filter in
// shared memory. The main loop reads one K step ahead, so it ends with repeats.
struct KOffsets { int pixel, filter; };
constexpr int K_TABLE_REPEATS = 2;

// If MERGED, a bundle has several groups.
template <class T, class Loader, int MAX_THREADS, int ROWS, int WARP_N, int REUSE, int WEIGHT_WIDTH, bool MERGED, class Epilogue>
struct FpropDgrad {
  using Order = ChannelOrder<WARP_N>;
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1, N_FRAGMENTS = Order::N_FRAGMENTS, WIDTH = Order::WIDTH;
  using Fragment = typename Epilogue::template Fragment<WIDTH>;
  using RowAccumulators = float[N_FRAGMENTS][4];
  using Accumulators = RowAccumulators[ROWS];

  struct Params {
    Pipeline<Loader, 1> pipeline;
    StationaryFilter<T, WARP_N, WEIGHT_WIDTH> filter;
    Epilogue epilogue;
    Coord result_size, result_step;
    int result_channels;
    FastDivmod warps_n, bundle_warp_tiles, tap_vectors;
    int warps_m, k_vectors, phase_count;
    int reuse_bytes;  // in the filter, from a tap to the one that reads the next row of pixels
    FastDivmod group_results, bundle_groups;
    int group_sources;
    Phase phases[MAX_PHASES];
    Tap taps[MAX_TAPS];
  };

  static DEVICE KOffsets* k_table(const Params& p) { return reinterpret_cast<KOffsets*>(p.filter.data() + p.filter.bytes); }
  static DEVICE int row_pitch(const Params& p) { return p.pipeline.operands[0].pitch.y; }
  static DEVICE float& at(Accumulators& all, int i) { return all[i / 4 / N_FRAGMENTS][i / 4 % N_FRAGMENTS][i % 4]; }

  static DEVICE void fill_k_table(const Params& p) {
    for (int index = threadIdx.x; index < p.k_vectors + K_TABLE_REPEATS; index += blockDim.x) {
      int tap = min(index, p.k_vectors - 1);
      const int offset = p.tap_vectors.divmod(tap) * VECTOR_BYTES;
      k_table(p)[index] = {p.taps[tap].pixel_offset + offset, p.taps[tap].filter_tap * p.filter.tap_bytes() + offset};
    }
  }

  // The MMAs of a K step of two VECTORS, or of a last odd one.
  template <int VECTORS> static DEVICE void multiply(const Params& p, Accumulators& accumulators, u32 pixels, u32 filter) {
    u32 b[REUSE][2 * N_FRAGMENTS];
    UNROLLED for (int tap = 0; tap < REUSE; ++tap)
      load_b_fragments<false>(b[tap], filter + tap * p.reuse_bytes, MMA_N * p.filter.row_bytes);
    UNROLLED for (int source_row = 0; source_row < ROWS + REUSE - 1; ++source_row) {
      u32 a[2 * VECTORS];
      ldmatrix<false>(a, pixels + source_row * row_pitch(p));
      round_fragments<T, Loader>(a);
      UNROLLED for (int tap = REUSE - 1; tap >= 0; --tap) {
        const int row = source_row - tap;
        if (row < 0 || row >= ROWS) continue;
        UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n) {
          if constexpr (VECTORS == 2) mma<T>(accumulators[row][n], a, b[tap][2 * n], b[tap][2 * n + 1]);
          else mma_half_k<T>(accumulators[row][n], a[0], a[1], b[tap][2 * n]);
        }
      }
    }
  }

  static DEVICE void main_loop(const Params& p, const Phase& phase, Accumulators& accumulators, u32 pixels, u32 filter) {
    const KOffsets* for_a = k_table(p) + phase.first_vector + matrix_half<true>(lane_index() / 8);
    const KOffsets* for_b = k_table(p) + phase.first_vector + matrix_half<false>(lane_index() / 8);
    KOffsets next = {for_a->pixel, for_b->filter};
    const auto k_step = [&] {
      const KOffsets now = next;
      next = {(for_a += 2)->pixel, (for_b += 2)->filter};
      multiply<2>(p, accumulators, pixels + now.pixel, filter + now.filter);
    };
    if (phase.vectors >= 2) {
      k_step();  // apart from the loop, so that it adds to the constant zero and no register is cleared
      NOT_UNROLLED for (int left = phase.vectors - 2; left >= 2; left -= 2) k_step();
    }
    if (phase.vectors % 2) multiply<1>(p, accumulators, pixels + next.pixel, filter + next.filter);
  }

  // The main loop for one row, masked to one group's source channels, which begin at the bundle's `first_source`.
  static DEVICE void masked_loop(const Params& p, const Phase& phase, RowAccumulators& accumulators, u32 pixels, u32 filter,
                                 int first_source, u32 lane) {
    constexpr int PER_WORD = 4 / sizeof(T);
    const auto mask = [&](int vector) {
      const bool exists = vector < phase.vectors;
      const u32 low = (p.tap_vectors.divmod(vector) * 4 + lane % 4) * PER_WORD - first_source, high = low + PER_WORD - 1;
      return (exists && low < p.group_sources ? 0xFFFFu : 0) | (exists && high < p.group_sources ? 0xFFFF0000u : 0);
    };
    const KOffsets* table = k_table(p) + phase.first_vector;
    NOT_UNROLLED for (int vector = 0; vector < phase.vectors; vector += 2) {
      // A last odd vector goes with itself, masked out on both sides.
      const auto offsets = [&](int half) { return table[min(vector + half, phase.vectors - 1)]; };
      const u32 masks[] = {mask(vector), mask(vector + 1)};
      NOT_UNROLLED for (int tap = 0; tap < REUSE; ++tap) {
        u32 b[2 * N_FRAGMENTS], a[4];
        const u32 weights = filter + offsets(matrix_half<false>(lane / 8)).filter + tap * p.reuse_bytes;
        load_b_fragments<false>(b, weights, MMA_N * p.filter.row_bytes);
        ldmatrix<false>(a, pixels + offsets(matrix_half<true>(lane / 8)).pixel + tap * row_pitch(p));
        round_fragments<T, Loader>(a);
        UNROLLED for (int i = 0; i < 4; ++i) a[i] &= masks[matrix_half<true>(i)];
        UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n) mma<T>(accumulators[n], a, b[2 * n], b[2 * n + 1] & masks[1]);
      }
    }
  }

  // The zeros of a block-diagonal filter turn a NaN or infinity into NaN in all of a pixel's groups. A stack that has one
  // is multiplied again, a group at a time and in the same order. Its rows rotate, so that no register is indexed.
  static DEVICE void repair(const Params& p, const Phase& phase, Accumulators& accumulators, u32 pixels, u32 filter,
                            int first_n) {
    NonFiniteProbe probe;
    UNROLLED for (int row = 0; row < ROWS; ++row) probe.take(accumulators[row][0][0], accumulators[row][0][2]);
    if (!any_in_warp(probe.found())) return;
    const u32 lane = opaque(lane_index());
    first_n = opaque(first_n);
    NOT_UNROLLED for (int row = 0; row < ROWS; ++row) {
      UNROLLED for (int i = 0; i < (ROWS - 1) * N_FRAGMENTS * 4; ++i) at(accumulators, i) = at(accumulators, i + N_FRAGMENTS * 4);
      NOT_UNROLLED for (int group = p.group_results.divide(first_n); group * p.group_results.value < first_n + WARP_N; ++group) {
        RowAccumulators exact = {};
        int bundle = group;
        masked_loop(p, phase, exact, pixels + row * row_pitch(p), filter, p.bundle_groups.divmod(bundle) * p.group_sources, lane);
        UNROLLED for (int i = 0; i < N_FRAGMENTS * 4; ++i) {
          const int channel = first_n + Order::channel_of(i / 4, lane % 4) + i % 2;
          if (channel >= group * p.group_results.value) accumulators[ROWS - 1][i / 4][i % 4] = exact[i / 4][i % 4];
        }
      }
    }
  }

  // This lane's adjacent channels of one pixel, rounded.
  static DEVICE Vector<T, WIDTH> channels_of(const RowAccumulators& row, int half) {
    Vector<Vector<T, 2>, WIDTH / 2> pairs;
    UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n)
      pairs[n] = convert<T>(Vector<float, 2>{{row[n][2 * half], row[n][2 * half + 1]}});
    if constexpr (N_FRAGMENTS == 3) {
      UNROLLED for (int n = 0; n < N_FRAGMENTS; ++n) {
        const Vector<T, 2> last = shuffle(pairs[n], lane_index() | 3);
        if (n == 0 || lane_index() % 4 == n) pairs[3] = last;
      }
    }
    return bit_cast<Vector<T, WIDTH>>(pairs);
  }

  // A column of the result's pixels. A lane has accumulators of two: one in each half of the M fragments.
  struct Target {
    int top_pixel, rows_below;  // rows of the result from the top pixel down
    typename Fragment::Fetched fetched[ROWS];

    DEVICE bool has(const Params& p, int row) const { return row * p.result_step.y < rows_below; }
    DEVICE int pixel(const Params& p, int row) const { return top_pixel + row * (p.result_step.y * p.result_size.x); }
    DEVICE void fetch(const Params& p, Fragment& fragment) {
      UNROLLED for (int row = 0; row < ROWS; ++row) fetched[row] = fragment.fetch(p.epilogue, has(p, row) ? pixel(p, row) : 0);
    }
    DEVICE void store(const Params& p, Fragment& fragment, const Accumulators& accumulators, int half) const {
      Vector<T, WIDTH> values[ROWS];
      UNROLLED for (int row = 0; row < ROWS; ++row) values[row] = channels_of(accumulators[row], half);
      UNROLLED for (int row = 0; row < ROWS; ++row) {
        if (!has(p, row)) break;
        fragment.store(p.epilogue, pixel(p, row), values[row], fetched[row]);
      }
    }
  };
  // Where the registers allow, what the epilogue reads is on its way during the main loop.
  static constexpr int SPARE_REGISTERS = 65536 / THREADS - (4 * ROWS + 2 * REUSE) * N_FRAGMENTS - 80;
  static constexpr bool FETCHES_EARLY = 2 * int(sizeof(Target::fetched) / 4) <= SPARE_REGISTERS;

  // Lane l knows the point of the stack's column l, and tells the lanes that have that column's accumulators.
  static DEVICE void locate(const Params& p, Target (&targets)[2], const Coord& point, const Phase& phase, bool repeated,
                            bool has_channels) {
    const Coord &size = p.result_size, &step = p.result_step;
    const u32 x = point.x * step.x + phase.x, y = point.y * step.y + phase.y, z = point.z * step.z + phase.z;
    const bool exists = !repeated && x < size.x && z < size.z && point.sample < size.sample;
    const int pixel = ((point.sample * size.z + z) * size.y + y) * size.x + x, rows = exists ? size.y - y : 0;
    UNROLLED for (int half = 0; half < 2; ++half) {
      targets[half].top_pixel = shuffle(pixel, accumulator_row(2 * half, lane_index()));
      targets[half].rows_below = shuffle(rows, accumulator_row(2 * half, lane_index())) * has_channels;
    }
  }

  // Merges the statistics of a warp's quads, and then of the warps along M, in a fixed order. The kit's version would
  // need their count at compile time.
  static DEVICE void publish(const Params& p, Fragment& fragment, bool has_channels) {
    auto total = fragment.statistics();
    NOT_UNROLLED for (int gap = 4; gap < WARP; gap *= 2) total.merge(shuffle(total, lane_index() ^ gap));
    auto* own = reinterpret_cast<decltype(total)*>(first_stage()) + warp_index() * 4 + lane_index();
    __syncthreads();
    if (lane_index() < 4) *own = total;
    __syncthreads();
    if (threadIdx.x / WARP >= p.warps_n.value || lane_index() >= 4 || !has_channels) return;
    NOT_UNROLLED for (int warp_m = 1; warp_m < p.warps_m; ++warp_m) total.merge(own[warp_m * p.warps_n.value * 4]);
    fragment.publish(p.epilogue, blockIdx.y, total);
  }

  static DEVICE void run(const Params& p) {
    preload_params(p);
    p.pipeline.init();
    p.filter.init();
    fill_k_table(p);
    p.pipeline.start();

    const Operand<Loader>& source = p.pipeline.operands[0];
    const int lane = lane_index(), first_warp_tile = blockIdx.x * p.warps_n.value;
    int warp_m = warp_index();
    const int warp_n = p.warps_n.divmod(warp_m), first_n = (first_warp_tile + warp_n) * WARP_N;

    p.filter.load(source.window() * source.window_channels, first_warp_tile * WARP_N);
    grid_dependency_sync();
    float bias[N_FRAGMENTS][2] = {};
    if (p.epilogue.has_bias()) {
      UNROLLED for (int i = 0; i < 2 * N_FRAGMENTS; ++i)
        bias[i / 2][i % 2] = p.epilogue.bias(min(first_n + Order::channel_of(i / 2, lane % 4) + i % 2, p.result_channels - 1));
    }
    const int channel = first_n + lane % 4 * WIDTH;
    const bool has_channels = lane % 4 * WIDTH < WARP_N && channel < p.result_channels;
    Fragment fragment(p.epilogue, has_channels ? channel : 0);
    __syncthreads();

    const int filter_row = warp_n * WARP_N + matrix_row<false>(lane / 8) + lane % 8;
    const u32 filter = shared_address(p.filter.data()) + filter_row * p.filter.row_bytes;
    const int bundle_offset = p.bundle_warp_tiles.divide(warp_n) * p.filter.tap_bytes();
    p.pipeline.for_each_stack(warp_m, p.warps_m, [&](u32 stage, const Coord& corner, int stack) {
      const int column = stack * STACK_COLUMNS + lane % STACK_COLUMNS;
      const Coord top = p.pipeline.tiling.template top_of<ROWS>(column);
      const u32 pixels = stage + source.offset_of(top) + bundle_offset;
      const Coord point = {corner.x + top.x, corner.y + top.y, corner.z + top.z, corner.sample + top.sample};
      NOT_UNROLLED for (int phase_index = 0; phase_index < p.phase_count; ++phase_index) {
        const Phase& phase = p.phases[phase_index];
        Target targets[2];
        locate(p, targets, point, phase, column >= p.pipeline.tiling.columns, has_channels);
        if constexpr (FETCHES_EARLY) targets[0].fetch(p, fragment), targets[1].fetch(p, fragment);
        Accumulators accumulators = {};
        main_loop(p, phase, accumulators, pixels, filter);
        if constexpr (MERGED) repair(p, phase, accumulators, pixels, filter, first_n);
        if (p.epilogue.has_bias()) {
          UNROLLED for (int i = 0; i < ROWS * N_FRAGMENTS * 4; ++i) at(accumulators, i) += bias[i / 4 % N_FRAGMENTS][i % 2];
        }
        UNROLLED for (int half = 0; half < 2; ++half) {
          if constexpr (!FETCHES_EARLY) targets[half].fetch(p, fragment);
          targets[half].store(p, fragment, accumulators, half);
        }
      }
    });
    if constexpr (Epilogue::GATHERS_STATISTICS) publish(p, fragment, has_channels);
  }
};
}  // namespace conv::narrow
