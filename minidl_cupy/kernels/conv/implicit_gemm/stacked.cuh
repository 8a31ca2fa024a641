// The forward pass and the input gradient of small images, with no MMA for the padding.
//
//   Tile        A PaneMma's: a pane of pixels, in STACKS of eight images, by 64 channels. Blocks are persistent.
//   Pipeline    CpAsyncPipeline. The loads run on into the next work tile. The block's halves have a main loop each.
//   Bound by    the tensor cores, or in small panes by the filter's way from L2.
#pragma once
#include <kernels/conv/implicit_gemm/panes.cuh>
#include <kernels/kit/epilogue.cuh>
#include <kernels/kit/pipelines.cuh>
#include <kernels/kit/scheduler.cuh>
#include <kernels/matmul/vector_loaders.cuh>

namespace conv::implicit_gemm {

constexpr u32 NO_PIXEL = 0x80000000;
constexpr int GATHERERS = WARP / 2;  // lanes that share the work of finding their rows, of which each finds one

template <class T_, int K> struct GatherShape {
  using T = T_;
  static constexpr int THREADS = 8 * WARP, TILE_K = K;
  static constexpr bool CP_ASYNC = true;
};

// Loads any rows of a matrix. If TRANSPOSED, the tile is a pile of matrices that each have `tile_k` rows of K.
template <class Shape, int EXTENT, bool TRANSPOSED> struct GatherLoader : matmul::VectorCopies<Shape, EXTENT, TRANSPOSED> {
  using Copies = matmul::VectorCopies<Shape, EXTENT, TRANSPOSED>;
  static_assert(Copies::COPIES <= GATHERERS);

  const int pitch_bytes, tile_k, k_tile_bytes;
  const char* in_first_row;
  int k_left;
  u32 end, rows[Copies::COPIES];

  DEVICE GatherLoader(int pitch_bytes, int tile_k, int k_tile_bytes) : pitch_bytes(pitch_bytes), tile_k(tile_k), k_tile_bytes(k_tile_bytes) {}
  // A row of the tile is row `own + shared(row)` of the matrix, if that is below `row_count`.
  template <class Shared> DEVICE void aim(const typename Shape::T* data, int k_end, u32 row_count, u32 own, Shared shared) {
    in_first_row = reinterpret_cast<const char*>(data + Copies::first_column());
    k_left = k_end - (TRANSPOSED ? Copies::first_row() % tile_k : Copies::first_column()), end = k_left > 0 ? row_count : 0;
    const u32 thread = u32(opaque(threadIdx.x)) % Shape::THREADS;  // or all that follows from it would be kept, and spill
    const u32 part = shared(thread / Copies::ACROSS + thread % GATHERERS * Copies::ROW_STEP);
    UNROLLED for (int r = 0; r < Copies::COPIES; ++r) rows[r] = opaque(own + shuffle(part, (thread & GATHERERS) + r));
  }
  DEVICE void load(int tile, int r) { Copies::start(tile, r, {stepped(in_first_row, rows[r], pitch_bytes), rows[r] < end}); }
  DEVICE void advance() { in_first_row += k_tile_bytes, k_left -= tile_k, end = opaque(k_left > 0 ? end : 0); }
};

template <class T, bool DGRAD, class Y, class X, int STACKS, int STAGES, class Epilogue> struct StackedFpropDgrad {
  using Mma = PaneMma<T, DGRAD, Y, X, STACKS>;
  static constexpr int THREADS = Mma::THREADS, MIN_BLOCKS = 1, TILE_K = Mma::TILE_K, TAPS = Mma::TAPS;
  static constexpr int ROUND = 8, PANEL_BYTES = ROUND * STACK * ROW_BYTES;  // so many pixels of each half are stored at a time
  static constexpr int STAGE_BYTES = Mma::BYTES < 2 * PANEL_BYTES ? 2 * PANEL_BYTES : Mma::BYTES;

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
    using Pixels = GatherLoader<GatherShape<T, TILE_K>, Mma::SOURCE_PIXELS * STACK, false>;
    using Filter = Choose<DGRAD, GatherLoader<GatherShape<T, TAPS * TILE_K>, PANE_CHANNELS, true>, GatherLoader<GatherShape<T, TILE_K>, TAPS * PANE_CHANNELS, false>>;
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
      constexpr int TAP_ROWS = DGRAD ? TILE_K : PANE_CHANNELS;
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
    const Params& p = loader.p;
    typename Mma::Fragments now;
    Rows::read(reader, now, pipeline.reading, 0);
    named_barrier_sync(0, THREADS);  // the last tile's results have left the stage that is loaded next
    const int k_tiles = ceil_div(u32(p.source_channels), TILE_K);
    NOT_UNROLLED for (int plane = 1, left = k_tiles - (STAGES - 1);; ++plane) {
      NOT_UNROLLED do {
        UNROLLED for (int step = 0; step < Rows::STEPS; ++step) {
          loader.load(pipeline, step, (Rows::STEPS + 1) / 2);  // in one burst, so many short rows would stall the warps
          if (step == Rows::STEPS - 1) pipeline.consumer_release(), cp_async_wait<STAGES - 2>(), named_barrier_sync(0, THREADS);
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

  // Each half lays ROUND pixels out in `scratch` at a time, and stores them by whole rows.
  static DEVICE void finish(const Params& p, const WorkTile& tile, typename Mma::Accumulators& sums, char* scratch) {
    using Panel = SwizzledTile<T, ROUND * STACK, PANE_CHANNELS>;
    constexpr int HALF = Mma::HALF, WARP_PIXELS = Mma::WARP_PIXELS;
    constexpr int VECTOR = 8, ACROSS = PANE_CHANNELS / VECTOR, ROW_STEP = HALF / ACROSS, BATCH = Panel::ROWS / ROW_STEP;
    const Epilogue& epilogue = p.epilogue;
    const u32 in_block = opaque(threadIdx.x), half = in_block / HALF % 2, thread = in_block % HALF, lane = thread % WARP;
    const int own_n = thread / WARP * MMA_M;
    const int first_channel = tile.group * p.result_channels + tile.first_n, columns = p.result_channels - tile.first_n;
    char* const panel = scratch + half * PANEL_BYTES;

    u32 pairs[WARP_PIXELS][2];
    UNROLLED for (int j = 0; j < 2; ++j) {
      if (epilogue.has_bias()) {
        const float bias = epilogue.bias(first_channel + min(own_n + accumulator_row(2 * j, lane), columns - 1));
        UNROLLED for (auto& pixel : sums) pixel[2 * j] += bias, pixel[2 * j + 1] += bias;
      }
      UNROLLED for (int i = 0; i < WARP_PIXELS; ++i) pairs[i][j] = pack<T>(sums[i][2 * j], sums[i][2 * j + 1]);
    }
    const u32 pixel = half * WARP_PIXELS + lane, row = pixel / X::RESULTS, area = p.y.results * p.x.results;
    const int y = Y::result_at(tile.y, row % Y::RESULTS, p.y.results), x = X::result_at(tile.x, pixel % X::RESULTS, p.x.results);
    const bool exists = lane < WARP_PIXELS & row < Mma::ROWS & (y | x) >= 0;
    const u32 in_first_image = exists ? (tile.first_image + row / Y::RESULTS * STACK) * area + y * p.x.results + x : NO_PIXEL;
    const int column = thread % ACROSS * VECTOR;
    const bool valid = column < columns;
    using Fragment = typename Epilogue::template Fragment<VECTOR>;
    Fragment fragment(epilogue, first_channel + (valid ? column : 0));
#pragma unroll(sizeof(Fragment) == sizeof(int) ? WARP_PIXELS : 1)
    for (int first = 0; first < WARP_PIXELS; first += ROUND) {
      RowBatch<BATCH, Epilogue, Fragment> batch(epilogue, fragment);
      UNROLLED for (int i = 0; i < BATCH; ++i) {
        const u32 result = shuffle(in_first_image, first + (i * ROW_STEP + thread / ACROSS) / STACK) + thread / ACROSS % STACK * area;
        batch.fetch(i, valid & result < p.images * area ? result : -1);
      }
      if (first) named_barrier_sync(1 + half, HALF);
      UNROLLED for (int i = 0; i < WARP_PIXELS; ++i)
        UNROLLED for (int j = 0; j < 2; ++j)
          if (i / ROUND * ROUND == first)
            *reinterpret_cast<u32*>(Panel::at(panel, i % ROUND * STACK + accumulator_row(0, lane), own_n + accumulator_column(4 * j, lane))) = movmatrix(pairs[i][j]);
      named_barrier_sync(1 + half, HALF);
      Vector<T, VECTOR> values[BATCH];
      UNROLLED for (int i = 0; i < BATCH; ++i) values[i] = load_vector<VECTOR>(Panel::at(panel, i * ROW_STEP + thread / ACROSS, column));
      batch.store([&](int i) { return values[i]; }, [](int) {});
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      static_assert(THREADS / WARP * ACROSS * sizeof(fragment.statistics()) <= STAGE_BYTES);
      __syncthreads();
    }
    publish_statistics<ACROSS, THREADS>(epilogue, fragment, valid, tile.slot, threadIdx.x, scratch, 0);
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
