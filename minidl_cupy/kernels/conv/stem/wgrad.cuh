// The weight gradient (wgrad) of a layer with few input channels.
//
//   GEMM view   M = output channels, N = the filter's entries (patches.cuh), K = output pixels.
//   Tile        A persistent block of warps_n x warps_k warps holds TILE_M channels by all of N, over all of its tiles of
//               pixels. A warp has WARP_N entries. The warps along K take a tile's K steps in turn, and are added at the
//               end, when the block writes one split of the split-K workspace.
//               With WGMMA, M and N trade places, so that the gathers are A and the tensor cores read the gradient where it is.
//   Pipeline    cp.async, in STAGES stages: a tile of the output's gradient, and its raw patch.
//   Bound by    reading the output's gradient; from 7x7 filters on, also by the tensor cores.
#pragma once
#include <kernels/conv/stem/patches.cuh>

namespace conv::stem {

// Shared memory holds the stages, and then each pixel's offset in the patch. In a stage, the gradient's pixels lie this
// far apart, which keeps those of one read in different banks. For wgmma they are swizzled instead. The patch follows them.
template <class T, int TILE_M, bool WGMMA> constexpr int GRADIENT_PITCH = (TILE_M + 8 - 8 * WGMMA) * sizeof(T);
// A warp takes so many K steps at once.
template <int WARP_N, bool WGMMA> constexpr int BATCH_STEPS = WGMMA ? 4 - WARP_N / 32 * 2 : 1;
// At the end the accumulators take their place, in rows of N floats with this bit set, again for the banks.
constexpr int STAGING_SKEW = 16;

// ALIGNMENT is that of a pixel of the gradient.
template <class T, class Layout, int ALIGNMENT, int WARPS, int TILE_M, int WARP_N, int STAGES, int BLOCKS, bool WGMMA> struct Wgrad {
  static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS, SIZE = sizeof(T), PITCH = GRADIENT_PITCH<T, TILE_M, WGMMA>;
  static constexpr int BATCH = BATCH_STEPS<WARP_N, WGMMA>;
  static constexpr int STEP_PIXELS = K_STEP_BYTES / SIZE, M_FRAGMENTS = TILE_M / MMA_M, N_PAIRS = WARP_N / (2 * MMA_N);
  // Quad q reads entries 2q and 2q + 1 of each 16. The even ones are one N fragment of a pair, and the odd ones the other.
  using Accumulators = Choose<WGMMA, float[N_PAIRS][TILE_M / 2], float[M_FRAGMENTS][N_PAIRS][2][4]>;
  using EntryOffsets = int[N_PAIRS][2];

  struct Params {
    Patches<T> patches;
    const T* gradient;
    float* workspace;
    int out_channels;
    int warps_n, warps_k;  // their product is at most WARPS
    int tile_pixels;       // rounded up to whole batches of K steps
    int stage_bytes;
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

  // Where a lane's pixels of one K step lie. If RAGGED, only the first `remaining` exist: the others' gradient is zero, and
  // their input must be too.
  template <bool RAGGED> struct Pixels {
    const char* places[STEP_PIXELS / 4];
    u32 masks[2];

    DEVICE Pixels(const char* patch, const int* pixel_offsets, int remaining) {
      constexpr int PER_WORD = 4 / SIZE;
      UNROLLED for (int half = 0; half < 2; ++half) {
        const int pixel = (lane_index() % 4 + 4 * half) * PER_WORD;
        const Vector<int, PER_WORD> offsets = load_vector<PER_WORD>(pixel_offsets + pixel);
        for (int i = 0; i < PER_WORD; ++i) {
          const bool follows = Layout::PIXEL_STEP && half + i > 0;
          places[half * PER_WORD + i] = follows ? places[0] + (4 * half * PER_WORD + i) * Layout::PIXEL_STEP : patch + offsets[i];
        }
        masks[half] = !RAGGED || pixel + PER_WORD <= remaining ? ~0u : pixel < remaining ? 0xFFFF : 0;
      }
    }
  };

  template <bool RAGGED>
  static DEVICE void multiply(Accumulators& accumulators, const char* gradient, const char* patch, const int* pixel_offsets,
                              const EntryOffsets& entries, int remaining) {
    if constexpr (WGMMA) {
      UNROLLED for (int step = 0; step < BATCH; ++step) {
        const Pixels<RAGGED> pixels(patch, pixel_offsets + step * STEP_PIXELS, remaining - step * STEP_PIXELS);
        u32 a[N_PAIRS][4];
        UNROLLED for (int pair = 0; pair < N_PAIRS; ++pair) {
          u32 gathered[2][2];
          gather(gathered, pixels.places, entries[pair]);
          UNROLLED for (int i = 0; i < 4; ++i) pin_register(a[pair][i] = gathered[i % 2][i / 2] & pixels.masks[i / 2]);
        }
        wgmma_fence();
        const u64 b = make_descriptor<PITCH>(shared_address(gradient) + step * STEP_PIXELS * PITCH);
        UNROLLED for (int pair = 0; pair < N_PAIRS; ++pair) wgmma_from_registers<T>(accumulators[pair], a[pair], b);
      }
      wgmma_commit(), wgmma_wait<0>(), pin(accumulators);
    } else {
      const Pixels<RAGGED> pixels(patch, pixel_offsets, remaining);
      u32 a[M_FRAGMENTS][4];
      UNROLLED for (int m = 0; m < M_FRAGMENTS; ++m) load_a(a[m], gradient + MMA_M * m * SIZE);
      UNROLLED for (int pair = 0; pair < N_PAIRS; ++pair) {
        u32 b[2][2];
        gather(b, pixels.places, entries[pair]);
        UNROLLED for (int i = 0; i < 2 * M_FRAGMENTS; ++i)
          mma<T>(accumulators[i / 2][pair][i % 2], a[i / 2], b[i % 2][0] & pixels.masks[0], b[i % 2][1] & pixels.masks[1]);
      }
    }
  }

  // Puts a warp's accumulators in rows of channels that lie `pitch` apart.
  static DEVICE void stage_sums(const Accumulators& accumulators, float* corner, int pitch) {
    const int lane = lane_index();
    UNROLLED for (int pair = 0; pair < N_PAIRS; ++pair) {
      if constexpr (WGMMA) {
        UNROLLED for (int n = 0; n < TILE_M / 4; ++n) {
          const int upper = accumulator_in_row(0, n);
          // Without the sums, the main loop would copy its accumulators to this order and back.
          const Vector<float, 2> adjacent = {accumulators[pair][upper] + 0.0f, accumulators[pair][upper + 2] + 0.0f};
          store_vector(corner + accumulator_column(upper, lane) * pitch + 16 * pair + lane / 4 * 2, adjacent);
        }
      } else {
        UNROLLED for (int half = 0; half < 2 * M_FRAGMENTS; ++half) {
          Vector<float, 4> adjacent;
          for (int i = 0; i < 4; ++i) adjacent[i] = accumulators[half / 2][pair][i % 2][accumulator_in_row(half % 2, i / 2)];
          store_vector(corner + (accumulator_row(0, lane) + 8 * half) * pitch + 16 * pair + 4 * (lane % 4), adjacent);
        }
      }
    }
  }

  // Adds up the warps along K in order, and drops the padded entries.
  static DEVICE void write_split(const Accumulators& accumulators, const Params& p, int warp_n, int warp_k, int first_channel) {
    const int entries = WARP_N * p.warps_n, pitch = entries | STAGING_SKEW;
    float* staged = reinterpret_cast<float*>(shared_memory());
    if (warp_k < p.warps_k) stage_sums(accumulators, staged + warp_k * TILE_M * pitch + WARP_N * warp_n, pitch);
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
    const int gradient_bytes = p.tile_pixels * PITCH, stage_bytes = p.stage_bytes;
    char* stages = shared_memory();
    int* pixel_offsets = reinterpret_cast<int*>(stages + STAGES * stage_bytes);

    const auto produce = [&](u32 index, int stage) {
      if (index < patches.tiles) {
        const Tile tile = patches.tile(index);
        const T* first = p.gradient + i64(tile.first_pixel) * p.out_channels + first_channel;
        const PixelRange pixels{first, tile.pixels, p.out_channels * SIZE, (p.out_channels - first_channel) * SIZE};
        grid_dependency_sync_after(u64(first));
        copy_pixels<ALIGNMENT, TILE_M * SIZE, PITCH, THREADS>(stages + stage * stage_bytes, pixels, p.tile_pixels);
        patches.template copy<Layout::ALIGNMENT, THREADS>(stages + stage * stage_bytes + gradient_bytes, tile);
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
      if constexpr (WGMMA) fence_async_proxy();
      __syncthreads();
      produce(index + (STAGES - 1) * gridDim.x, (stage + STAGES - 1) % STAGES);
      if (warp_k >= p.warps_k) continue;
      const char *gradient = stages + stage * stage_bytes, *patch = gradient + gradient_bytes;
      const int pixels = patches.tile(index).pixels;
      constexpr int AT_ONCE = BATCH * STEP_PIXELS;
      int pixel = warp_k * AT_ONCE;
      NOT_UNROLLED for (; pixel + AT_ONCE <= pixels; pixel += p.warps_k * AT_ONCE)
        multiply<false>(accumulators, gradient + pixel * PITCH, patch, pixel_offsets + pixel, entries, AT_ONCE);
      if (pixel < pixels)
        multiply<true>(accumulators, gradient + pixel * PITCH, patch, pixel_offsets + pixel, entries, pixels - pixel);
    }
    grid_dependency_sync();  // a block may have had no tile
    __syncthreads();
    write_split(accumulators, p, warp_n, warp_k, first_channel);
  }
};
}  // namespace conv::stem
