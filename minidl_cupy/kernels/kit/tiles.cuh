// A matrix tile in shared memory, swizzled so that reading down a column meets no bank twice.
#pragma once
#include <kernels/kit/common.cuh>

// The sum advances by this many bytes of each operand in one step of the pipeline.
constexpr int STEP_BYTES = 128;

// Within each row, pieces of GRAIN bytes trade places by the row's number.
template <class T, int ROWS_, int COLUMNS_, int GRAIN = 16> struct Tile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, PITCH = COLUMNS * sizeof(T), BYTES = ROWS * PITCH;

  static DEVICE int offset(int row, int column) {
    constexpr int PIECES = (PITCH < 128 ? PITCH : 128) / GRAIN, ROWS_IN_A_LINE = PITCH < 128 ? 128 / PITCH : 1;
    return row * PITCH + (column * int(sizeof(T)) ^ u32(row) / ROWS_IN_A_LINE % PIECES * GRAIN);
  }
  static DEVICE T* at(char* tile, int row, int column) { return reinterpret_cast<T*>(tile + offset(row, column)); }
};

// One step of an operand: EXTENT rows or columns of the product, by DEPTH terms of the sum. It is stored as it lies in
// global memory, so if TRANSPOSED the sum runs down the tile. 32-bit elements are then read four rows at a time.
template <class T, int EXTENT, bool TRANSPOSED_>
struct OperandTile : Choose<TRANSPOSED_, Tile<T, STEP_BYTES / sizeof(T), EXTENT, sizeof(T) == 4 ? 32 : 16>, Tile<T, EXTENT, STEP_BYTES / sizeof(T)>> {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int DEPTH = STEP_BYTES / sizeof(T);
};
