// Tiles in shared memory, swizzled so that reading down a column meets no bank twice, and wgmma's descriptors of them.
#pragma once
#include <kernels/kit/fragments.cuh>

// A stage of a pipeline holds one K tile: a row of all 32 banks for each row of a K-major operand, or four K steps.
constexpr int ROW_BYTES = 128, K_TILE_STEPS = ROW_BYTES / K_STEP_BYTES;

// Within each row, pieces of GRAIN bytes trade places by the row's number. With rows of 128 bytes and the default
// grain, this is the 128-byte swizzle of TMA and wgmma.
template <class T, int ROWS_, int COLUMNS_, int GRAIN = 16> struct SwizzledTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, PITCH = COLUMNS * sizeof(T), BYTES = ROWS * PITCH;
  static constexpr int SPAN = PITCH < ROW_BYTES ? PITCH : ROW_BYTES;

  static DEVICE int offset(int row, int column) {
    const int row_start = row * PITCH, byte = column * int(sizeof(T));
    const u32 pattern = u32(row) / (ROW_BYTES / SPAN) % (SPAN / GRAIN);  // short rows share a row of the banks
    return row_start + (byte ^ pattern * GRAIN);
  }
  static DEVICE T* at(char* tile, int row, int column) { return reinterpret_cast<T*>(tile + offset(row, column)); }
};

// One K tile of an operand, with EXTENT of M or N. It is stored as it lies in global memory: K-major, or if TRANSPOSED
// with K running down the tile. 32-bit elements are then read four rows at a time, which needs a coarser grain.
template <class T, int EXTENT, bool TRANSPOSED_, int K = ROW_BYTES / sizeof(T)>
struct OperandTile : Choose<TRANSPOSED_, SwizzledTile<T, K, EXTENT, sizeof(T) == 4 ? 32 : 16>, SwizzledTile<T, EXTENT, K>> {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int TILE_K = K;
};

// Describes swizzled rows of 128, 64 or 32 bytes that follow each other from `address`. The swizzle depends on the address
// alone, so an operand may start at any row. A transposed one that is wider than a row goes on `leading_bytes` further.
template <int PITCH = ROW_BYTES> DEVICE u64 make_descriptor(u32 address, u32 leading_bytes = 16) {
  constexpr u32 STRIDE = 8 * PITCH >> 4, SWIZZLE = (3u - PITCH / 64) << 30;  // the stride is that of eight rows
  const u32 start = address >> 4 & 0x3FFF;  // in a cluster, an address's upper bits hold the block's rank
  return u64(STRIDE | SWIZZLE) << 32 | (start | leading_bytes >> 4 << 16);
}
// Describes unswizzled 8 x 8 matrices that follow each other along M or N, and lie `k_pitch` apart along K.
DEVICE u64 make_plain_descriptor(u32 address, u32 k_pitch) { return u64(8) << 32 | (address >> 4 & 0x3FFF) | k_pitch >> 4 << 16; }
// The address never carries into the upper word, and saying so halves the arithmetic.
DEVICE u64 advance_descriptor(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | (u32(descriptor) + (bytes >> 4)); }
// How far an operand advances for one K step: along its rows, or down 16 of them.
template <bool TRANSPOSED, int PITCH = ROW_BYTES> constexpr int K_STEP_STRIDE = TRANSPOSED ? 16 * PITCH : K_STEP_BYTES;
// One K tile of an M fragment.
constexpr int M_FRAGMENT_BYTES = WGMMA_M * ROW_BYTES;
