// The forward pass and the input gradient of layers with few channels in a group.
//
// GEMM view: M is pixels, N is a bundle's result channels, and K is (tap, source channel), in chunks of 16 bytes. Any
//   two chunks make one step of mma, so 8 or 24 channels waste nothing.
// Tile: a warp sums a strip of 16 columns by ROWS rows, for a piece of 8 * TILES channels. REUSE taps that lie one above
//   the other share ROWS + REUSE - 1 rows of fragments. A strided input gradient does so once for each phase.
// Pipeline: the filter stays in shared memory, tiles pass through the ring of tiles.cuh, and results go from the
//   registers straight to the epilogue.
// Bound by: memory up to about 32 channels, and then by the rate of mma.sync.
#pragma once
#include <kernels/conv/narrow/filter.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::narrow {

constexpr int MAX_PHASES = 16;

// Cell c of a phase is the result's pixel c * result_step + (x, y, z), and sums over these chunks.
struct Phase { int x, y, z, first_chunk, chunks; };

// If MERGED, a bundle has several groups.
template <class T, class Loader, int MAX_THREADS, int ROWS, int TILES, int REUSE, int WEIGHT_WIDTH, bool MERGED, class Epilogue>
struct NarrowConvolve {
  static constexpr int THREADS = MAX_THREADS, MIN_BLOCKS = 1, RUN = Piece<TILES>::RUN;
  using Fragment = typename Epilogue::template Fragment<RUN>;
  using Sums = float[ROWS][TILES][4];

  struct Params {
    Ring<Loader, 1> ring;
    ResidentFilter<T, TILES, WEIGHT_WIDTH> filter;
    Epilogue epilogue;
    Place result_size, result_step;
    int result_channels;
    FastDivmod block_pieces, bundle_pieces, tap_chunks;
    int sharers, chunks, phase_count;
    int reuse_bytes;  // in the filter, from a tap to the one that reads the next row of pixels
    FastDivmod group_results, bundle_groups;
    int group_sources;
    Phase phases[MAX_PHASES];
    Tap taps[MAX_TAPS];
  };

  // Where a chunk of K lies, in bytes from a cell's pointer and from a filter's row.
  struct Chunk { int pixel_offset, filter_offset; };

  static DEVICE Chunk* chunk_table(const Params& p) { return reinterpret_cast<Chunk*>(p.filter.data() + p.filter.bytes); }

  // The main loop reads one step ahead, so the table ends with repeats.
  static DEVICE void list_chunks(const Params& p) {
    for (int index = threadIdx.x; index < p.chunks + 2; index += blockDim.x) {
      int tap = min(index, p.chunks - 1);
      const int offset = p.tap_chunks.divmod(tap) * CHUNK_BYTES;
      chunk_table(p)[index] = {p.taps[tap].pixel_offset + offset, p.taps[tap].index * p.filter.tap_bytes() + offset};
    }
  }

  // Adds the products of two chunks, or of a last odd one.
  template <int CHUNKS> static DEVICE void multiply(const Params& p, Sums& sums, u32 pixels, u32 filter) {
    u32 weights[REUSE][2 * TILES];
    UNROLLED for (int tap = 0; tap < REUSE; ++tap) load_right_operands<false, TILES>(weights[tap], filter + tap * p.reuse_bytes, 8 * p.filter.row_bytes);
    UNROLLED for (int source_row = 0; source_row < ROWS + REUSE - 1; ++source_row) {
      u32 values[2 * CHUNKS];
      ldmatrix<false>(values, pixels + source_row * p.ring.operands[0].cell_bytes.y);
      round_fragments<T, Loader>(values);
      UNROLLED for (int tap = REUSE - 1; tap >= 0; --tap) {
        const int row = source_row - tap;
        if (row < 0 || row >= ROWS) continue;
        UNROLLED for (int tile = 0; tile < TILES; ++tile) {
          if constexpr (CHUNKS == 2) mma<T>(sums[row][tile], values, weights[tap][2 * tile], weights[tap][2 * tile + 1]);
          else mma_half_k<T>(sums[row][tile], values[0], values[1], weights[tap][2 * tile]);
        }
      }
    }
  }

  static DEVICE void sum_phase(const Params& p, const Phase& phase, Sums& sums, u32 pixels, u32 filter) {
    const Chunk* for_pixels = chunk_table(p) + phase.first_chunk + lane_index() / 16;
    const Chunk* for_filter = chunk_table(p) + phase.first_chunk + lane_index() / 8 % 2;
    Chunk next = {for_pixels->pixel_offset, for_filter->filter_offset};
    const auto step = [&] {
      const Chunk now = next;
      next = {(for_pixels += 2)->pixel_offset, (for_filter += 2)->filter_offset};
      multiply<2>(p, sums, pixels + now.pixel_offset, filter + now.filter_offset);
    };
    if (phase.chunks >= 2) {
      step();  // apart from the loop, so that it adds to the constant zero and no register is cleared
      NOT_UNROLLED for (int left = phase.chunks - 2; left >= 2; left -= 2) step();
    }
    if (phase.chunks % 2) multiply<1>(p, sums, pixels + next.pixel_offset, filter + next.filter_offset);
  }

  // One row's products with one group's source channels, which begin at the bundle's `first_source`.
  static DEVICE void sum_group(const Params& p, const Phase& phase, float (&sums)[TILES][4], u32 pixels, u32 filter, int first_source, u32 lane) {
    constexpr int PER_WORD = 4 / sizeof(T);
    const auto mask = [&](int chunk) {
      const bool exists = chunk < phase.chunks;
      const u32 source = (p.tap_chunks.divmod(chunk) * 4 + lane % 4) * PER_WORD - first_source;
      return (exists && source < p.group_sources ? 0xFFFFu : 0) | (exists && source + PER_WORD - 1 < p.group_sources ? 0xFFFF0000u : 0);
    };
    const Chunk* table = chunk_table(p) + phase.first_chunk;
    NOT_UNROLLED for (int chunk = 0; chunk < phase.chunks; chunk += 2) {
      // A last odd chunk goes with itself, masked out on both sides.
      const auto chunk_at = [&](int second) { return table[min(chunk + second, phase.chunks - 1)]; };
      const u32 masks[] = {mask(chunk), mask(chunk + 1)};
      NOT_UNROLLED for (int tap = 0; tap < REUSE; ++tap) {
        u32 weights[2 * TILES], values[4];
        load_right_operands<false, TILES>(weights, filter + chunk_at(lane / 8 % 2).filter_offset + tap * p.reuse_bytes, 8 * p.filter.row_bytes);
        ldmatrix<false>(values, pixels + chunk_at(lane / 16).pixel_offset + tap * p.ring.operands[0].cell_bytes.y);
        round_fragments<T, Loader>(values);
        UNROLLED for (int i = 0; i < 4; ++i) values[i] &= masks[i / 2];
        UNROLLED for (int tile = 0; tile < TILES; ++tile) mma<T>(sums[tile], values, weights[2 * tile], weights[2 * tile + 1] & masks[1]);
      }
    }
  }

  // The zeros of a block-diagonal filter turn a NaN or infinity into NaN in all of a pixel's groups. A strip that has one
  // is summed again, one group at a time and in the same order. Its rows rotate, so that the loop has no register to index.
  static DEVICE void repair(const Params& p, const Phase& phase, Sums& sums, u32 pixels, u32 filter, int first_channel) {
    NonFiniteProbe probe;
    UNROLLED for (int row = 0; row < ROWS; ++row) probe.take(sums[row][0][0], sums[row][0][2]);
    if (!any_in_warp(probe.found())) return;
    const u32 lane = opaque(lane_index());
    first_channel = opaque(first_channel);
    NOT_UNROLLED for (int row = 0; row < ROWS; ++row) {
      UNROLLED for (int i = 0; i < (ROWS - 1) * TILES * 4; ++i) sums[i / 4 / TILES][i / 4 % TILES][i % 4] = sums[i / 4 / TILES + 1][i / 4 % TILES][i % 4];
      NOT_UNROLLED for (int group = p.group_results.divide(first_channel); group * p.group_results.value < first_channel + Piece<TILES>::CHANNELS; ++group) {
        float products[TILES][4] = {};
        int bundle = group;
        sum_group(p, phase, products, pixels + row * p.ring.operands[0].cell_bytes.y, filter, p.bundle_groups.divmod(bundle) * p.group_sources, lane);
        UNROLLED for (int i = 0; i < TILES * 4; ++i) {
          const int channel = first_channel + Piece<TILES>::channel_of(i / 4, lane % 4) + i % 2;
          if (channel >= group * p.group_results.value) sums[ROWS - 1][i / 4][i % 4] = products[i / 4][i % 4];
        }
      }
    }
  }

  // This lane's adjacent channels of one pixel, rounded.
  static DEVICE Vector<T, RUN> run_of(const float (&sums)[TILES][4], int half) {
    Vector<Vector<T, 2>, RUN / 2> pairs;
    UNROLLED for (int tile = 0; tile < TILES; ++tile) pairs[tile] = convert<T>(Vector<float, 2>{{sums[tile][2 * half], sums[tile][2 * half + 1]}});
    if constexpr (TILES == 3) {
      UNROLLED for (int tile = 0; tile < TILES; ++tile) {
        const Vector<T, 2> last = shuffle(pairs[tile], lane_index() | 3);
        if (tile == 0 || lane_index() % 4 == tile) pairs[3] = last;
      }
    }
    return bit_cast<Vector<T, RUN>>(pairs);
  }

  // One of the two columns of the result that a lane has sums of.
  struct Target {
    int top_pixel, rows_below;  // rows of the result from the top pixel down
    typename Fragment::Fetched fetched[ROWS];

    DEVICE bool has(const Params& p, int row) const { return row * p.result_step.y < rows_below; }
    DEVICE int pixel(const Params& p, int row) const { return top_pixel + row * (p.result_step.y * p.result_size.x); }
    DEVICE void fetch(const Params& p, Fragment& column) {
      UNROLLED for (int row = 0; row < ROWS; ++row) fetched[row] = column.fetch(p.epilogue, has(p, row) ? pixel(p, row) : 0);
    }
    DEVICE void store(const Params& p, Fragment& column, const Sums& sums, int half) const {
      Vector<T, RUN> runs[ROWS];
      UNROLLED for (int row = 0; row < ROWS; ++row) runs[row] = run_of(sums[row], half);
      UNROLLED for (int row = 0; row < ROWS; ++row) {
        if (!has(p, row)) break;
        column.store(p.epilogue, pixel(p, row), runs[row], fetched[row]);
      }
    }
  };
  // Where the registers allow, what the epilogue reads is on its way during the products.
  static constexpr int SPARE_REGISTERS = 65536 / THREADS - (4 * ROWS + 2 * REUSE) * TILES - 80;
  static constexpr bool FETCHES_EARLY = 2 * int(sizeof(Target::fetched) / 4) <= SPARE_REGISTERS;

  // Lane l knows the cell of the strip's column l, and tells the lanes that have that column's sums.
  static DEVICE void aim(const Params& p, Target (&targets)[2], const Place& cell, const Phase& phase, bool repeated, bool has_channels) {
    const Place &size = p.result_size, &step = p.result_step;
    const u32 x = cell.x * step.x + phase.x, y = cell.y * step.y + phase.y, z = cell.z * step.z + phase.z;
    const bool exists = !repeated && x < size.x && z < size.z && cell.sample < size.sample;
    const int pixel = ((cell.sample * size.z + z) * size.y + y) * size.x + x, rows = exists ? size.y - y : 0;
    UNROLLED for (int half = 0; half < 2; ++half) {
      targets[half].top_pixel = shuffle(pixel, lane_index() / 4 + 8 * half);
      targets[half].rows_below = shuffle(rows, lane_index() / 4 + 8 * half) * has_channels;
    }
  }

  // Merges the statistics of a warp's quads, and then of the warps that share a piece, in a fixed order.
  static DEVICE void publish(const Params& p, Fragment& column, bool has_channels) {
    auto total = column.statistics();
    NOT_UNROLLED for (int distance = 4; distance < WARP; distance *= 2) total.merge(shuffle(total, lane_index() ^ distance));
    auto* own = reinterpret_cast<decltype(total)*>(ring_stages()) + warp_index() * 4 + lane_index();
    __syncthreads();
    if (lane_index() < 4) *own = total;
    __syncthreads();
    if (threadIdx.x / WARP >= p.block_pieces.value || lane_index() >= 4 || !has_channels) return;
    NOT_UNROLLED for (int sharer = 1; sharer < p.sharers; ++sharer) total.merge(own[sharer * p.block_pieces.value * 4]);
    column.publish(p.epilogue, blockIdx.y, total);
  }

  static DEVICE void run(const Params& p) {
    preload_arguments(p);
    p.ring.prepare();
    p.filter.prepare();
    list_chunks(p);
    grid_dependency_sync();
    p.ring.start();

    const Operand<Loader>& source = p.ring.operands[0];
    const int lane = lane_index(), first_piece = blockIdx.x * p.block_pieces.value;
    int sharer = warp_index();
    const int piece = p.block_pieces.divmod(sharer), first_channel = (first_piece + piece) * Piece<TILES>::CHANNELS;

    p.filter.load(source.window() * source.window_channels, first_piece * Piece<TILES>::CHANNELS);
    float bias[TILES][2] = {};
    if (p.epilogue.has_bias()) {
      UNROLLED for (int i = 0; i < 2 * TILES; ++i)
        bias[i / 2][i % 2] = p.epilogue.bias(min(first_channel + Piece<TILES>::channel_of(i / 2, lane % 4) + i % 2, p.result_channels - 1));
    }
    const int channel = first_channel + lane % 4 * RUN;
    const bool has_channels = lane % 4 * RUN < Piece<TILES>::CHANNELS && channel < p.result_channels;
    Fragment column(p.epilogue, has_channels ? channel : 0);
    __syncthreads();

    const u32 filter = shared_address(p.filter.data()) + (piece * Piece<TILES>::CHANNELS + lane / 16 * 8 + lane % 8) * p.filter.row_bytes;
    const int bundle_offset = p.bundle_pieces.divide(piece) * p.filter.tap_bytes();
    p.ring.for_each_strip(sharer, p.sharers, [&](u32 stage, const Place& corner, int strip) {
      const int index = strip * STRIP + lane % STRIP;
      const Place cell = p.ring.tiling.template top_of<ROWS>(index);
      const u32 pixels = stage + source.offset_of(cell) + bundle_offset;
      const Place in_result = {corner.x + cell.x, corner.y + cell.y, corner.z + cell.z, corner.sample + cell.sample};
      NOT_UNROLLED for (int phase_index = 0; phase_index < p.phase_count; ++phase_index) {
        const Phase& phase = p.phases[phase_index];
        Target targets[2];
        aim(p, targets, in_result, phase, index >= p.ring.tiling.columns, has_channels);
        if constexpr (FETCHES_EARLY) targets[0].fetch(p, column), targets[1].fetch(p, column);
        Sums sums = {};
        sum_phase(p, phase, sums, pixels, filter);
        if constexpr (MERGED) repair(p, phase, sums, pixels, filter, first_channel);
        if (p.epilogue.has_bias()) {
          UNROLLED for (int i = 0; i < ROWS * TILES * 4; ++i) sums[i / 4 / TILES][i / 4 % TILES][i % 4] += bias[i / 4 % TILES][i % 2];
        }
        UNROLLED for (int half = 0; half < 2; ++half) {
          if constexpr (!FETCHES_EARLY) targets[half].fetch(p, column);
          targets[half].store(p, column, sums, half);
        }
      }
    });
    if constexpr (Epilogue::GATHERS_STATISTICS) publish(p, column, has_channels);
  }
};
}  // namespace conv::narrow
