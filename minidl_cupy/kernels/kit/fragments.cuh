// Which lane of a warp holds which element of an MMA's operands and accumulators.
//
// Everything is made of 8 x 8 matrices, of which lane l holds two adjacent elements of row l / 4:
//
//            columns 0,1   2,3   4,5   6,7      Accumulators, 16 x 8:   d[0], d[1] in rows 0 to 7
//     row 0    lane   0     1     2     3                               d[2], d[3] in rows 8 to 15
//     row 1           4     5     6     7       wgmma gives warp w of the four the rows from 16 w on, and sets N / 8
//     ...                                       such fragments side by side, so d[4] is 8 columns right of d[0].
//
// In an operand the columns are 16 bytes of K, so a lane's register has two 16-bit elements or one of TF32.
#pragma once
#include <kernels/kit/common.cuh>

// One MMA takes a K step of 32 bytes, whatever the type. Its M is 16 for a warp, and 64 for a warpgroup.
constexpr int K_STEP_BYTES = 32, MMA_M = 16, MMA_N = 8, WGMMA_M = 64, MAX_WGMMA_N = 256;

// Where a lane's accumulator `i` lies in its warp's 16 rows. A place is the sum of those of (0, lane) and of (i, 0).
DEVICE int accumulator_row(int i, int lane) { return i / 2 % 2 * 8 + lane / 4; }
DEVICE int accumulator_column(int i, const int& lane) { return i / 4 * MMA_N + lane % 4 * 2 + i % 2; }
// The first of this warp's rows in a wgmma.
DEVICE int wgmma_warp_row() { return threadIdx.x % WARPGROUP / WARP * MMA_M; }
// The `n`th of the accumulators that a lane has in its upper row (`half` = 0) or its lower one (1).
DEVICE int accumulator_in_row(int half, int n) { return n / 2 * 4 + half * 2 + n % 2; }

// A thread's share of a warpgroup's M x N tile, as one list for each M fragment.
template <int M, int N> using WarpgroupAccumulators = float[M / WGMMA_M][N / 2];

// The compiler's front end does not know that wgmma is asynchronous, so accumulators are pinned after their last wait,
// and once they have been started from a value. If it sees that they start as shifted integers (a bfloat16 bias), it
// carries them through the loop as integers, by copying registers that are in flight. ptxas then notes C7517, and the
// wait that it injects misses some of the wgmmas. Constant zeros are left unpinned: pinning those brings the same note.
template <int FRAGMENTS, int COUNT> DEVICE void pin(float (&accumulators)[FRAGMENTS][COUNT]) {
  UNROLLED for (auto& fragment : accumulators)
    UNROLLED for (float& value : fragment) pin_register(value);
}

// Four matrices make 16 rows by one K step. A takes them in this order:  0 2    and two of B's 8 x K fragments:  0 1
// Accumulators are in A's order.                                         1 3                                     2 3
template <bool IS_A> DEVICE int matrix_row(int matrix) { return (IS_A ? matrix % 2 : matrix / 2) * 8; }
template <bool IS_A> DEVICE int matrix_half(int matrix) { return IS_A ? matrix / 2 : matrix % 2; }

// A word as the tensor cores should get it. They would truncate float32.
template <class T> DEVICE u32 as_operand(u32 word) { return same_type<T, float> ? round_to_tf32(word) : word; }

// Reads a warp's fragments from an OperandTile that lies `tile` bytes into a stage, from its row `first` of M or N on. The
// swizzle repeats every eight rows and every 128 bytes, so a lane needs four addresses at most.
template <class T, class Tile, bool IS_A> struct FragmentReader {
  static constexpr int HALF_STEP = K_STEP_BYTES / 2 / sizeof(T);
  u32 addresses[4];

  DEVICE FragmentReader(int tile, int first) {
    const int lane = lane_index(), mn = first + matrix_row<IS_A>(lane / 8), k = HALF_STEP * matrix_half<IS_A>(lane / 8);
    UNROLLED for (int i = 0; i < 4; ++i) {
      addresses[i] = shared_address(shared_memory()) + tile;
      if constexpr (!Tile::TRANSPOSED) addresses[i] += Tile::offset(mn + lane % 8, k + 2 * HALF_STEP * i);
      else if constexpr (sizeof(T) == 2) addresses[i] += Tile::offset(k + lane % 8, mn + 16 * i);
      else addresses[i] += Tile::offset(lane % 4, first + lane / 4 + 8 * i);
    }
  }
  DEVICE void keep_in_registers() { UNROLLED for (u32& address : addresses) address = in_register(address); }

  // The `index`th 16 rows at one K step, of the stage that lies so many bytes into shared memory.
  DEVICE void read(u32 (&to)[4], int stage, int index, int k_step) const {
    if constexpr (!Tile::TRANSPOSED) {
      ldmatrix<false>(to, addresses[k_step] + stage + 16 * index * Tile::PITCH);
    } else if constexpr (sizeof(T) == 2) {
      ldmatrix<true>(to, addresses[index % 4] + stage + Tile::offset(0, index / 4 * 64) + 16 * k_step * Tile::PITCH);
    } else {  // ldmatrix transposes 16-bit elements only
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int eighth = 2 * index + matrix_row<IS_A>(i) / 8, down = HALF_STEP * (2 * k_step + matrix_half<IS_A>(i)) * Tile::PITCH;
        to[i] = *shared_pointer<u32>(addresses[eighth % 4] + stage + eighth / 4 * 128 + down);
      }
    }
  }
};
