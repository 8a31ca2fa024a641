// The weight gradient of a layer with few input channels.
//
// GEMM      M = output channels, N = the filter's slots (patches.cuh), K = output pixels.
// Tile      A block holds the sums of 16 TILES channels and all slots, over all of its tiles of pixels. A warp has
//           16 GROUPS slots; the warps that have the same ones take turns at a tile's pixels, and are added at the end.
// Pipeline  STAGES tiles of the output's gradient, each with its raw input patch.
// Bound by  Reading the output's gradient; from 7x7 filters on, also by the tensor cores.
#pragma once
#include <kernels/conv/stem/patches.cuh>

namespace conv::stem {

// UNIT is the alignment of a pixel of the gradient.
template <class T, class Layout, int UNIT, int WARPS, int TILES, int GROUPS, int STAGES, int BLOCKS> struct StemWeightGrad {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS;
  static constexpr int SIZE = sizeof(T), CHANNELS = 16 * TILES;
  static constexpr int STEP = 32 / SIZE;                // pixels in one multiplication
  static constexpr int PITCH = (CHANNELS + 8) * SIZE;  // keeps the pixels of one read in different banks
  // Lane g of a column of lanes reads a group's slots 2g and 2g + 1, which go to two multiplications.
  using Sums = float[TILES][GROUPS][2][4];
  using SlotOffsets = int[GROUPS][2];

  struct Params {
    Patches<T> patches;
    const T* gradient;
    float* partials;
    int out_channels;
    int slices, sharers;  // their product is at most WARPS
    int tile_pixels;      // rounded up to STEP
  };

  // The operand registers of a group's two multiplications, from this lane's pixels.
  static DEVICE void gather(u32 (&inputs)[2][2], const char* const (&pixels)[STEP / 4], const int (&offsets)[2]) {
    const auto element = [](const char* at) { return element_bits(reinterpret_cast<const T*>(at)); };
    UNROLLED for (int half = 0; half < 2; ++half) {
      if constexpr (SIZE == 4) {
        for (int i = 0; i < 2; ++i) inputs[i][half] = round_to_tf32(element(pixels[half] + offsets[i]));
      } else if constexpr (Layout::WHOLE_WORDS) {
        const u32 first = *reinterpret_cast<const u32*>(pixels[2 * half] + offsets[0]);
        const u32 second = *reinterpret_cast<const u32*>(pixels[2 * half + 1] + offsets[0]);
        inputs[0][half] = __byte_perm(first, second, 0x5410);
        inputs[1][half] = __byte_perm(first, second, 0x7632);
      } else {
        for (int i = 0; i < 2; ++i) inputs[i][half] = __byte_perm(element(pixels[2 * half] + offsets[i]), element(pixels[2 * half + 1] + offsets[i]), 0x5410);
      }
    }
  }

  static DEVICE void load_gradients(u32 (&to)[4], const char* corner) {
    const int lane = lane_index();
    if constexpr (SIZE == 2) {
      ldmatrix<true>(to, shared_address(corner) + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16);
    } else {
      UNROLLED for (int i = 0; i < 4; ++i) to[i] = round_to_tf32(*reinterpret_cast<const u32*>(corner + (lane % 4 + i / 2 * 4) * PITCH + (lane / 4 + i % 2 * 8) * 4));
    }
  }

  // Adds STEP pixels. If PARTIAL, only the first `remaining` exist: the others' gradient is zero, and their input must be too.
  template <bool PARTIAL>
  static DEVICE void multiply(Sums& sums, const char* gradient, const char* patch, const int* pixel_offsets, const SlotOffsets& slots, int remaining) {
    constexpr int PER_WORD = 4 / SIZE;
    const char* pixels[STEP / 4];
    u32 masks[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int pixel = (lane_index() % 4 + 4 * half) * PER_WORD;
      const Vector<int, PER_WORD> offsets = load_vector<PER_WORD>(pixel_offsets + pixel);
      for (int i = 0; i < PER_WORD; ++i) {
        const bool follows = Layout::PIXEL_STEP && half + i > 0;
        pixels[half * PER_WORD + i] = follows ? pixels[0] + (4 * half * PER_WORD + i) * Layout::PIXEL_STEP : patch + offsets[i];
      }
      masks[half] = !PARTIAL || pixel + PER_WORD <= remaining ? ~0u : pixel < remaining ? 0xFFFF : 0;
    }
    u32 gradients[TILES][4];
    UNROLLED for (int tile = 0; tile < TILES; ++tile) load_gradients(gradients[tile], gradient + 16 * tile * SIZE);
    UNROLLED for (int group = 0; group < GROUPS; ++group) {
      u32 inputs[2][2];
      gather(inputs, pixels, slots[group]);
      UNROLLED for (int i = 0; i < 2 * TILES; ++i) mma<T>(sums[i / 2][group][i % 2], gradients[i / 2], inputs[i % 2][0] & masks[0], inputs[i % 2][1] & masks[1]);
    }
  }

  // Adds up the sharers in order, and drops the padded slots.
  static DEVICE void write_partial(const Sums& sums, const Params& p, int slice, int sharer, int first_channel) {
    const int lane = lane_index(), slots = 16 * GROUPS * p.slices, pitch = slots | 16;
    float* shares = reinterpret_cast<float*>(shared_memory());
    if (sharer < p.sharers) {
      float* own = shares + (sharer * CHANNELS + lane / 4) * pitch + 16 * GROUPS * slice + 4 * (lane % 4);
      UNROLLED for (int row = 0; row < 2 * TILES; ++row) {
        UNROLLED for (int group = 0; group < GROUPS; ++group) {
          Vector<float, 4> adjacent;
          for (int i = 0; i < 4; ++i) adjacent[i] = sums[row / 2][group][i % 2][row % 2 * 2 + i / 2];
          store_vector(own + 8 * row * pitch + 16 * group, adjacent);
        }
      }
    }
    __syncthreads();
    // A thread adds eight channels of one slot.
    const int cells = p.patches.cells();
    NOT_UNROLLED for (int item = threadIdx.x; item < slots * (CHANNELS / 8); item += THREADS) {
      const int slot = item % slots, channel = item / slots * 8, cell = p.patches.slot(slot).cell;
      if (cell < 0) continue;
      float totals[8] = {};
#pragma unroll 2
      for (int other = 0; other < p.sharers; ++other) {
        UNROLLED for (int i = 0; i < 8; ++i) totals[i] += shares[(other * CHANNELS + channel + i) * pitch + slot];
      }
      float* target = p.partials + (i64(blockIdx.x) * p.out_channels + first_channel + channel) * cells + cell;
      UNROLLED for (int i = 0; i < 8; ++i)
        if (first_channel + channel + i < p.out_channels) target[i * cells] = totals[i];
    }
  }

  static DEVICE void run(const Params& p) {
    const Patches<T>& patches = p.patches;
    const int warp = warp_index(), slice = warp % p.slices, sharer = warp / p.slices, first_channel = blockIdx.y * CHANNELS;
    int* pixel_offsets = reinterpret_cast<int*>(shared_memory());
    char* stages = reinterpret_cast<char*>(pixel_offsets + p.tile_pixels);
    const int gradient_bytes = p.tile_pixels * PITCH, stage_bytes = gradient_bytes + patches.rows * patches.pitch;

    const auto fetch = [&](u32 index, int stage) {
      if (index < patches.tiles) {
        const Tile tile = patches.tile(index);
        const T* first = p.gradient + i64(tile.first_pixel) * p.out_channels + first_channel;
        const PixelRun run{first, tile.pixels, p.out_channels * SIZE, (p.out_channels - first_channel) * SIZE};
        copy_pixels<UNIT, CHANNELS * SIZE, PITCH, THREADS>(stages + stage * stage_bytes, run, p.tile_pixels);
        patches.template copy<THREADS>(stages + stage * stage_bytes + gradient_bytes, tile);
      }
      cp_async_commit();
    };
    NOT_UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) fetch(blockIdx.x + stage * gridDim.x, stage);

    NOT_UNROLLED for (int pixel = threadIdx.x; pixel < p.tile_pixels; pixel += THREADS) pixel_offsets[pixel] = patches.pixel_offset(pixel);
    SlotOffsets slots;
    UNROLLED for (int i = 0; i < 2 * GROUPS; ++i) slots[i / 2][i % 2] = patches.slot(16 * (GROUPS * slice + i / 2) + lane_index() / 4 * 2 + i % 2).offset;

    Sums sums = {};
    for (u32 index = blockIdx.x, stage = 0; index < patches.tiles; index += gridDim.x, stage = (stage + 1) % STAGES) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();
      fetch(index + (STAGES - 1) * gridDim.x, (stage + STAGES - 1) % STAGES);
      if (sharer >= p.sharers) continue;
      const char *gradient = stages + stage * stage_bytes, *patch = gradient + gradient_bytes;
      const int pixels = patches.tile(index).pixels;
      int pixel = sharer * STEP;
      NOT_UNROLLED for (; pixel + STEP <= pixels; pixel += p.sharers * STEP) multiply<false>(sums, gradient + pixel * PITCH, patch, pixel_offsets + pixel, slots, STEP);
      if (pixel < pixels) multiply<true>(sums, gradient + pixel * PITCH, patch, pixel_offsets + pixel, slots, pixels - pixel);
    }
    __syncthreads();
    write_partial(sums, p, slice, sharer, first_channel);
  }
};
}  // namespace conv::stem
