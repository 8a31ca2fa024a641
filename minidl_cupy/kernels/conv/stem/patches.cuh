// How the forward pass and the weight gradient see the input.
//
// A tile is some whole rows of one sample's output, or part of one row, so its pixels are adjacent in memory. Its patch
// is the input rows under it, copied raw. With channels last, one row of the filter meets one contiguous run of a
// patch row, so the element that a pixel and a filter cell multiply lies at pixel_offset(pixel) + Slot::offset.
#pragma once
#include <kernels/conv/stem/operands.cuh>

namespace conv::stem {

struct Tile {
  int sample, row, column;  // of its first output pixel
  int first_pixel, pixels;
};

// One place on the GEMM axis that runs over the filter.
struct Slot {
  int offset;  // bytes into the patch
  int cell;    // in an output channel's filter, or -1 where the axis is padded
};

// What a kernel may assume of the patch, to save instructions.
template <bool WORDS, int STEP> struct PatchLayout {
  static constexpr bool WHOLE_WORDS = WORDS;  // every pixel's runs start on a word
  static constexpr int PIXEL_STEP = STEP;     // if not 0, each sixteen pixels lie in one row, this many bytes apart
};

template <class T> struct Patches {
  const T* input;
  int height, row_bytes, out_height, out_width;
  int tiles, tile_rows;
  FastDivmod tile_columns, bands, segments;  // a sample has bands x segments tiles
  int row_stride, top, column_bytes;      // `column_bytes` is the horizontal stride
  int left_bytes, origin;                 // the left padding rounded up to `unit`, and where the first run begins
  int rows, pitch, unit;                  // of a patch; `unit` is what the input's rows are aligned to
  FastDivmod row_units;
  // Where two 16-bit slots are read as one word, runs are padded at either end to start and stop on a word.
  FastDivmod run, channels;
  int lead, filter_rows, filter_row_cells, tap_bytes, filter_row_bytes;

  DEVICE int cells() const { return filter_rows * filter_row_cells; }

  DEVICE Tile tile(int index) const {
    const int column = segments.divmod(index) * tile_columns.value, row = bands.divmod(index) * tile_rows;
    const int pixels = min(tile_rows, out_height - row) * min(tile_columns.value, out_width - column);
    return {index, row, column, (index * out_height + row) * out_width + column, pixels};
  }

  // Pixels past the tile's end repeat an earlier one, which keeps it and the `followers` after it inside the patch.
  DEVICE int pixel_offset(int pixel, int followers = 0) const {
    int row = min(pixel, tile_rows * tile_columns.value - 1 - followers);
    const int column = tile_columns.divmod(row);
    return row * (row_stride * pitch) + column * column_bytes + origin;
  }

  DEVICE Slot slot(int index) const {
    const int place = run.divmod(index), row = index;
    if (row >= filter_rows) return {0, -1};
    int tap = place;
    const int channel = channels.divmod(tap);
    const int cell = u32(place - lead) < u32(filter_row_cells) ? row * filter_row_cells + place - lead : -1;
    return {row * filter_row_bytes + tap * tap_bytes + channel * int(sizeof(T)), cell};
  }

  // Each unit is wholly inside the image, or wholly padding.
  template <int UNIT, int THREADS> DEVICE void copy_units(char* patch, const Tile& tile) const {
    constexpr int BATCH = UNIT == 2 ? 8 : 1;  // two bytes cannot move asynchronously, so several loads share one wait
    const int first_row = tile.row * row_stride - top, first_byte = tile.column * column_bytes - left_bytes;
    const char* corner = reinterpret_cast<const char*>(input) + (i64(tile.sample) * height + first_row) * row_bytes + first_byte;
    NOT_UNROLLED for (int first = threadIdx.x; first < rows * row_units.value; first += BATCH * THREADS) {
      int targets[BATCH];
      u16 held[BATCH];
      UNROLLED for (int i = 0; i < BATCH; ++i) {
        int row = min(first + i * THREADS, rows * row_units.value - 1);
        const int byte = row_units.divmod(row) * UNIT;
        const bool inside = u32(first_row + row) < u32(height) && u32(first_byte + byte) < u32(row_bytes);
        const char* source = corner + (i64(row) * row_bytes + byte);
        targets[i] = row * pitch + byte;
        if constexpr (UNIT == 2) held[i] = element_bits(reinterpret_cast<const u16*>(source), inside);
        else cp_async<UNIT>(shared_address(patch) + targets[i], source, inside);
      }
      UNROLLED for (int i = 0; i < BATCH; ++i)
        if (UNIT == 2 && first + i * THREADS < rows * row_units.value) *reinterpret_cast<u16*>(patch + targets[i]) = held[i];
    }
  }

  // Starts to copy a tile's patch. The caller commits the copies.
  template <int THREADS> DEVICE void copy(char* patch, const Tile& tile) const {
    if (unit == 16) copy_units<16, THREADS>(patch, tile);
    else if (unit == 8) copy_units<8, THREADS>(patch, tile);
    else if (unit == 4) copy_units<4, THREADS>(patch, tile);
    else if constexpr (sizeof(T) == 2) copy_units<2, THREADS>(patch, tile);
  }
};
}  // namespace conv::stem
