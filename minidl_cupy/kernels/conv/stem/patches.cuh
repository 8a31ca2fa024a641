// How fprop and wgrad see the input.
//
// A tile is some whole rows of one sample's output, or part of one row, so its pixels are adjacent in memory. Its patch
// is the input rows under it, copied raw. With channels last, one row of the filter meets adjacent elements of a patch
// row, so the element that a pixel multiplies by a filter's entry lies at pixel_offset(pixel) + Entry::offset.
#pragma once
#include <kernels/conv/stem/operands.cuh>

namespace conv::stem {

struct Tile {
  int sample, row, column;  // of its first output pixel
  int first_pixel, pixels;
};

// One index of the GEMM axis that goes over the filter: K in fprop, and N in wgrad.
struct Entry {
  int offset;   // bytes into the patch
  int element;  // in an output channel's filter, or -1 where the axis is padded
};

// What a kernel may assume of the patch, to save instructions.
template <int ALIGNMENT_, bool WORDS, int STEP> struct PatchLayout {
  static constexpr int ALIGNMENT = ALIGNMENT_;  // of the input's rows
  static constexpr bool WHOLE_WORDS = WORDS;  // for every pixel, the filter's rows start on a word
  static constexpr int PIXEL_STEP = STEP;     // if not 0, each sixteen pixels lie in one row, this many bytes apart
};

template <class T> struct Patches {
  const T* input;
  int height, row_bytes, out_height, out_width;
  int tiles, tile_rows;
  FastDivmod tile_columns, tiles_down, tiles_across;  // the tiles of one sample
  int row_stride, pad_top, column_stride_bytes;
  int left_bytes, origin;      // the left padding rounded up to the alignment, and the first pixel's offset
  int rows, pitch;             // of a patch
  FastDivmod row_copies;
  // Where two 16-bit entries are read as one word, a filter's row is padded at either end to start and stop on a word.
  FastDivmod row_entries, channels;
  int leading_entries, filter_rows, filter_row_elements, tap_bytes, filter_row_bytes;

  DEVICE int filter_size() const { return filter_rows * filter_row_elements; }

  DEVICE Tile tile(int index) const {
    const int column = tiles_across.divmod(index) * tile_columns.value, row = tiles_down.divmod(index) * tile_rows;
    const int pixels = min(tile_rows, out_height - row) * min(tile_columns.value, out_width - column);
    return {index, row, column, (index * out_height + row) * out_width + column, pixels};
  }

  // Pixels past the tile's end repeat an earlier one, which keeps it and the `followers` after it inside the patch.
  DEVICE int pixel_offset(int pixel, int followers = 0) const {
    int row = min(pixel, tile_rows * tile_columns.value - 1 - followers);
    const int column = tile_columns.divmod(row);
    return row * (row_stride * pitch) + column * column_stride_bytes + origin;
  }

  DEVICE Entry entry(int index) const {
    const int within = row_entries.divmod(index), row = index;
    if (row >= filter_rows) return {0, -1};
    int tap = within;
    const int channel = channels.divmod(tap);
    const bool exists = u32(within - leading_entries) < u32(filter_row_elements);
    const int element = exists ? row * filter_row_elements + within - leading_entries : -1;
    return {row * filter_row_bytes + tap * tap_bytes + channel * int(sizeof(T)), element};
  }

  // Starts to copy a tile's patch, BYTES at a time, once the previous kernel is done, and the caller commits.
  // Each copy is wholly inside the image, or wholly padding.
  template <int BYTES, int THREADS> DEVICE void copy(char* patch, const Tile& tile) const {
    constexpr int BATCH = BYTES == 2 ? 8 : 1;  // two bytes cannot move asynchronously, so several loads share one wait
    const int first_row = tile.row * row_stride - pad_top, first_byte = tile.column * column_stride_bytes - left_bytes;
    const char* corner = reinterpret_cast<const char*>(input) + (i64(tile.sample) * height + first_row) * row_bytes + first_byte;
    grid_dependency_sync_after(u64(corner));
    NOT_UNROLLED for (int first = threadIdx.x; first < rows * row_copies.value; first += BATCH * THREADS) {
      int targets[BATCH];
      u16 held[BATCH];
      UNROLLED for (int i = 0; i < BATCH; ++i) {
        int row = min(first + i * THREADS, rows * row_copies.value - 1);
        const int byte = row_copies.divmod(row) * BYTES;
        const bool inside = u32(first_row + row) < u32(height) && u32(first_byte + byte) < u32(row_bytes);
        const char* source = corner + (i64(row) * row_bytes + byte);
        targets[i] = row * pitch + byte;
        if constexpr (BYTES == 2) held[i] = element_bits(reinterpret_cast<const u16*>(source), inside);
        else cp_async<BYTES>(shared_address(patch) + targets[i], source, inside);
      }
      UNROLLED for (int i = 0; i < BATCH; ++i)
        if (BYTES == 2 && first + i * THREADS < rows * row_copies.value) *reinterpret_cast<u16*>(patch + targets[i]) = held[i];
    }
  }
};
}  // namespace conv::stem
