// The forward pass and the input gradient of small images, with no MMA for the padding.
//
//   Tile        A PaneMma's: a pane of pixels, in STACKS of eight images, by 64 channels. Blocks are persistent.
//   Pipeline    CpAsyncPipeline. The loads run on into the next work tile. The block's halves have a main loop each.
//   Bound by    the tensor cores, or in small panes by the filter's way from L2.
#pragma once
#include <kernels/conv/implicit_gemm/gather.cuh>
#include <kernels/conv/implicit_gemm/panes.cuh>
#include <kernels/kit/epilogue.cuh>
#include <kernels/kit/pipelines.cuh>
#include <kernels/kit/scheduler.cuh>

namespace conv::implicit_gemm {

constexpr u32 NO_PIXEL = 0x80000000;

// Eight pixels of a stack on their way out, in shared memory. A vector has one channel of four pixels and two images, as a
// lane holds them. ldmatrix deals such vectors out so that a lane gets eight channels of one pixel and image.
struct PanePanel {
  static constexpr int PIXELS = 8, BYTES = PIXELS * STACK * ROW_BYTES;
  u32 address;

  DEVICE u32 vector(int four, int two, int channel) const {
    return address + ((four * STACK / 2 + two) * PANE_CHANNELS + (channel ^ 2 * (channel / 8 % 4 ^ two))) * 16;
  }
  // Of pixel `4 * four + lane / 8` and image `2 * two + lane / 4 % 2`, the channels from `first + lane % 4 * 8` on.
  template <class T> DEVICE Vector<T, 8> channels(int four, int two, int first, u32 lane) const {
    u32 words[4];
    ldmatrix<true>(words, vector(four, two, first + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2));
    return bit_cast<Vector<T, 8>>(words);
  }
};

template <class T, bool DGRAD, class Y, class X, int STACKS, int STAGES, class Epilogue> struct StackedFpropDgrad {
  using Mma = PaneMma<T, DGRAD, Y, X, STACKS>;
  static constexpr int THREADS = Mma::THREADS, MIN_BLOCKS = 1, TILE_K = Mma::TILE_K, TAPS = Mma::TAPS;
  static constexpr int STAGE_BYTES = Mma::BYTES < 2 * PanePanel::BYTES ? 2 * PanePanel::BYTES : Mma::BYTES;

  struct Side {
    FastDivmod panes;
    int sources, results;
  };
  struct Params {
    const T *source, *filter;
    int images, source_channels, result_channels;  // of one group
    FastDivmod depth;                              // in three dimensions, each plane is an image
    int planes, plane_step, front;                 // plane i of the filter reads the image `front + i * plane_step` further on
    FastDivmod n_tiles, groups;
    Side y, x;
    PersistentScheduler scheduler;
    Epilogue epilogue;
  };
  struct WorkTile { int first_n, group, slot, x, y, first_image; };

  static DEVICE WorkTile locate(const Params& p, int number) {
    return {p.n_tiles.divmod(number) * PANE_CHANNELS, p.groups.divmod(number), number, p.x.panes.divmod(number), p.y.panes.divmod(number), number * STACKS * STACK};
  }

  struct Loader {
    static constexpr int TAP_ROWS = DGRAD ? TILE_K : PANE_CHANNELS;  // of the filter's tile
    using Pixels = GatherLoader<GatherShape<T, THREADS, TILE_K>, Mma::SOURCE_PIXELS * STACK, false>;
    using Filter = GatherLoader<GatherShape<T, THREADS, (DGRAD ? TAPS : 1) * TILE_K>, (DGRAD ? 1 : TAPS) * PANE_CHANNELS, DGRAD>;
    const Params& p;
    const int taps = p.planes * TAPS, filter_pitch = (DGRAD ? p.result_channels : p.source_channels) * sizeof(T);
    Pixels pixels{int(p.groups.value * p.source_channels * sizeof(T)), TILE_K, K_STEP_BYTES};
    Filter filter{filter_pitch, TILE_K, DGRAD ? TILE_K * taps * filter_pitch : K_STEP_BYTES};

    // Past the last work tile it loads nothing.
    DEVICE void aim(int number, int plane) {
      const WorkTile tile = locate(p, number);
      const int k_end = number < p.scheduler.work_tiles ? p.source_channels : 0;
      const u32 area = p.y.sources * p.x.sources, in_stack = Pixels::first_row() % STACK, shift = p.front + plane * p.plane_step;
      int sample = tile.first_image + in_stack;  // a filter of several planes has but one stack
      const bool has_plane = p.depth.divmod(sample) + shift < u32(p.depth.value);
      pixels.aim(p.source + tile.group * p.source_channels, k_end, has_plane ? p.images * area : 0, (in_stack + shift) * area, [&](u32 row) {
        const u32 pixel = row / STACK, line = pixel / X::SOURCES, image = tile.first_image + line / Y::SOURCES * STACK;
        const int y = Y::source_at(tile.y, line % Y::SOURCES, p.y.sources), x = X::source_at(tile.x, pixel % X::SOURCES, p.x.sources);
        return (y | x) >= 0 ? image * area + y * p.x.sources + x : NO_PIXEL;
      });
      const T* const first = p.filter + tile.group * p.result_channels * taps * p.source_channels + tile.first_n * (DGRAD ? 1 : taps * p.source_channels);
      const int columns = p.result_channels - tile.first_n, channels = !DGRAD ? columns : Filter::first_column() < columns ? TILE_K : 0;
      filter.aim(first, k_end, channels * taps, Filter::first_row() % TAP_ROWS * taps + plane * TAPS, [&](u32 row) {
        return Y::tap_at(tile.y, row / TAP_ROWS / X::TAPS) * X::TAPS + X::tap_at(tile.x, row / TAP_ROWS % X::TAPS);
      });
    }
    // Starts one of so many `shares` of a K tile's copies.
    DEVICE void load(CpAsyncPipeline<STAGES>& pipeline, int share, int shares) {
      constexpr int COPIES = Pixels::COPIES + Filter::COPIES;
      UNROLLED for (int i = 0; i < COPIES; ++i) {
        if (i * shares / COPIES != share) continue;
        if (i < Pixels::COPIES) pixels.load(pipeline.writing, i);
        else filter.load(pipeline.writing + Mma::FILTER_AT, i - Pixels::COPIES);
      }
      if (share == shares - 1) pipeline.producer_commit(), pixels.advance(), filter.advance();
    }
  };

  // Adds all of a work tile's K. A plane of the filter has STAGES K tiles or more, and near its end the loader turns to the next.
  template <class Rows>
  static DEVICE void multiply(typename Mma::Accumulators& sums, const typename Mma::Reader& reader, Loader& loader, CpAsyncPipeline<STAGES>& pipeline, int number) {
    // Many short rows at once would stall the warps, and fprop's filter has those too. But two stages leave them little time.
    constexpr int LOADING_STEPS = !DGRAD && STAGES > 2 && Rows::STEPS > 1 ? Rows::STEPS - 1 : (Rows::STEPS + 1) / 2;
    const Params& p = loader.p;
    typename Mma::Fragments now;
    Rows::read(reader, now, pipeline.reading, 0);
    sync_branches();  // the last tile's results have left the stage that is loaded next
    const int k_tiles = ceil_div(u32(p.source_channels), TILE_K);
    NOT_UNROLLED for (int plane = 1, left = k_tiles - (STAGES - 1);; ++plane) {
      NOT_UNROLLED do {
        UNROLLED for (int step = 0; step < Rows::STEPS; ++step) {
          loader.load(pipeline, step, LOADING_STEPS);
          if (step == Rows::STEPS - 1) pipeline.consumer_release(), cp_async_wait<STAGES - 2>(), sync_branches();
          typename Mma::Fragments next = now;
          Rows::read(reader, next, pipeline.reading, (step + 1) % Rows::STEPS);
          Rows::multiply(sums, now, step), now = next;
        }
      } while (--left);
      if (plane > p.planes) break;
      const bool is_last = plane == p.planes;
      loader.aim(is_last ? number + p.scheduler.blocks : number, is_last ? 0 : plane), left = is_last ? STAGES - 1 : k_tiles;
    }
  }

  // Each half has a panel in `scratch`. A warp stores 32 channels of four of its pixels.
  static DEVICE void finish(const Params& p, const WorkTile& tile, typename Mma::Accumulators& sums, char* scratch) {
    constexpr int HALF = Mma::HALF, WARP_PIXELS = Mma::WARP_PIXELS, ROUND = PanePanel::PIXELS, VECTOR = 8, BATCH = STACK / 2;
    const Epilogue& epilogue = p.epilogue;
    const u32 in_block = opaque(threadIdx.x), half = in_block / HALF % 2, thread = in_block % HALF, lane = thread % WARP;
    const int own_n = thread / WARP * MMA_M;
    const int first_channel = tile.group * p.result_channels + tile.first_n, columns = p.result_channels - tile.first_n;
    const PanePanel panel{shared_address(scratch) + half * PanePanel::BYTES};

    u32 pairs[WARP_PIXELS][2];
    UNROLLED for (int j = 0; j < 2; ++j) {
      if (epilogue.has_bias()) {
        const float bias = epilogue.bias(first_channel + min(own_n + accumulator_row(2 * j, lane), columns - 1));
        UNROLLED for (auto& pixel : sums) pixel[2 * j] += bias, pixel[2 * j + 1] += bias;
      }
      UNROLLED for (int i = 0; i < WARP_PIXELS; ++i) pairs[i][j] = pack<T>(sums[i][2 * j], sums[i][2 * j + 1]);
    }
    // Each lane finds where one of the half's pixels goes.
    const u32 pixel = half * WARP_PIXELS + lane, row = pixel / X::RESULTS, area = p.y.results * p.x.results;
    const int y = Y::result_at(tile.y, row % Y::RESULTS, p.y.results), x = X::result_at(tile.x, pixel % X::RESULTS, p.x.results);
    const bool exists = lane < WARP_PIXELS & row < Mma::ROWS & (y | x) >= 0;
    const u32 in_first_image = exists ? (tile.first_image + row / Y::RESULTS * STACK) * area + y * p.x.results + x : NO_PIXEL;

    const int warp = thread / WARP, own_four = warp / 2, first_column = warp % 2 * 32, column = first_column + lane % 4 * VECTOR;
    const bool valid = column < columns;
    using Fragment = typename Epilogue::template Fragment<VECTOR>;
    Fragment fragment(epilogue, first_channel + (valid ? column : 0));
    // As in warp_stores.cuh, only the plainest epilogue is compiled for each round.
#pragma unroll(sizeof(Fragment) == sizeof(int) ? WARP_PIXELS : 1)
    for (int first = 0; first < WARP_PIXELS; first += ROUND) {
      RowBatch<BATCH, Epilogue, Fragment> batch(epilogue, fragment);
      const u32 first_row = shuffle(in_first_image, first + 4 * own_four + lane / 8) + lane / 4 % 2 * area;
      UNROLLED for (int two = 0; two < BATCH; ++two) {
        const u32 result = first_row + 2 * two * area;
        batch.fetch(two, valid & result < p.images * area ? result : -1);
      }
      if (first) named_barrier_sync(1 + half, HALF);
      UNROLLED for (int i = 0; i < WARP_PIXELS; i += 4)
        UNROLLED for (int j = 0; j < 2; ++j) {
          Vector<u32, 4> words;
          UNROLLED for (int w = 0; w < 4; ++w) words[w] = pairs[min(i + w, WARP_PIXELS - 1)][j];
          if (i / ROUND * ROUND == first) store_vector(shared_pointer<u32>(panel.vector(i % ROUND / 4, lane % 4, own_n + accumulator_row(2 * j, lane))), words);
        }
      named_barrier_sync(1 + half, HALF);
      Vector<T, VECTOR> values[BATCH];
      UNROLLED for (int two = 0; two < BATCH; ++two) values[two] = panel.channels<T>(own_four, two, first_column, lane);
      batch.store([&](int two) { return values[two]; }, [](int) {});
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      constexpr int BYTES = HALF / WARP * 4 * sizeof(fragment.statistics());
      static_assert(2 * BYTES <= STAGE_BYTES);
      __syncthreads();
      publish_statistics<4, HALF, THREADS>(epilogue, fragment, valid, tile.slot, (2 * half + own_four) * WARP + lane, scratch + warp % 2 * BYTES, 0);
    }
  }

  static DEVICE void run(const Params& p) {
    Loader loader{p};
    typename Mma::Reader reader;
    reader.pixels.keep_in_registers(), reader.filter.keep_in_registers();
    CpAsyncPipeline<STAGES> pipeline{STAGE_BYTES};
    const bool is_upper = warp_index() < Mma::HALF / WARP;
    loader.aim(blockIdx.x, 0);
    grid_dependency_sync_after(loader.pixels.rows[0], loader.filter.rows[0]);
    NOT_UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) loader.load(pipeline, 0, 1);
    pipeline.consumer_wait();
    p.scheduler.for_each(blockIdx.x, [&](int number) {
      typename Mma::Accumulators sums = {};
      if (is_upper) multiply<typename Mma::template Rows<0, Mma::UPPER_ROWS>>(sums, reader, loader, pipeline, number);
      else multiply<typename Mma::template Rows<Mma::UPPER_ROWS, Mma::ROWS>>(sums, reader, loader, pipeline, number);
      finish(p, locate(p, number), sums, shared_memory() + pipeline.writing);
    });
    cp_async_wait<0>();
  }
};
}  // namespace conv::implicit_gemm
