// Tiles of points, and the boxes of pixels that they read. A point is a pixel of the result, or in a strided dgrad one
// pixel of each phase.
//
// A tile is cut into bands of ROWS rows, and the bands' columns are numbered straight through. Any 16 of those columns
// are a stack of ROWS MMA fragments, whatever the image's width, and each is one row pointer of ldmatrix.
//
// An operand's box lies densely in shared memory, halo included. Its pixels are an odd number of 16-byte vectors apart,
// which spreads them over the banks with no swizzle, so a filter tap is a constant added to a pointer.
#pragma once
#include <kernels/kit/fragments.cuh>

namespace conv::narrow {

constexpr int STACK_COLUMNS = MMA_M, VECTOR_BYTES = K_STEP_BYTES / 2, MAX_TAPS = 64;

struct Coord { int x, y, z, sample; };

// The sizes of the first three axes, to take a flat index apart.
struct Extents {
  FastDivmod x, y, z;
  DEVICE Coord locate(int index) const { return {x.divmod(index), y.divmod(index), z.divmod(index), index}; }
};

struct Tiling {
  Extents tiles, bands;
  Coord size;  // of a tile, in points
  int count, columns, stacks;

  DEVICE Coord corner_of(int tile) const {
    const Coord at = tiles.locate(tile);
    return {at.x * size.x, at.y * size.y, at.z * size.z, at.sample * size.sample};
  }
  // The top point of a column, within its tile. The last stack is filled up with repeats.
  template <int ROWS> DEVICE Coord top_of(int column) const {
    const Coord at = bands.locate(min(column, columns - 1));
    return {at.x, at.y * ROWS, at.z, at.sample};
  }
};

// A filter tap, or the top one of those that share their rows of pixels.
struct Tap {
  int pixel_offset;  // bytes, from a point's pointer
  int filter_tap;
};

// TMA also pads the pixels, writes the halo's zeros and rounds to TF32.
struct TmaLoader {
  static constexpr bool USES_TMA = true;
  TensorMap map;
  int pixel_words;       // if not 0, the map's first axis is a whole row of pixels, which TMA copies sooner
  int windows_as_depth;  // if set, its depth axis counts the windows, so that a pixel's padding is not read from memory

  DEVICE void load(u32 target, const Coord& at, int window, int channels, u32 barrier) const {
    const int first = windows_as_depth ? 0 : window * channels + at.x * pixel_words;
    tma_load(target, map, barrier, {first, pixel_words ? 0 : at.x, at.y, windows_as_depth ? window : at.z, at.sample});
  }
};

// All threads load together. Each takes runs of vectors that lie one below the other, so that few addresses are worked out.
template <class T> struct CpAsyncLoader {
  static constexpr bool USES_TMA = false;
  const T* data;
  Coord size;
  Extents runs;  // the box, with its rows counted in runs
  FastDivmod pixel_vectors;
  int all_channels, pixel_bytes, box_rows, run_rows, run_count;

  DEVICE void load(u32 target, const Coord& corner, int window, int channels) const {
    const int row_bytes = runs.x.value * pixel_bytes;
    NOT_UNROLLED for (int index = threadIdx.x; index < run_count; index += blockDim.x) {
      int run = index;
      const int vector = pixel_vectors.divmod(run), channel = window * channels + vector * int(VECTOR_BYTES / sizeof(T));
      const Coord at = runs.locate(run);
      const int top = at.y * run_rows, first_y = corner.y + top, end_y = corner.y + min(top + run_rows, box_rows);
      const u32 x = corner.x + at.x, z = corner.z + at.z, sample = corner.sample + at.sample;
      const u32 height = x < size.x && z < size.z && sample < size.sample && channel < all_channels ? size.y : 0;
      const T* from = data + (((i64((sample * size.z + z) * size.y) + first_y) * size.x + x) * all_channels + channel);
      u32 to = target + ((at.sample * runs.z.value + at.z) * box_rows + top) * row_bytes + at.x * pixel_bytes + vector * VECTOR_BYTES;
#pragma unroll 2
      for (int y = first_y; y < end_y; ++y, from += i64(size.x) * all_channels, to += row_bytes) cp_async<VECTOR_BYTES>(to, from, u32(y) < height);
    }
  }
};

// One tensor as a kernel reads it: a block sees one window of its channels.
template <class Loader> struct Operand {
  Loader loader;
  Coord step, origin;  // the box of point p begins at pixel p * step + origin
  Coord pitch;         // bytes from one point to the next, in shared memory
  int stage_offset, window_channels;
  FastDivmod n_tiles_per_window;

  DEVICE int window() const { return n_tiles_per_window.divide(blockIdx.x); }
  DEVICE int offset_of(const Coord& point) const {
    return stage_offset + point.x * pitch.x + point.y * pitch.y + point.z * pitch.z + point.sample * pitch.sample;
  }
  template <class... Barrier> DEVICE void load(u32 stage, const Coord& point, Barrier... barrier) const {
    const Coord at = {point.x * step.x + origin.x, point.y * step.y + origin.y, point.z * step.z + origin.z, point.sample};
    loader.load(stage + stage_offset, at, window(), window_channels, barrier...);
  }
};

// TMA has rounded to TF32 already, and cp.async has not.
template <class T, class Loader, int COUNT> DEVICE void round_fragments(u32 (&words)[COUNT]) {
  UNROLLED for (u32& word : words) word = Loader::USES_TMA ? word : as_operand<T>(word);
}

// Loads B fragments that lie `pitch` bytes apart, two at a time. The lanes point at B's matrices in fragments.cuh.
template <bool TRANSPOSE, int COUNT> DEVICE void load_b_fragments(u32 (&to)[COUNT], u32 pointer, int pitch) {
  UNROLLED for (int n = 0; n < COUNT / 2; n += 2) {
    if (n + 1 < COUNT / 2) ldmatrix<TRANSPOSE>(reinterpret_cast<u32(&)[4]>(to[2 * n]), pointer + n * pitch);
    else ldmatrix<TRANSPOSE>(reinterpret_cast<u32(&)[2]>(to[2 * n]), pointer + n * pitch);
  }
}
}  // namespace conv::narrow
