// The weight gradient (wgrad) of a layer with few input channels.
//
//   GEMM view   M = output channels, N = the filter's entries (patches.cuh), K = output pixels.
//   Tile        A persistent block of warps_n x warps_k warps holds TILE_M channels by all of N, over all of its tiles of
//               pixels. A warp has WARP_N entries. The warps along K take a tile's K steps in turn, and are added at the
//               end, when the block writes one split of the split-K workspace.
//   Pipeline    cp.async, in STAGES stages: a tile of the output's gradient, and its raw patch.
//   Bound by    reading the output's gradient; from 7x7 filters on, also by the tensor cores.
#pragma once
#include <kernels/conv/stem/patches.cuh>

namespace conv::stem {

// Shared memory holds each pixel's offset in the patch, and then the stages. In a stage, the gradient's pixels lie this
// far apart, which keeps those of one read in different banks. The patch follows them.
template <class T, int TILE_M> constexpr int GRADIENT_PITCH = (TILE_M + 8) * sizeof(T);
// At the end the accumulators take their place, in rows of N floats with this bit set, again for the banks.
constexpr int STAGING_SKEW = 16;

// ALIGNMENT is that of a pixel of the gradient.
template <class T, class Layout, int ALIGNMENT, int WARPS, int TILE_M, int WARP_N, int STAGES, int BLOCKS> struct Wgrad {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS, SIZE = sizeof(T), PITCH = GRADIENT_PITCH<T, TILE_M>;
  static constexpr int STEP_PIXELS = K_STEP_BYTES / SIZE, M_FRAGMENTS = TILE_M / MMA_M, N_PAIRS = WARP_N / (2 * MMA_N);
  // Quad q reads entries 2q and 2q + 1 of each 16. The even ones are one N fragment of a pair, and the odd ones the other.
  using Accumulators = float[M_FRAGMENTS][N_PAIRS][2][4];
  using EntryOffsets = int[N_PAIRS][2];

  struct Params {
    Patches<T> patches;
    const T* gradient;
    float* workspace;
    int out_channels;
    int warps_n, warps_k;  // their product is at most WARPS
    int tile_pixels;       // rounded up to whole K steps
  };

  // A pair of B fragments, from this lane's pixels.
  static DEVICE void gather(u32 (&b)[2][2], const char* const (&pixels)[STEP_PIXELS / 4], const int (&offsets)[2]) {
    constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
    const auto element = [&](int pixel, int i) { return element_bits(reinterpret_cast<const T*>(pixels[pixel] + offsets[i])); };
    UNROLLED for (int half = 0; half < 2; ++half) {
      if constexpr (SIZE == 4) {
        for (int i = 0; i < 2; ++i) b[i][half] = round_to_tf32(element(half, i));
      } else if constexpr (Layout::WHOLE_WORDS) {
        const u32 first = word_at(pixels[2 * half] + offsets[0]), second = word_at(pixels[2 * half + 1] + offsets[0]);
        b[0][half] = __byte_perm(first, second, LOW_HALVES);
        b[1][half] = __byte_perm(first, second, HIGH_HALVES);
      } else {
        for (int i = 0; i < 2; ++i) b[i][half] = __byte_perm(element(2 * half, i), element(2 * half + 1, i), LOW_HALVES);
      }
    }
  }

  // As the kit's FragmentReader, from a transposed tile that is padded and not swizzled.
  static DEVICE void load_a(u32 (&to)[4], const char* corner) {
    const int lane = lane_index();
    if constexpr (SIZE == 2) {
      const int pixel = lane % 8 + lane / 16 * 8;
      ldmatrix<true>(to, shared_address(corner) + pixel * PITCH + matrix_row<true>(lane / 8) * SIZE);
    } else {
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int pixel = lane % 4 + i / 2 * 4, channel = lane / 4 + i % 2 * 8;
        to[i] = round_to_tf32(word_at(corner + pixel * PITCH + channel * SIZE));
      }
    }
  }

  // If RAGGED, only the first `remaining` pixels exist: the others' gradient is zero, and their input must be too.
  template <bool RAGGED>
  static DEVICE void k_step(Accumulators& accumulators, const char* gradient, const char* patch, const int* pixel_offsets,
                            const EntryOffsets& entries, int remaining) {
    constexpr int PER_WORD = 4 / SIZE;
    const char* pixels[STEP_PIXELS / 4];
    u32 masks[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int pixel = (lane_index() % 4 + 4 * half) * PER_WORD;
      const Vector<int, PER_WORD> offsets = load_vector<PER_WORD>(pixel_offsets + pixel);
      for (int i = 0; i < PER_WORD; ++i) {
        const bool follows = Layout::PIXEL_STEP && half + i > 0;
        pixels[half * PER_WORD + i] = follows ? pixels[0] + (4 * half * PER_WORD + i) * Layout::PIXEL_STEP : patch + offsets[i];
      }
      masks[half] = !RAGGED || pixel + PER_WORD <= remaining ? ~0u : pixel < remaining ? 0xFFFF : 0;
    }
    u32 a[M_FRAGMENTS][4];
    UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m) load_a(a[m], gradient + MMA_M * m * SIZE);
    UNROLLED for (int pair = 0; pair < N_PAIRS; ++pair) {
      u32 b[2][2];
      gather(b, pixels, entries[pair]);
      UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i)
        mma<T>(accumulators[i / 2][pair][i % 2], a[i / 2], b[i % 2][0] & masks[0], b[i % 2][1] & masks[1]);
    }
  }

  // Adds up the warps along K in order, and drops the padded entries.
  static DEVICE void write_split(const Accumulators& accumulators, const Params& p, int warp_n, int warp_k, int first_channel) {
    const int lane = lane_index(), entries = WARP_N * p.warps_n, pitch = entries | STAGING_SKEW;
    float* staged = reinterpret_cast<float*>(shared_memory());
    if (warp_k < p.warps_k) {
      float* own = staged + (warp_k * TILE_M + accumulator_row(0, lane)) * pitch + WARP_N * warp_n + 4 * (lane % 4);
      UNROLLED for (int half = 0; half < 2 * M_FRAGMENTS; ++half) {
        UNROLLED for (int pair = 0; pair < N_PAIRS; ++pair) {
          Vector<float, 4> adjacent;
          for (int i = 0; i < 4; ++i) adjacent[i] = accumulators[half / 2][pair][i % 2][accumulator_in_row(half % 2, i / 2)];
          store_vector(own + 8 * half * pitch + 16 * pair, adjacent);
        }
      }
    }
    __syncthreads();
    // A thread adds eight channels of one entry.
    const int filter_size = p.patches.filter_size();
    NOT_UNROLLED for (int index = threadIdx.x; index < entries * (TILE_M / 8); index += THREADS) {
      const int entry = index % entries, channel = index / entries * 8, element = p.patches.entry(entry).element;
      if (element < 0) continue;
      float totals[8] = {};
#pragma unroll 2
      for (int other = 0; other < p.warps_k; ++other) {
        UNROLLED for (int i = 0; i < 8; ++i) totals[i] += staged[(other * TILE_M + channel + i) * pitch + entry];
      }
      float* target = p.workspace + (i64(blockIdx.x) * p.out_channels + first_channel + channel) * filter_size + element;
      UNROLLED for (int i = 0; i < 8; ++i)
        if (first_channel + channel + i < p.out_channels) target[i * filter_size] = totals[i];
    }
  }

  static DEVICE void run(const Params& p) {
    const Patches<T>& patches = p.patches;
    const int warp = warp_index(), warp_n = warp % p.warps_n, warp_k = warp / p.warps_n, first_channel = blockIdx.y * TILE_M;
    int* pixel_offsets = reinterpret_cast<int*>(shared_memory());
    char* stages = reinterpret_cast<char*>(pixel_offsets + p.tile_pixels);
    const int gradient_bytes = p.tile_pixels * PITCH, stage_bytes = gradient_bytes + patches.rows * patches.pitch;

    const auto produce = [&](u32 index, int stage) {
      if (index < patches.tiles) {
        const Tile tile = patches.tile(index);
        const T* first = p.gradient + i64(tile.first_pixel) * p.out_channels + first_channel;
        const PixelRange pixels{first, tile.pixels, p.out_channels * SIZE, (p.out_channels - first_channel) * SIZE};
        copy_pixels<ALIGNMENT, TILE_M * SIZE, PITCH, THREADS>(stages + stage * stage_bytes, pixels, p.tile_pixels);
        patches.template copy<THREADS>(stages + stage * stage_bytes + gradient_bytes, tile);
      }
      cp_async_commit();
    };
    NOT_UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) produce(blockIdx.x + stage * gridDim.x, stage);

    NOT_UNROLLED for (int pixel = threadIdx.x; pixel < p.tile_pixels; pixel += THREADS)
      pixel_offsets[pixel] = patches.pixel_offset(pixel);
    EntryOffsets entries;
    UNROLLED for (int i = 0; i < 2 * N_PAIRS; ++i)
      entries[i / 2][i % 2] = patches.entry(16 * (N_PAIRS * warp_n + i / 2) + lane_index() / 4 * 2 + i % 2).offset;

    Accumulators accumulators = {};
    for (u32 index = blockIdx.x, stage = 0; index < patches.tiles; index += gridDim.x, stage = (stage + 1) % STAGES) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();
      produce(index + (STAGES - 1) * gridDim.x, (stage + STAGES - 1) % STAGES);
      if (warp_k >= p.warps_k) continue;
      const char *gradient = stages + stage * stage_bytes, *patch = gradient + gradient_bytes;
      const int pixels = patches.tile(index).pixels;
      int pixel = warp_k * STEP_PIXELS;
      NOT_UNROLLED for (; pixel + STEP_PIXELS <= pixels; pixel += p.warps_k * STEP_PIXELS)
        k_step<false>(accumulators, gradient + pixel * PITCH, patch, pixel_offsets + pixel, entries, STEP_PIXELS);
      if (pixel < pixels)
        k_step<true>(accumulators, gradient + pixel * PITCH, patch, pixel_offsets + pixel, entries, pixels - pixel);
    }
    __syncthreads();
    write_split(accumulators, p, warp_n, warp_k, first_channel);
  }
};
}  // namespace conv::stem
