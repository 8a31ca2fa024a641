// Rung 3: the same GEMM on tensor cores, with ldmatrix and mma.sync.
//
//   GEMM view   M = pixels, N = output channels, K = taps x input channels. A K tile is one tap.
//   Tile        256 x 64 for a block, and 64 x 64 for each of its four warps.
#include "block_tile.cuh"

namespace tutorial {

struct WarpTile {
  static constexpr int M = 64, M_FRAGMENTS = M / MMA_M, N_FRAGMENTS = OUT_CHANNELS / MMA_N;
  const int lane = lane_index(), first_row = threadIdx.x / WARP * M;
  float accumulators[M_FRAGMENTS][N_FRAGMENTS][4] = {};

  DEVICE void multiply(KTile& tile) {
    // One ldmatrix brings four 8 x 8 matrices. This lane gives the address of one row of one of them.
    const int matrix = lane / 8, row = lane % 8;
    UNROLLED for (int k = 0; k < IN_CHANNELS; k += 16) {
      u32 a[M_FRAGMENTS][4], b[N_FRAGMENTS / 2][4];  // four matrices are one fragment of A, or two of B
      UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) {
        const int m = first_row + 16 * i + matrix % 2 * 8 + row;
        ldmatrix<false>(a[i], shared_address(tile.pixels) + PixelTile::offset(m, k + matrix / 2 * 8));
      }
      UNROLLED for (int j = 0; j < N_FRAGMENTS / 2; ++j) {
        const int n = 16 * j + matrix / 2 * 8 + row;
        ldmatrix<false>(b[j], shared_address(tile.filter) + FilterTile::offset(n, k + matrix % 2 * 8));
      }
      UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
        UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j)
          mma<bfloat16>(accumulators[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }

  // The epilogue. A lane has only pairs of adjacent channels, so whole rows are put together in shared memory first.
  DEVICE void store(const ForwardParams& p, char* staged, int first_pixel) const {
    UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i)
      UNROLLED for (int j = 0; j < N_FRAGMENTS; ++j)
        UNROLLED for (int d = 0; d < 4; d += 2) {
          const int m = first_row + MMA_M * i + accumulator_row(d, lane), n = MMA_N * j + accumulator_column(d, lane);
          const Vector<float, 2> pair{accumulators[i][j][d], accumulators[i][j][d + 1]};
          store_vector(PixelTile::at(staged, m, n), convert<bfloat16>(pair));
        }
    __syncthreads();
    copy_out(p.y, staged, [&](int row) { return first_pixel + row < p.images.pixels ? first_pixel + row : -1; });
  }
};

// A thread loads from the same 16 pixels at every tap. The accumulators leave too few registers to keep their
// positions, so it keeps a bit for each: whether it lies on an edge of its image, or past the end of the batch.
struct Loader {
  const ForwardParams& p;
  int first_pixel;
  u32 on_top = 0, on_bottom = 0, on_left = 0, on_right = 0, past_end = 0;

  DEVICE Loader(const ForwardParams& p, int first_pixel) : p(p), first_pixel(first_pixel) {
    UNROLLED for (int i = 0; i < OWN_PIXELS; ++i) {
      const int pixel = first_pixel + copied_row(i);
      const Position at = p.images.locate(pixel);
      on_top |= (at.row == 0) << i, on_bottom |= (at.row == p.images.height.value - 1) << i;
      on_left |= (at.column == 0) << i, on_right |= (at.column == p.images.width.value - 1) << i;
      past_end |= (pixel >= p.images.pixels) << i;
    }
  }

  // Calls copy(target, source, inside) for this thread's vectors of a K tile. One that is not inside must become zeros.
  template <class Copy> DEVICE void load(KTile& tile, int tap, Copy copy) const {
    const int down = tap / 3 - 1, right = tap % 3 - 1, top_row = copied_row(0), channel = copied_channel();
    u32 outside = past_end;
    if (down) outside |= down < 0 ? on_top : on_bottom;
    if (right) outside |= right < 0 ? on_left : on_right;
    const bfloat16* x = p.x + (first_pixel + top_row + down * p.images.width.value + right) * IN_CHANNELS + channel;
    const bfloat16* w = p.w + filter_index(top_row, tap, channel);
#pragma unroll 8  // an ordinary load holds four registers while in flight, and all 16 at once would spill
    for (int i = 0; i < OWN_PIXELS; ++i)
      copy(PixelTile::at(tile.pixels[0], copied_row(i), channel), x + i * ROW_STEP * IN_CHANNELS, !(outside >> i & 1));
    UNROLLED for (int i = 0; i < OUT_CHANNELS / ROW_STEP; ++i)
      copy(FilterTile::at(tile.filter[0], copied_row(i), channel), w + filter_index(i * ROW_STEP, 0, 0), true);
  }
};

struct Mma {
  static constexpr int THREADS = 4 * WARP, MIN_BLOCKS = 2;
  using SharedStorage = KTile;
  using Params = ForwardParams;

  static DEVICE void run(const Params& p) {
    auto& tile = *reinterpret_cast<SharedStorage*>(shared_memory());
    const int first_pixel = blockIdx.x * TILE_PIXELS;
    const Loader loader(p, first_pixel);
    WarpTile warp_tile;
    NOT_UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      loader.load(tile, tap, [](bfloat16* target, const bfloat16* source, bool inside) {
        store_vector(target, inside ? load_vector<VECTOR>(source) : Vector<bfloat16, VECTOR>{});
      });
      __syncthreads();
      warp_tile.multiply(tile);
      __syncthreads();
    }
    warp_tile.store(p, tile.pixels[0], first_pixel);
  }
};
}  // namespace tutorial
