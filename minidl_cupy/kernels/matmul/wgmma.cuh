// A consumer warpgroup's side of a Hopper GEMM: D (M x N) += A (M x K) * B (K x N), from stages that TMA has filled.
//
//   Tile        WarpgroupAccumulators: some M fragments of 64 rows, by any N up to 256.
//   Pipeline    TmaPipeline. One K tile's MMAs are always in flight: a stage is released once the next has been issued.
//   Operands    Rows of 128 swizzled bytes, whatever the producer made them from. An implicit GEMM differs only there.
#pragma once
#include <kernels/kit/pipelines.cuh>
#include <kernels/kit/scheduler.cuh>
#include <kernels/kit/tiles.cuh>

namespace matmul {

// Issues K_STEPS steps, and returns once the MMAs of earlier calls are done. `b` is a descriptor. So is `a`, or else it
// is an address, which is described after the fence.
template <class T, bool TRANSPOSED_A, bool TRANSPOSED_B, int K_STEPS, int B_PITCH = ROW_BYTES, int FRAGMENTS, int COUNT, class A>
DEVICE void wgmma_k_tile(float (&accumulators)[FRAGMENTS][COUNT], A a, u64 b) {
  wgmma_fence();
  UNROLLED for (int step = 0; step < K_STEPS; ++step)
    UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const u64 a_start = same_type<A, u64> ? a : make_descriptor(a);
      const u64 a_step = advance_descriptor(a_start, fragment * M_FRAGMENT_BYTES + step * K_STEP_STRIDE<TRANSPOSED_A>);
      const u64 b_step = advance_descriptor(b, step * K_STEP_STRIDE<TRANSPOSED_B, B_PITCH>);
      wgmma<T, TRANSPOSED_A, TRANSPOSED_B>(accumulators[fragment], a_step, b_step);
    }
  wgmma_commit();
  wgmma_wait<1>();
}

// The main loop over one pipeline. `k_tile(pipeline, in_use)` waits for the stage and issues its MMAs. Once the earlier
// ones are done it releases their stage, `in_use`. The last stage is not released.
template <class Accumulators, class KTile>
DEVICE void wgmma_main_loop(Accumulators& accumulators, TmaPipeline pipeline, const KRange& k_tiles, KTile k_tile) {
  if (k_tiles.begin < k_tiles.end) {  // if untouched accumulators could reach the wait, ptxas would serialize the MMAs
    u32 in_use = 0;
    NOT_UNROLLED for (int k = k_tiles.begin; k < k_tiles.end; ++k, pipeline.advance()) {
      k_tile(pipeline, in_use);
      in_use = pipeline.empty_barrier();
    }
    wgmma_wait<0>();
    pin(accumulators);
  }
}

// ---- Transposed TF32 operands, which wgmma does not take. A passes through registers, and B is transposed where it
// lies. Both come in squares of 32 x 32.

constexpr int SQUARE_BYTES = 32 * ROW_BYTES;

// Which of an M fragment's 64 rows this thread then has in its upper accumulators; its lower ones have the next. This
// order spreads a warp's loads over all the banks. With OWN_SQUARE two M fragments are mixed instead, so that a warp has
// 32 adjacent rows of the 128, and the second fragment's lie 8 on from the first's.
template <bool OWN_SQUARE = false> DEVICE int transposed_tf32_row() {
  const int warp = threadIdx.x % WARPGROUP / WARP * (1 + OWN_SQUARE), quad = lane_index() / 4;
  return warp / 2 * 32 + quad / 2 % 2 * 16 + warp % 2 * 8 + quad / 4 * 4 + quad % 2 * 2;
}

// Issues one K tile, from two squares for each M fragment at address `a`. One half's registers load while the other
// half multiplies. `earlier_done` is called once the MMAs of earlier calls are done. It may release their stage, to a
// producer that refills it with `produce<true>`.
template <bool OWN_SQUARE = false, int FRAGMENTS, int COUNT, class Done>
DEVICE void wgmma_k_tile_transposed_tf32(float (&accumulators)[FRAGMENTS][COUNT], u32 a, u64 b, Done earlier_done) {
  const int m = transposed_tf32_row<OWN_SQUARE>(), k = lane_index() % 4;
  const u32 low = a + m / 32 * SQUARE_BYTES + k * ROW_BYTES + (m % 32 * 4 ^ k * 16);
  const u32 high = (low ^ 64) + 4 * ROW_BYTES;  // four rows on in K, where the swizzle differs by 64 bytes
  UNROLLED for (int first_step = 0; first_step < K_TILE_STEPS; first_step += 2) {
    const auto step_of = [&](int i) { return first_step + i / FRAGMENTS; };
    u32 held[2 * FRAGMENTS][4];
    UNROLLED for (int i = 0; i < 2 * FRAGMENTS; ++i) {
      const int across = OWN_SQUARE ? i % FRAGMENTS * 32 : 0, down = OWN_SQUARE ? 0 : i % FRAGMENTS * M_FRAGMENT_BYTES;
      const int offset = down + step_of(i) * 8 * ROW_BYTES;
      load_words(held[i][0], held[i][1], (low ^ across) + offset), load_words(held[i][2], held[i][3], (high ^ across) + offset);
    }
    wgmma_fence();
    UNROLLED for (int i = 0; i < 2 * FRAGMENTS; ++i)
      wgmma_from_registers(accumulators[i % FRAGMENTS], held[i], advance_descriptor(b, step_of(i) * K_STEP_BYTES));
    wgmma_commit();
    wgmma_wait<1>();
    if (first_step == 0) __syncwarp(), earlier_done();
  }
}

// By one warp. A lane moves two pieces of 4 x 4, along diagonals so that no bank is met twice.
DEVICE void transpose_square(char* square) {
  const auto at = [&](int row, int piece) {
    return reinterpret_cast<float*>(square + row * ROW_BYTES + (piece ^ row % 8) * 16);
  };
  const int column = lane_index() % 8, rows[] = {column ^ lane_index() / 8, column ^ (lane_index() / 8 + 4)};
  Vector<float, 4> held[2][4];
  UNROLLED for (int i = 0; i < 8; ++i) held[i / 4][i % 4] = load_vector<4>(at(4 * rows[i / 4] + i % 4, column));
  __syncwarp();
  UNROLLED for (int i = 0; i < 8; ++i) {
    const auto& piece = held[i / 4];
    const int j = i % 4;
    store_vector(at(4 * column + j, rows[i / 4]), Vector<float, 4>{piece[0][j], piece[1][j], piece[2][j], piece[3][j]});
  }
}
}  // namespace matmul
