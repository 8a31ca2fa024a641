// An operand of 16-bit elements whose rows are not aligned to 16 bytes, which TMA cannot load. Eight warps copy the
// nine aligned vectors that cover each row of a stage, and once they have come shift them into place.
//
// Each warp has its own rows, so none waits for another. Eight lanes copy a row, and two or four shift it. A warp's
// latency sets the pace, so all that K does not change is worked out once for a work tile.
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

  // One vector of rows that lie 8 apart, and so are off alike. They stay so from one K tile to the next.
  struct Copy {
    const char* source;
    u32 target;
    int bytes_left, rows_left;
  } copies[3];  // for two halves of each 8 rows, and the ninth vectors
  u32 places[OWN_VECTORS + 1], shift;  // of the vectors that this lane shifts, and by how many bytes their row is off

  static DEVICE u32 place(int row, int vector) {
    return vector < VECTORS ? SwizzledTile<T, ROWS, SQUARE>::offset(row, vector * 16 / sizeof(T)) : NINTHS_AT + row * 16;
  }
  DEVICE int row_of(int copy) const { return copy < 2 ? copy * 4 + lane / VECTORS : own_row; }
  DEVICE int vector_of(int copy) const { return copy < 2 ? lane % VECTORS : VECTORS; }

  DEVICE Realigner() {
    UNROLLED for (int i = 0; i < 3; ++i) copies[i].target = in_register(place(first_row + row_of(i), vector_of(i)));
    UNROLLED for (int i = 0; i <= OWN_VECTORS; ++i) places[i] = in_register(place(first_row + own_row, lane / WARP_ROWS * OWN_VECTORS + i));
  }

  // Turns to the K tiles from the one whose corner is (top, left) on.
  DEVICE void aim(const UnalignedOperand<T>& operand, const T* data, int top, int left) {
    top += TRANSPOSED ? first_row % SQUARE : first_row, left += TRANSPOSED ? first_row / SQUARE * SQUARE : 0;
    UNROLLED for (int i = 0; i < 3; ++i) {
      const char* const first = stepped(data + left, top + row_of(i), operand.matrices.pitch * sizeof(T));
      shift = reinterpret_cast<u64>(first) % 16;
      const int before = vector_of(i) * 16 - shift;
      copies[i].source = first + before, copies[i].rows_left = operand.rows - top - row_of(i);
      copies[i].bytes_left = before < ROW_BYTES ? (operand.columns - left) * int(sizeof(T)) - before : 0;
    }
  }

  // Starts the copies of the next K tile.
  DEVICE void load(u32 stage, const UnalignedOperand<T>& operand) {
    const int pitch_bytes = operand.matrices.pitch * sizeof(T);
    UNROLLED for (int i = 0; i < 3; ++i) {
      Copy& copy = copies[i];
      const int bytes = max(min(copy.bytes_left, 16), 0);
      UNROLLED for (int below = 0; below < (i < 2 ? WARP_ROWS : 1); below += 8)
        if (i < 2 || lane < WARP_ROWS)
          cp_async_prefix(stage + copy.target + below * ROW_BYTES, below ? stepped(copy.source, below, pitch_bytes) : copy.source, below < copy.rows_left ? bytes : 0);
      if constexpr (TRANSPOSED) copy.source = stepped(copy.source, SQUARE, pitch_bytes), copy.rows_left -= SQUARE;
      else copy.source += ROW_BYTES, copy.bytes_left -= ROW_BYTES;
    }
  }

  // By whole warps, once their copies have come.
  DEVICE void realign(u32 stage, u32 shift) const {
    constexpr int WORDS = 4 * OWN_VECTORS;
    Vector<Vector<u32, 4>, OWN_VECTORS + 1> vectors;
    __syncwarp();
    UNROLLED for (int i = 0; i <= OWN_VECTORS; ++i) vectors[i] = load_vector<4>(shared_pointer<u32>(stage + places[i]));
    __syncwarp();
    const auto word = [&](int i) -> u32& { return vectors[i / 4][i % 4]; };
    UNROLLED for (int i = 0; i < WORDS + 2; ++i) word(i) = shift & 8 ? word(i + 2) : word(i);
    UNROLLED for (int i = 0; i < WORDS + 1; ++i) word(i) = shift & 4 ? word(i + 1) : word(i);
    UNROLLED for (int i = 0; i < WORDS; ++i) word(i) = (u64(word(i + 1)) << 32 | word(i)) >> shift % 4 * 8;
    UNROLLED for (int i = 0; i < OWN_VECTORS; ++i) store_vector(shared_pointer<u32>(stage + places[i]), vectors[i]);
  }
};
}  // namespace matmul
