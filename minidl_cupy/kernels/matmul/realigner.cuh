// An operand of 16-bit elements whose rows are not aligned to 16 bytes, which TMA cannot load. Eight warps copy the
// nine aligned vectors that cover each row of a stage, and once they have come shift them into place.
//
// Each warp has its own rows, so none waits for another. Eight lanes copy a row, and two or four shift it. A warp's
// latency sets the pace, and with only four of them it was longer than memory's.
#pragma once
#include <kernels/kit/tiles.cuh>
#include <kernels/matmul/work.cuh>

namespace matmul {

constexpr int REALIGNING_WARPS = 8;

template <class T> struct UnalignedOperand {
  StridedMatrices<T> matrices;
  int rows, columns;  // as they lie in memory
};

// The tile has ROWS of 128 bytes from the stage's start, in squares if TRANSPOSED. Their ninth vectors lie from NINTHS_AT on.
template <class T, int ROWS, bool TRANSPOSED, int NINTHS_AT> struct Realigner {
  static constexpr int SQUARE = ROW_BYTES / sizeof(T), VECTORS = ROW_BYTES / 16, WARP_ROWS = ROWS / REALIGNING_WARPS;
  static constexpr int OWN_VECTORS = VECTORS * WARP_ROWS / WARP;
  static_assert(sizeof(T) == 2 && WARP_ROWS % 8 == 0 && WARP_ROWS <= WARP);
  const int lane = lane_index(), first_row = threadIdx.x / WARP % REALIGNING_WARPS * WARP_ROWS, own_row = lane % WARP_ROWS;

  static DEVICE u32 slot(int row, int vector) { return SwizzledTile<T, ROWS, SQUARE>::offset(row, vector * 16 / sizeof(T)); }
  DEVICE u32 own_ninth() const { return NINTHS_AT + (first_row + own_row) * 16; }

  // Starts the copies of the tile whose corner is (top, left), and returns by how many bytes this lane's row is off.
  DEVICE u32 load(u32 stage, const UnalignedOperand<T>& operand, const T* data, int top, int left) const {
    top += TRANSPOSED ? first_row % SQUARE : first_row, left += TRANSPOSED ? first_row / SQUARE * SQUARE : 0;
    const int pitch_bytes = operand.matrices.pitch * sizeof(T), row_bytes = min(operand.columns - left, SQUARE) * int(sizeof(T));
    // Copies one vector of `count` rows that lie 8 apart, and so are off alike.
    const auto copy = [&](u32 target, int row, int vector, int count, bool all_exist) {
      const char* const first = stepped(data + left, top + row, pitch_bytes);
      const int shift = reinterpret_cast<u64>(first) % 16, bytes = max(min(row_bytes + shift - vector * 16, 16), 0);
      UNROLLED for (int below = 0; below < 8 * count; below += 8) {
        const bool exists = all_exist || top + row + below < operand.rows;
        cp_async_prefix(target + below * ROW_BYTES, stepped(first - shift + vector * 16, below, pitch_bytes), exists ? bytes : 0);
      }
      return shift;
    };
    const auto copy_rows = [&](bool all_exist) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        const int row = half * 4 + lane / VECTORS;
        copy(stage + slot(first_row + row, lane % VECTORS), row, lane % VECTORS, WARP_ROWS / 8, all_exist);
      }
    };
    if (top + WARP_ROWS <= operand.rows) copy_rows(true);
    else copy_rows(false);
    const u32 shift = lane < WARP_ROWS ? copy(stage + own_ninth(), lane, VECTORS, 1, false) : 0;
    return shuffle_word(shift, own_row);
  }

  // By whole warps, once their copies have come.
  DEVICE void realign(u32 stage, u32 shift) const {
    constexpr int WORDS = 4 * OWN_VECTORS;
    const int first = lane / WARP_ROWS * OWN_VECTORS;
    __syncwarp();
    const auto at = [&](int i) { return shared_pointer<u32>(stage + (i < OWN_VECTORS || first + i < VECTORS ? slot(first_row + own_row, first + i) : own_ninth())); };
    Vector<Vector<u32, 4>, OWN_VECTORS + 1> vectors;
    UNROLLED for (int i = 0; i <= OWN_VECTORS; ++i) vectors[i] = load_vector<4>(at(i));
    __syncwarp();
    const auto word = [&](int i) -> u32& { return vectors[i / 4][i % 4]; };
    UNROLLED for (int i = 0; i < WORDS + 2; ++i) word(i) = shift & 8 ? word(i + 2) : word(i);
    UNROLLED for (int i = 0; i < WORDS + 1; ++i) word(i) = shift & 4 ? word(i + 1) : word(i);
    UNROLLED for (int i = 0; i < WORDS; ++i) word(i) = (u64(word(i + 1)) << 32 | word(i)) >> shift % 4 * 8;
    UNROLLED for (int i = 0; i < OWN_VECTORS; ++i) store_vector(at(i), vectors[i]);
  }
};
}  // namespace matmul
