// The MMAs of stacked.cuh. A pane is a rectangle of the result's pixels, and a stack is eight images.
//
// An MMA's N is one pixel of a stack, and its M is 16 channels. Which pixel a tap reads is then known at compile time,
// so a tap in the padding has no MMA, and a source pixel's fragment is read once for all its taps.
//
//   source pixels     0  1  2  3        a pane as wide as its image, under three taps:
//   result 0       *  .  .              10 MMAs for 12
//   result 1          .  .  .
//   result 2             .  .  .
//   result 3                .  .  *
#pragma once
#include <kernels/kit/tiles.cuh>

namespace conv::implicit_gemm {

constexpr int STACK = MMA_N, PANE_CHANNELS = 64;

// One side of a pane: RESULTS pixels that read SOURCES, from FIRST on. If the image has just two panes this way, the second
// may be walked from the far edge with the filter MIRRORED, so that both have the padding on the same side.
template <bool DGRAD, int KERNEL, int STRIDE, int DILATION, int BEFORE, int RESULT_COUNT, int FIRST, int SOURCE_COUNT, bool MIRRORED> struct PaneAxis {
  static constexpr int TAPS = KERNEL, RESULTS = RESULT_COUNT, SOURCES = SOURCE_COUNT;

  // Or -1, if that tap adds nothing.
  static DEVICE constexpr int source_of(int result, int tap) {
    const int reach = DGRAD ? result + BEFORE - tap * DILATION : result * STRIDE + tap * DILATION - BEFORE;
    const int source = (DGRAD ? reach / STRIDE : reach) - FIRST;
    return (DGRAD && reach % STRIDE) || source < 0 || source >= SOURCES ? -1 : source;
  }

  // These turn a place in a pane into one in the image, or into -1.
  static DEVICE int source_at(int pane, int source, int size) {
    const int at = MIRRORED ? FIRST + source : pane * (DGRAD ? RESULTS / STRIDE : RESULTS * STRIDE) + FIRST + source;
    return u32(at) >= u32(size) ? -1 : MIRRORED && pane ? size - 1 - at : at;
  }
  static DEVICE int result_at(int pane, int result, int size) {
    return pane * RESULTS + result >= size ? -1 : MIRRORED && pane ? size - 1 - result : pane * RESULTS + result;
  }
  static DEVICE int tap_at(int pane, int tap) { return MIRRORED && pane ? TAPS - 1 - tap : tap; }
};

// A K tile is one K step: of the source's pixels, and then of the filter's taps. The stacks' panes lie below each other, so
// that a block has ROWS of results, and lines of sources. Its upper warps take the UPPER_ROWS, and its lower warps the rest.
template <class T, bool DGRAD, class Y, class X, int STACKS> struct PaneMma {
  static constexpr int HALF = PANE_CHANNELS / MMA_M * WARP, THREADS = 2 * HALF, TILE_K = K_STEP_BYTES / sizeof(T), TAPS = Y::TAPS * X::TAPS;
  static constexpr int ROWS = STACKS * Y::RESULTS, UPPER_ROWS = (ROWS + 1) / 2, WARP_PIXELS = UPPER_ROWS * X::RESULTS;
  static constexpr int SOURCE_PIXELS = STACKS * Y::SOURCES * X::SOURCES, PIXEL_BYTES = STACK * K_STEP_BYTES, TAP_BYTES = PANE_CHANNELS * K_STEP_BYTES;
  static constexpr int FILTER_AT = SOURCE_PIXELS * PIXEL_BYTES, BYTES = FILTER_AT + TAPS * TAP_BYTES;

  using Accumulators = float[WARP_PIXELS][4];
  struct Fragments { u32 pixels[(X::SOURCES + 1) / 2][4], filter[Y::TAPS][X::TAPS][4]; };
  struct Reader {
    FragmentReader<T, OperandTile<T, 2 * STACK, false, TILE_K>, false> pixels{0, 0};
    FragmentReader<T, OperandTile<T, PANE_CHANNELS, DGRAD, TILE_K>, true> filter{FILTER_AT, int(threadIdx.x % HALF / WARP * MMA_M)};
  };

  // For the warps that have these rows. A step takes one line, and the filter's rows that this line is the first to need.
  template <int BEGIN, int END> struct Rows {
    static DEVICE constexpr int line_of(int row, int tap) {
      const int source = Y::source_of(row % Y::RESULTS, tap);
      return source < 0 ? -1 : row / Y::RESULTS * Y::SOURCES + source;
    }
    // Of the lines that these rows of the filter read, the first or the last.
    static DEVICE constexpr int outermost(bool first, int begin_tap, int end_tap) {
      int found = -1;
      UNROLLED for (int tap = begin_tap; tap < end_tap; ++tap)
        UNROLLED for (int row = BEGIN; row < END; ++row)
          if (const int line = line_of(row, tap); line >= 0 && (found < 0 || (line < found) == first)) found = line;
      return found;
    }
    static constexpr int TOP = outermost(true, 0, Y::TAPS), STEPS = outermost(false, 0, Y::TAPS) + 1 - TOP;
    static_assert(TOP >= 0);

    static DEVICE void read(const Reader& reader, Fragments& to, int stage, int step) {
      const int line = TOP + step;
      UNROLLED for (int r = 0; r < Y::TAPS; ++r)
        UNROLLED for (int s = 0; s < X::TAPS; ++s)
          if (outermost(true, r, r + 1) == line) reader.filter.read(to.filter[r][s], stage + (r * X::TAPS + s) * TAP_BYTES, 0, 0);
      UNROLLED for (int x = 0; x < X::SOURCES; x += 2) reader.pixels.read(to.pixels[x / 2], stage + (line * X::SOURCES + x) * PIXEL_BYTES, 0, 0);
    }
    static DEVICE void multiply(Accumulators& sums, const Fragments& from, int step) {
      UNROLLED for (int s = 0; s < X::TAPS; ++s)
        UNROLLED for (int row = BEGIN; row < END; ++row)
          UNROLLED for (int r = 0; r < Y::TAPS; ++r)
            UNROLLED for (int column = 0; column < X::RESULTS; ++column) {
              const int x = X::source_of(column, s);
              if (x < 0 || line_of(row, r) != TOP + step) continue;
              const u32* const pixel = from.pixels[x / 2] + x % 2 * 2;
              mma<T>(sums[(row - BEGIN) * X::RESULTS + column], from.filter[r][s], pixel[0], pixel[1]);
            }
    }
  };
};
}  // namespace conv::implicit_gemm
