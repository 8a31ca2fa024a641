// The forward pass (fprop) of a layer with few input channels.
//
//   GEMM view   M = output pixels, N = output channels, K = the filter's entries (patches.cuh), in K_STEPS steps.
//   Tile        A persistent block keeps the filters of TILE_N channels in shared memory. A warp takes WARP_M pixels at a
//               time, and gathers A straight from the raw patch.
//   Pipeline    cp.async, in two stages of one patch.
//   Bound by    writing the output; from 7x7 filters on, also by the gathers.
#pragma once
#include <kernels/conv/lane_channels.cuh>
#include <kernels/conv/stem/patches.cuh>

namespace conv::stem {

// How to make one word of K from the patch. The selector zeroes padded entries, so a NaN beside the filter stays out.
struct alignas(16) Gather {
  int offset;
  u32 selector;
  int second_offset;

  template <class T, bool WHOLE_WORDS> DEVICE u32 from(const char* pixel) const {
    if constexpr (WHOLE_WORDS) return as_operand<T>(__byte_perm(word_at(pixel + offset), 0, selector));
    const auto half_at = [&](int at) { return *reinterpret_cast<const u16*>(pixel + at); };
    return __byte_perm(half_at(offset), half_at(second_offset), selector);
  }
};

// The stages follow it.
template <int TILE_N, int K_STEPS> struct FpropStorage {
  static constexpr int STEP_WORDS = K_STEP_BYTES / 4, WORDS = K_STEPS * STEP_WORDS, PITCH = PADDED_ROW_BYTES<K_STEPS>;
  char filters[TILE_N][PITCH];
  float bias[TILE_N];  // in the order of N
  Gather gathers[WORDS];
};

template <class T, class Layout, int WARPS, int WARP_M, int TILE_N, int K_STEPS, int WIDTH, int BLOCKS, class Epilogue>
struct Fprop {
  using SharedStorage = FpropStorage<TILE_N, K_STEPS>;
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS, WORDS = SharedStorage::WORDS, PER_WORD = 4 / sizeof(T);
  static constexpr int M_FRAGMENTS = WARP_M / MMA_M, N_FRAGMENTS = TILE_N / MMA_N;
  using Results = LaneChannels<T, TILE_N, WIDTH, Epilogue>;
  using Accumulators = float[M_FRAGMENTS][N_FRAGMENTS * 4];

  struct Params {
    Patches<T> patches;
    const T* weight;
    int out_channels;
    FastDivmod n_tiles;
    Epilogue epilogue;
  };

  // A thread brings one word of K for sixteen channels, with all of its loads in flight together. Channels past the
  // last are never stored, so they may repeat it.
  static DEVICE void load_filters(const Params& p, SharedStorage& shared, int first_channel) {
    constexpr u32 FIRST_LOW = 0x10, FIRST_HIGH = 0x32, SECOND_LOW = 0x54, ZERO = 0x66;  // __byte_perm's halves of words
    NOT_UNROLLED for (u32 index = threadIdx.x; index < WORDS * (TILE_N / 16); index += THREADS) {
      const int word = index % WORDS, batch = index / WORDS;
      const Entry low = p.patches.entry(word * PER_WORD), high = p.patches.entry(word * PER_WORD + PER_WORD - 1);
      const auto selector = [&](u32 upper) {
        return (low.element < 0 ? ZERO : FIRST_LOW) | (high.element < 0 ? ZERO : upper) << 8;
      };
      const T *lows = p.weight + max(low.element, 0), *highs = p.weight + max(high.element, 0);
      u32 values[16];
      UNROLLED for (int i = 0; i < 16; ++i) {
        const u32 at = min(first_channel + Results::channel_at(16 * batch) + Results::channel_at(i), p.out_channels - 1) * p.patches.filter_size();
        const u32 first = element_bits(lows + at);
        if constexpr (PER_WORD == 2) values[i] = __byte_perm(first, element_bits(highs + at), selector(SECOND_LOW));
        else values[i] = round_to_tf32(__byte_perm(first, 0, selector(FIRST_HIGH)));
      }
      UNROLLED for (int i = 0; i < 16; ++i) *reinterpret_cast<u32*>(shared.filters[16 * batch + i] + 4 * word) = values[i];
      if (batch == 0) shared.gathers[word] = {low.offset, selector(Layout::WHOLE_WORDS ? FIRST_HIGH : SECOND_LOW), high.offset};
    }
  }

  // A lane has every eighth pixel from `first_pixel` on. The accumulators start from the bias.
  static DEVICE void main_loop(Accumulators& accumulators, const Params& p, const SharedStorage& shared, const char* patch,
                               int first_pixel) {
    const int lane = lane_index();
    const char* pixels[2 * M_FRAGMENTS];
    UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i) {
      if (Layout::PIXEL_STEP && i % 2) pixels[i] = pixels[i - 1] + 8 * Layout::PIXEL_STEP;
      else pixels[i] = patch + p.patches.pixel_offset(first_pixel + 8 * i, Layout::PIXEL_STEP ? 8 : 0);
    }
    Results::start(accumulators, shared.bias);
    const int matrix = lane / 8;
    const u32 filters = shared_address(&shared.filters[lane % 8 + matrix_row<false>(matrix)][matrix_half<false>(matrix) * 16]);
#pragma unroll 12
    for (int word = 0; word < WORDS; word += SharedStorage::STEP_WORDS) {
      const Gather halves[2] = {shared.gathers[word + lane % 4], shared.gathers[word + 4 + lane % 4]};
      u32 a[M_FRAGMENTS][4];
      UNROLLED for (int i = 0; i < 4 * M_FRAGMENTS; ++i)
        a[i / 4][i % 4] = halves[matrix_half<true>(i % 4)].template from<T, Layout::WHOLE_WORDS>(pixels[i / 4 * 2 + i % 2]);
      UNROLLED for (int n = 0; n < N_FRAGMENTS; n += 2) {
        u32 b[4];
        ldmatrix<false>(b, filters + MMA_N * n * SharedStorage::PITCH + 4 * word);
        UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i)
          mma<T>(reinterpret_cast<float(&)[4]>(accumulators[i / 2][4 * (n + i % 2)]), a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Patches<T>& patches = p.patches;
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory());
    char* stages = shared_memory() + sizeof(SharedStorage);
    int block = blockIdx.x;
    const int first_channel = p.n_tiles.divmod(block) * TILE_N, blocks = p.n_tiles.divide(gridDim.x);
    const int patch_bytes = patches.rows * patches.pitch, warp = warp_index();
    const auto produce = [&](int index, int stage) {
      patches.template copy<Layout::ALIGNMENT, THREADS>(stages + stage * patch_bytes, patches.tile(index));
      cp_async_commit();
    };
    produce(block, 0);
    Results results(p.epilogue, first_channel, p.out_channels);
    results.template load_bias<THREADS>(shared.bias, first_channel, p.out_channels);
    load_filters(p, shared, first_channel);

    for (int index = block, stage = 0; index < patches.tiles; index += blocks, stage ^= 1) {
      cp_async_wait<0>();
      __syncthreads();
      if (index + blocks < patches.tiles) produce(index + blocks, stage ^ 1);
      const Tile tile = patches.tile(index);
      for (int pixel = WARP_M * warp; pixel < tile.pixels; pixel += WARP_M * WARPS) {
        Accumulators accumulators;
        const int own = pixel + accumulator_row(0, lane_index());
        main_loop(accumulators, p, shared, stages + stage * patch_bytes, own);
        results.store(accumulators, [&](int i) { return own + 8 * i < tile.pixels ? tile.first_pixel + own + 8 * i : -1; });
      }
    }
    results.template publish<THREADS>(block);
  }
};
}  // namespace conv::stem
