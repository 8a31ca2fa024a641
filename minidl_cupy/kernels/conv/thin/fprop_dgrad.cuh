// The forward pass and the input gradient of a 1x1 layer with few source channels, in 16-bit types.
//
//   GEMM view   M = result channels, N = pixels, K = source channels.
//   Tile        A warp has a panel of 8 VECTORs of channels, by STEPS fragments of 8 pixels. ACROSS warps share their
//               pixels, and DOWN such rows of warps take the tiles in turn. Blocks are persistent.
//   Pipeline    In registers, with no barrier: once a tile's operands are used, the next one's are loaded in their place.
//   Bound by    memory, or by L1 where many warps read the same pixels.
#pragma once
#include <kernels/kit/epilogue.cuh>
#include <kernels/kit/fragments.cuh>

namespace conv::thin {

// An MMA does not care which channel is which K or which M. So a lane takes adjacent ones, 8 of each chunk of the source
// and VECTOR of the result, and the filter is put in the order that suits that.
constexpr int QUAD = 4, SOURCE_VECTOR = 8, CHUNK = QUAD * SOURCE_VECTOR, QUADS = WARP / QUAD;
constexpr int PREFETCH_TILES = 3;

template <class T, bool DGRAD, int CHUNKS, int VECTOR, int STEPS, int ACROSS, int DOWN, class Epilogue> struct FpropDgrad {
  static constexpr int THREADS = ACROSS * DOWN * WARP, MIN_BLOCKS = 1;
  static constexpr int PANEL = QUADS * VECTOR, M_FRAGMENTS = PANEL / MMA_M, TILE = STEPS * MMA_N, OWN_PIXELS = 2 * STEPS;
  static constexpr bool PREFETCHES = CHUNKS == 1 || ACROSS > 1;  // else the registers hold enough bytes in flight
  using Fragment = typename Epilogue::template Fragment<VECTOR>;
  using Source = Vector<u32, 4>[STEPS][CHUNKS];

  // At the end the statistics take its place.
  struct SharedStorage { u32 filter[ACROSS][CHUNKS][M_FRAGMENTS][2][WARP][4]; };
  struct Params {
    const T* source;
    const T* weight;
    int pixels, source_channels, result_channels;
    Epilogue epilogue;
  };

  static DEVICE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(shared_memory()); }

  // A thread takes two adjacent result channels of 8 source channels, which are one lane's part of two K steps.
  static DEVICE void load_filter(const Params& p) {
    constexpr int PARTS = ACROSS * CHUNKS * M_FRAGMENTS * WARP;
    UNROLLED for (int at = threadIdx.x, turn = 0; turn < ceil_div(PARTS, THREADS) && at < PARTS; ++turn, at += THREADS) {
      const int lane = at % WARP, m = at / WARP % M_FRAGMENTS, chunk = at / (WARP * M_FRAGMENTS) % CHUNKS, panel = at / (PARTS / ACROSS);
      const int result = (blockIdx.y * ACROSS + panel) * PANEL + lane / QUAD * VECTOR + 2 * m;
      const int source = chunk * CHUNK + lane % QUAD * SOURCE_VECTOR;
      Vector<u32, 4> rows[2] = {};
      if (result < p.result_channels && source < p.source_channels) {
        const auto words = [&](int row, int pitch, int column) { return reinterpret_cast<const u32*>(p.weight + row * pitch + column); };
        if constexpr (DGRAD) {
          UNROLLED for (int i = 0; i < 4; ++i) {
            const u32 even = *words(source + 2 * i, p.result_channels, result), odd = *words(source + 2 * i + 1, p.result_channels, result);
            rows[0][i] = __byte_perm(even, odd, 0x5410), rows[1][i] = __byte_perm(even, odd, 0x7632);
          }
        } else {
          UNROLLED for (int row = 0; row < 2; ++row) rows[row] = load_vector<4>(words(result + row, p.source_channels, source));
        }
      }
      UNROLLED for (int k = 0; k < 4; k += 2)
        store_vector(shared().filter[panel][chunk][m][k / 2][lane], Vector<u32, 4>{rows[0][k], rows[1][k], rows[0][k + 1], rows[1][k + 1]});
    }
  }

  static DEVICE void multiply(Vector<T, VECTOR> (&results)[OWN_PIXELS], const Source& source, const Vector<float, VECTOR>& bias, int panel) {
    float accumulators[STEPS][M_FRAGMENTS][4];
    UNROLLED for (auto& step : accumulators)
      UNROLLED for (int i = 0; i < 2 * VECTOR; ++i) step[i / 4][i % 4] = bias[i / 2];
    UNROLLED for (int k = 0; k < 2 * CHUNKS; ++k)
      UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m) {
        const Vector<u32, 4> a = load_vector<4>(shared().filter[panel][k / 2][m][k % 2][lane_index()]);
        UNROLLED for (int step = 0; step < STEPS; ++step)
          mma<T>(accumulators[step][m], a.values, source[step][k / 2][k % 2 * 2], source[step][k / 2][k % 2 * 2 + 1]);
      }
    UNROLLED for (int own = 0; own < OWN_PIXELS; ++own) {
      Vector<float, VECTOR> sums;
      UNROLLED for (int i = 0; i < VECTOR; ++i) sums[i] = accumulators[own / 2][i / 2][i % 2 * 2 + own % 2];
      results[own] = convert<T>(sums);
    }
  }

  static DEVICE void run(const Params& p) {
    const int panel = warp_index() % ACROSS, down = warp_index() / ACROSS, quad = lane_index() / QUAD, member = lane_index() % QUAD;
    const int channel = (blockIdx.y * ACROSS + panel) * PANEL + quad * VECTOR;
    const bool stores = channel < p.result_channels;
    Fragment fragment(p.epilogue, stores ? channel : 0);
    Vector<float, VECTOR> bias = {};
    if (stores && p.epilogue.has_bias()) UNROLLED for (int i = 0; i < VECTOR; ++i) bias[i] = p.epilogue.bias(channel + i);

    // Past the last pixel a lane loads nothing, and keeps what it had for results that are dropped.
    Source source = {};
    typename Fragment::Fetched fetched[OWN_PIXELS] = {};
    const u32 stored_pixels = stores ? p.pixels : 0;
    const auto load = [&](u32 top) {
      UNROLLED for (int step = 0; step < STEPS; ++step) {
        const u32 pixel = top + step * MMA_N + quad;
        const char* const lanes = stepped(p.source + member * SOURCE_VECTOR, pixel, p.source_channels * sizeof(T));
        UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk)
          if (pixel < p.pixels && (chunk < CHUNKS - 1 || chunk * CHUNK + member * SOURCE_VECTOR < p.source_channels))
            source[step][chunk] = load_vector<4>(reinterpret_cast<const u32*>(lanes + chunk * CHUNK * sizeof(T)));
      }
    };
    const auto pixel_of = [&](u32 top, int own) { return top + own / 2 * MMA_N + 2 * member + own % 2; };
    const auto fetch = [&](u32 top, int own) {
      if (pixel_of(top, own) < stored_pixels) fetched[own] = fragment.fetch(p.epilogue, pixel_of(top, own));
    };
    const auto prefetch = [&](u32 top) {
      constexpr int SHARERS = 32 / sizeof(Vector<T, VECTOR>);  // of a sector, which take a pixel each
      if constexpr (FETCHES<Fragment>) {
        UNROLLED for (int own = 0; own < OWN_PIXELS; own += SHARERS)
          if (const u32 pixel = pixel_of(top, own + quad % SHARERS); pixel < stored_pixels) fragment.prefetch(p.epilogue, pixel);
      }
      const int pixel_bytes = p.source_channels * sizeof(T);
      if (!panel && top < p.pixels) prefetch_bytes_to_l2(stepped(p.source, top, pixel_bytes), min(int(p.pixels - top), TILE) * pixel_bytes);
    };
    const u32 first = (blockIdx.x * DOWN + down) * TILE, stride = gridDim.x * DOWN * TILE;
    load(first);
    UNROLLED for (int own = 0; own < OWN_PIXELS; ++own) fetch(first, own);
    load_filter(p);
    __syncthreads();

    NOT_UNROLLED for (u32 top = first; top < p.pixels; top += stride) {
      Vector<T, VECTOR> results[OWN_PIXELS];
      multiply(results, source, bias, panel);
      load(top + stride);
      const auto store = [&](int own, auto exists) { fragment.store(p.epilogue, pixel_of(top, own), results[own], fetched[own], exists); };
      if constexpr (Epilogue::GATHERS_STATISTICS)
        if (fragment.needs_samples() && pixel_of(top, 0) < stored_pixels) store(0, Sample{true});
      UNROLLED for (int own = 0; own < OWN_PIXELS; ++own) store(own, pixel_of(top, own) < stored_pixels), fetch(top + stride, own);
      if constexpr (PREFETCHES) prefetch(top + PREFETCH_TILES * stride);
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) publish(p, fragment, stores, panel * QUADS + quad, down);
  }

  // The kit's version wants those that share a fragment to lie apart in the warp.
  static DEVICE void publish(const Params& p, Fragment& fragment, bool stores, int column, int down) {
    auto total = fragment.statistics();
    auto* const rows = reinterpret_cast<decltype(total)*>(shared_memory()) + column;  // [DOWN][ACROSS * QUADS]
    const bool leads = lane_index() % QUAD == 0;
    NOT_UNROLLED for (int gap = 1; gap < QUAD; gap *= 2) total.merge(shuffle(total, lane_index() ^ gap));
    __syncthreads();
    if (leads) rows[down * ACROSS * QUADS] = total;
    __syncthreads();
    if (down || !leads || !stores) return;
    NOT_UNROLLED for (int other = 1; other < DOWN; ++other) total.merge(rows[other * ACROSS * QUADS]);
    fragment.publish(p.epilogue, blockIdx.x, total);
  }
};
}  // namespace conv::thin
