// The forward pass of a layer with few input channels.
//
// GEMM      M = output pixels, N = output channels, K = the filter's slots (patches.cuh).
// Tile      A block keeps the filters of 8 TILES channels in shared memory, and walks over tiles of pixels. A warp takes
//           16 STRIPS pixels at a time, and gathers their operands straight from the raw patch. The channels are dealt
//           to the tensor core's columns so that each lane ends up with WIDTH adjacent ones, and stores them itself.
// Pipeline  The next tile's patch arrives while this one is multiplied.
// Bound by  Writing the output; from 7x7 filters on, also by the gathers.
#pragma once
#include <kernels/conv/stem/patches.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::stem {

// K is STEPS multiplications long.
template <class T, class Layout, int STEPS, int WARPS, int STRIPS, int TILES, int WIDTH, int BLOCKS, class Epilogue> struct StemForward {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS;
  static constexpr int WORDS = 8 * STEPS, FILTER_PITCH = 4 * WORDS + 16;
  static constexpr int CHANNELS = 8 * TILES, COLUMNS = 2 * TILES / WIDTH, PER_WORD = 4 / sizeof(T);
  using Fragment = typename Epilogue::template Fragment<WIDTH>;
  using Sums = float[STRIPS][TILES][4];

  struct Params {
    Patches<T> patches;
    const T* weight;
    int out_channels;
    FastDivmod slabs;  // of CHANNELS channels
    Epilogue epilogue;
  };

  // How to make one word of K from the patch. The selector zeroes padded slots, so a NaN beside a run stays out.
  struct alignas(16) Gather {
    int offset;
    u32 selector;
    int second_offset;

    DEVICE u32 from(const char* pixel) const {
      if constexpr (Layout::WHOLE_WORDS) return as_operand<T>(__byte_perm(*reinterpret_cast<const u32*>(pixel + offset), 0, selector));
      else return __byte_perm(*reinterpret_cast<const u16*>(pixel + offset), *reinterpret_cast<const u16*>(pixel + second_offset), selector);
    }
  };

  // Two patches follow it.
  struct Shared {
    float bias[CHANNELS];  // in the order of N
    Gather gathers[WORDS];
    char filters[CHANNELS][FILTER_PITCH];
  };

  // The channel, within the slab, of the `held`-th sum that lane `owner` of a quad has for each pixel.
  static DEVICE int channel_of(u32 owner, u32 held) { return (held / WIDTH * 4 + owner) * WIDTH + held % WIDTH; }
  static DEVICE int channel_at(u32 n) { return channel_of(n % 8 / 2, n / 8 * 2 + n % 2); }

  // A thread brings one word of K for sixteen channels, with all of its loads in flight together. Channels past the
  // last are never stored, so they may repeat it.
  static DEVICE void load_filters(const Params& p, Shared& shared, int first_channel) {
    NOT_UNROLLED for (u32 item = threadIdx.x; item < WORDS * (CHANNELS / 16); item += THREADS) {
      const int word = item % WORDS, group = item / WORDS;
      const Slot low = p.patches.slot(word * PER_WORD), high = p.patches.slot(word * PER_WORD + PER_WORD - 1);
      const auto selector = [&](u32 high_bytes) { return (low.cell < 0 ? 0x66 : 0x10) | (high.cell < 0 ? 0x66 : high_bytes) << 8; };
      const T *lows = p.weight + max(low.cell, 0), *highs = p.weight + max(high.cell, 0);
      u32 values[16];
      UNROLLED for (int i = 0; i < 16; ++i) {
        const u32 filter = min(first_channel + channel_at(16 * group) + channel_at(i), p.out_channels - 1) * p.patches.cells();
        if constexpr (PER_WORD == 2) values[i] = __byte_perm(element_bits(lows + filter), element_bits(highs + filter), selector(0x54));
        else values[i] = round_to_tf32(__byte_perm(element_bits(lows + filter), 0, selector(0x32)));
      }
      UNROLLED for (int i = 0; i < 16; ++i) *reinterpret_cast<u32*>(&shared.filters[16 * group + i][4 * word]) = values[i];
      if (group == 0) shared.gathers[word] = {low.offset, selector(Layout::WHOLE_WORDS ? 0x32 : 0x54), high.offset};
    }
  }

  static DEVICE void multiply(Sums& sums, const Params& p, const Shared& shared, const char* patch, int first_pixel) {
    const int lane = lane_index();
    const char* pixels[2 * STRIPS];
    UNROLLED for (int i = 0; i < 2 * STRIPS; ++i) {
      if (Layout::PIXEL_STEP && i % 2) pixels[i] = pixels[i - 1] + 8 * Layout::PIXEL_STEP;
      else pixels[i] = patch + p.patches.pixel_offset(first_pixel + 8 * i, Layout::PIXEL_STEP ? 8 : 0);
    }
    UNROLLED for (int tile = 0; tile < TILES; ++tile) {
      const Vector<float, 2> bias = load_vector<2>(shared.bias + 8 * tile + 2 * (lane % 4));
      UNROLLED for (int i = 0; i < 4 * STRIPS; ++i) sums[i / 4][tile][i % 4] = bias[i % 2];
    }
    const u32 filters = shared_address(&shared.filters[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 16]);
#pragma unroll 12
    for (int word = 0; word < WORDS; word += 8) {
      const Gather gathers[2] = {shared.gathers[word + lane % 4], shared.gathers[word + 4 + lane % 4]};
      u32 inputs[STRIPS][4];
      UNROLLED for (int i = 0; i < 4 * STRIPS; ++i) inputs[i / 4][i % 4] = gathers[i % 4 / 2].from(pixels[i / 4 * 2 + i % 2]);
      UNROLLED for (int tile = 0; tile < TILES; tile += 2) {
        u32 weights[4];
        ldmatrix<false>(weights, filters + 8 * tile * FILTER_PITCH + 4 * word);
        UNROLLED for (int strip = 0; strip < STRIPS; ++strip) {
          mma<T>(sums[strip][tile], inputs[strip], weights[0], weights[1]);
          mma<T>(sums[strip][tile + 1], inputs[strip], weights[2], weights[3]);
        }
      }
    }
  }

  // A lane's columns, which have no default constructor to put them in an array.
  template <int INDEX, bool = (INDEX < COLUMNS)> struct Columns {
    Fragment column;
    bool valid;
    Columns<INDEX + 1> rest;

    static DEVICE int channel(int first_channel) { return first_channel + channel_of(lane_index() % 4, INDEX * WIDTH); }
    DEVICE Columns(const Params& p, int first_channel)
        : column(p.epilogue, min(channel(first_channel), p.out_channels - WIDTH)), valid(channel(first_channel) < p.out_channels), rest(p, first_channel) {}

    template <class Visit> DEVICE void each(Visit visit) {
      visit(column, valid, INDEX);
      if constexpr (INDEX + 1 < COLUMNS) rest.each(visit);
    }
  };
  template <int INDEX> struct Columns<INDEX, false> {
    DEVICE Columns(const Params&, int) {}
  };

  static DEVICE void store(const Sums& sums, const Params& p, Columns<0>& columns, const Tile& tile, int first_pixel) {
    columns.each([&](Fragment& column, bool valid, int index) {
      const int pixels = valid ? tile.pixels : 0;
      const auto pixel_of = [&](int i) { return first_pixel + 8 * i < pixels ? tile.first_pixel + first_pixel + 8 * i : -1; };
      store_rows<2 * STRIPS>(p.epilogue, column, pixel_of, [&](int i) {
        Vector<float, WIDTH> values;
        UNROLLED for (int j = 0, held = index * WIDTH; j < WIDTH; ++j, ++held) values[j] = sums[i / 2][held / 2][i % 2 * 2 + held % 2];
        return convert<T>(values);
      });
    });
  }

  static DEVICE void run(const Params& p) {
    const Patches<T>& patches = p.patches;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    char* stages = shared_memory() + sizeof(Shared);
    int worker = blockIdx.x;
    const int first_channel = p.slabs.divmod(worker) * CHANNELS, workers = p.slabs.divide(gridDim.x);
    const int patch_bytes = patches.rows * patches.pitch, warp = warp_index();
    Columns<0> columns(p, first_channel);

    // The first trip only starts a copy, and loads the filters behind it.
    for (int index = worker - workers, stage = 1; index < patches.tiles; index += workers, stage ^= 1) {
      if (index + workers < patches.tiles) patches.template copy<THREADS>(stages + (stage ^ 1) * patch_bytes, patches.tile(index + workers));
      cp_async_commit();
      if (index < 0) {
        const int n = THREADS - 1 - threadIdx.x, channel = first_channel + channel_at(n);
        if (n < CHANNELS) shared.bias[n] = p.epilogue.has_bias() && channel < p.out_channels ? p.epilogue.bias(channel) : 0.0f;
        load_filters(p, shared, first_channel);
      } else {
        const Tile tile = patches.tile(index);
        for (int pixel = 16 * STRIPS * warp; pixel < tile.pixels; pixel += 16 * STRIPS * WARPS) {
          Sums sums;
          multiply(sums, p, shared, stages + stage * patch_bytes, pixel + lane_index() / 4);
          store(sums, p, columns, tile, pixel + lane_index() / 4);
        }
      }
      cp_async_wait<0>();
      __syncthreads();
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) {
      columns.each([&](Fragment& column, bool valid, int) {
        publish_statistics<4, THREADS>(p.epilogue, column, valid, worker, threadIdx.x, shared_memory(), 0);
        __syncthreads();
      });
    }
  }
};
}  // namespace conv::stem
