// An operand of 16-bit elements whose rows are not aligned to 16 bytes, which TMA cannot load. A warpgroup copies the
// nine aligned vectors that cover each row of a stage, and once they have come shifts them into place.
//
// Eight adjacent lanes take a row, so no warp waits for another. A thread's rows lie 16 apart, and so are misaligned alike.
#pragma once
#include <kernels/kit/tiles.cuh>
#include <kernels/matmul/work.cuh>

namespace matmul {

template <class T> struct UnalignedOperand {
  StridedMatrices<T> matrices;
  int rows, columns;  // as they lie in memory
};

// The 16 bytes from the `shift`th on, of these 32.
DEVICE Vector<u32, 4> shifted(const Vector<u32, 4>& low, const Vector<u32, 4>& high, u32 shift) {
  u32 words[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  UNROLLED for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
  UNROLLED for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
  Vector<u32, 4> result;
  UNROLLED for (int i = 0; i < 4; ++i) result[i] = (u64(words[i + 1]) << 32 | words[i]) >> shift % 4 * 8;
  return result;
}

// The tile has ROWS of 128 bytes from the stage's start, in squares if TRANSPOSED. Each row's ninth vector lies from NINTHS_AT on.
template <class T, int ROWS, bool TRANSPOSED, int NINTHS_AT> struct Realigner {
  static constexpr int ACROSS = ROW_BYTES / 16, ROW_STEP = WARPGROUP / ACROSS, OWN_ROWS = ROWS / ROW_STEP, SQUARE = ROW_BYTES / sizeof(T);
  static_assert(sizeof(T) == 2 && OWN_ROWS <= ACROSS);
  const int row = threadIdx.x % WARPGROUP / ACROSS, vector = threadIdx.x % ACROSS;

  DEVICE int offset_of(int vector) const { return SwizzledTile<T, ROWS, SQUARE>::offset(row, vector * 16 / sizeof(T)); }

  // Starts the copies of the tile whose corner is (top, left), and returns by how many bytes this thread's rows are off.
  DEVICE u32 load(u32 stage, const UnalignedOperand<T>& operand, const T* data, int top, int left) const {
    const int pitch_bytes = operand.matrices.pitch * sizeof(T);
    const char* const first = stepped(data + left, top + row, pitch_bytes);
    const u32 shift = reinterpret_cast<u64>(first) % 16;
    const int row_bytes = min(operand.columns - left, ROWS + SQUARE) * sizeof(T) + shift, rows_left = operand.rows - top - row;
    const auto copy = [&](u32 target, int i, int vector, bool is_whole) {
      const int down = TRANSPOSED ? i * ROW_STEP % SQUARE : i * ROW_STEP, across = (i * ROW_STEP - down) * sizeof(T) + vector * 16;
      const int bytes = is_whole || down < rows_left ? max(min(row_bytes - across, 16), 0) : 0;
      cp_async_prefix(target, stepped(first - shift + across, down, pitch_bytes), bytes);
    };
    const auto copy_rows = [&](bool is_whole) {
      UNROLLED for (int i = 0; i < OWN_ROWS; ++i) copy(stage + offset_of(vector) + i * ROW_STEP * ROW_BYTES, i, vector, is_whole);
    };
    if (top + (TRANSPOSED ? SQUARE : ROWS) <= operand.rows) copy_rows(true);  // where a thread's rows are alike
    else copy_rows(false);
    if (vector < OWN_ROWS) copy(stage + NINTHS_AT + (row + vector * ROW_STEP) * 16, vector, ACROSS, false);
    return shift;
  }

  // By whole warps, once their copies have come.
  DEVICE void realign(u32 stage, u32 shift) const {
    constexpr int BATCH = 4;
    const bool is_last = vector == ACROSS - 1;
    const u32 own = stage + offset_of(vector), next = stage + (is_last ? NINTHS_AT + row * 16 : offset_of(vector + 1));
    const int next_step = ROW_STEP * (is_last ? 16 : ROW_BYTES);
    const auto own_vector = [&](int i) { return shared_pointer<u32>(own + i * ROW_STEP * ROW_BYTES); };
    __syncwarp();
    UNROLLED for (int first = 0; first < OWN_ROWS; first += BATCH) {
      Vector<u32, 4> held[BATCH];
      UNROLLED for (int i = first; i < first + BATCH; ++i)
        held[i - first] = shifted(load_vector<4>(own_vector(i)), load_vector<4>(shared_pointer<u32>(next + i * next_step)), shift);
      __syncwarp();
      UNROLLED for (int i = 0; i < BATCH; ++i) store_vector(own_vector(first + i), held[i]);
    }
  }
};
}  // namespace matmul
