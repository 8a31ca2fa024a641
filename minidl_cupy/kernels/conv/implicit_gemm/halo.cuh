// Halo reuse in the interleaved loop, for fprop and dgrad with no stride, that are padded to the same width.
//
// The taps of a filter row read the same pixels, a few points apart. So a K tile is one such row: a box of pixels, a little
// longer than the tile, and a tile of the filter for each tap. The tap table has the other axes only.
//
//   rows of the box    y3 | x0  x1  x2  x3 | z0  ...  0      image rows of 4 pixels, and then rows of zeros
//   tap 0                   *   x0  x1  x2                   what the points of row x read
//   tap 2                   x1  x2  x3  *
//
// ldmatrix takes a pointer from each lane. Where a tap falls in the padding (*) that lane points at zeros, so no MMA is wasted.
#pragma once
#include <kernels/conv/implicit_gemm/vector_loaders.cuh>

namespace conv::implicit_gemm {

constexpr int ZERO_ROWS = 8, MAX_HALO = matmul::BOX_MARGIN - ZERO_ROWS;

// The filter's tiles for all the taps of a row, in fprop. It follows the box's loader, whose thread has the same index of K.
template <class BlockMma, class BoxLoader> struct FpropTapsLoader : VectorCopies<BlockMma, BlockMma::TILE_N, false> {
  using Copies = VectorCopies<BlockMma, BlockMma::TILE_N, false>;
  using T = typename BlockMma::T;
  static constexpr int COPIES = BlockMma::TAPS * Copies::COPIES;

  const BoxLoader& box;
  const int filter_taps, tap_bytes = box.table.channels.value * sizeof(T);
  const char *in_first_row, *first;
  int rows_left, rows_now;

  DEVICE FpropTapsLoader(const BoxLoader& box, int taps) : box(box), filter_taps(taps) {}
  DEVICE void aim(const T* filter, Window window) {
    const int row = window.mn_begin + Copies::first_row();
    in_first_row = stepped(filter, row * filter_taps, tap_bytes), rows_left = window.mn_end - row;
    advance();
  }
  DEVICE void advance() {
    first = stepped(in_first_row, box.place.tap * (BlockMma::TAPS - 1) * box.table.channels.value + box.k, sizeof(T));
    rows_now = opaque(box.place.tap < box.last_tap ? rows_left : 0);
  }
  DEVICE Source source(int index, int) const {
    const int tap = index / Copies::OWN_ROWS, r = index % Copies::OWN_ROWS;
    return {index ? stepped(first, r * Copies::ROW_STEP * filter_taps + tap, tap_bytes) : first, r * Copies::ROW_STEP < rows_now};
  }
  DEVICE void start(int tile, int i, Source source) { Copies::start(tile + i / Copies::COPIES * Copies::Tile::BYTES, i % Copies::COPIES, source); }
};

// The same in dgrad.
template <class BlockMma, int RANK> struct DgradTapsLoader : DgradFilterLoader<BlockMma, RANK> {
  using First = DgradFilterLoader<BlockMma, RANK>;
  using First::First;
  static constexpr int COPIES = BlockMma::TAPS * First::COPIES;

  DEVICE Source source(int index, int c) const { return First::source(index % First::OWN_ROWS, c, index / First::OWN_ROWS); }
  DEVICE void start(int tile, int i, Source source) { First::start(tile + i / First::COPIES * First::Tile::BYTES, i % First::COPIES, source); }
};

// As an MmaSync's Reader. The K steps of one tap follow each other.
template <class BlockMma, class FilterTile, bool BACKWARDS> struct HaloReader {
  using T = typename BlockMma::T;
  using Box = OperandTile<T, matmul::SharedStorage<BlockMma>::A_ROWS, false, BlockMma::TILE_K>;
  static constexpr int CENTRE = BlockMma::TAPS / 2, TAP_STEPS = BlockMma::K_BYTES / K_STEP_BYTES, FRAGMENT_BYTES = MMA_M * Box::PITCH;

  const FastDivmod& width;
  const int dilation;
  FragmentReader<T, FilterTile, false> b{matmul::SharedStorage<BlockMma>::B_AT, BlockMma::first_n()};
  u32 rows[BlockMma::TAPS][BlockMma::M_FRAGMENTS];

  DEVICE HaloReader(const FastDivmod& width, int dilation) : width(width), dilation(dilation) { b.keep_in_registers(); }

  template <class WorkTile> DEVICE void aim(const WorkTile& tile) {
    const int lane = lane_index(), column = matrix_half<true>(lane / 8) * 16 / sizeof(T);
    const int m = BlockMma::first_m() + matrix_row<true>(lane / 8) + lane % 8;
    u32 xs[BlockMma::M_FRAGMENTS];
    UNROLLED for (int i = 0; i < BlockMma::M_FRAGMENTS; ++i) {
      int point = tile.first_m + m + i * MMA_M;
      xs[i] = width.divmod(point);
    }
    UNROLLED for (int tap = 0; tap < BlockMma::TAPS; ++tap) {
      const int shift = (BACKWARDS ? CENTRE - tap : tap - CENTRE) * dilation, row = m + shift + CENTRE * dilation;
      const u32 base = shared_address(shared_memory()), first = opaque(base + Box::offset(row, column));
      const u32 zeros = base + Box::offset(Box::ROWS - ZERO_ROWS + row % ZERO_ROWS, column);  // in the same banks
      UNROLLED for (int i = 0; i < BlockMma::M_FRAGMENTS; ++i)
        rows[tap][i] = tap == CENTRE || xs[i] + shift < u32(width.value) ? first + i * FRAGMENT_BYTES : zeros;
    }
  }

  DEVICE void read(typename BlockMma::Fragments& to, int stage, int step) {
    const int tap = step / TAP_STEPS, k_step = step % TAP_STEPS;
    // A stage is never negative. But if this did not seem to vary, the pointers would be worked out ahead, and spill.
    const u32 swizzle = k_step ? k_step * K_STEP_BYTES + (stage >> 31) : 0;
    UNROLLED for (int j = 0; j < BlockMma::N_FRAGMENTS / 2; ++j) b.read(to.b[j], stage + tap * FilterTile::BYTES, j, k_step);
    UNROLLED for (int i = 0; i < BlockMma::M_FRAGMENTS; ++i) {
      const int own = tap == CENTRE ? 0 : i;  // the centre meets no padding, so one pointer serves all its fragments
      ldmatrix<false>(to.a[i], (rows[tap][own] ^ swizzle) + (i - own) * FRAGMENT_BYTES + stage);
    }
  }
};
}  // namespace conv::implicit_gemm
