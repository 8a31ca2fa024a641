// TF32 operands whose sum runs down the rows of shared memory. wgmma transposes 16-bit operands only, so a left one
// passes through registers, and a right one is turned over where it lies. Both come in squares of 32 x 32.
#pragma once
#include <kernels/conv/hopper/pipeline.cuh>

constexpr int SQUARE_BYTES = 32 * ROW_BYTES;

// Which of a block's 64 channels this thread sums in its first row; its second row has the next. This order spreads a
// warp's loads over all the banks.
DEVICE int turned_channel() {
  const int warp = threadIdx.x % WARPGROUP / WARP, row = lane_index() / 4;
  return warp / 2 * 32 + row / 2 % 2 * 16 + warp % 2 * 8 + row / 4 * 4 + row % 2 * 2;
}

// Adds 32 terms to the sums, from two squares for each block at `left`. One half's registers load while the other
// half multiplies. `earlier_done` is called once the products of the calls before have finished. It may
// release their stage from one lane, to a producer that refills it with `Ring::fill<true>`.
template <int BLOCKS, int COUNT, class Done> DEVICE void multiply_turned(float (&sums)[BLOCKS][COUNT], u32 left, u64 right, Done earlier_done) {
  const int channel = turned_channel(), term = lane_index() % 4;
  const u32 low = left + channel / 32 * SQUARE_BYTES + term * ROW_BYTES + (channel % 32 * 4 ^ term * 16), high = (low ^ 64) + 4 * ROW_BYTES;
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    u32 held[2 * BLOCKS][4];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
      const int offset = i % BLOCKS * 2 * SQUARE_BYTES + (first + i / BLOCKS) * 8 * ROW_BYTES;
      load_words(held[i][0], held[i][1], low + offset), load_words(held[i][2], held[i][3], high + offset);
    }
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) wgmma_from_registers(sums[i % BLOCKS], held[i], advanced(right, (first + i / BLOCKS) * SLICE_BYTES<false>));
    wgmma_commit();
    wgmma_wait<1>();
    if (first == 0) __syncwarp(), earlier_done();
  }
}

// Transposes a square, by one warp. A lane moves two pieces of 4 x 4, along diagonals so that no bank is met twice.
DEVICE void turn_square(char* square) {
  const auto line = [&](int row, int piece) { return reinterpret_cast<float*>(square + row * ROW_BYTES + (piece ^ row % 8) * 16); };
  const int column = lane_index() % 8, rows[] = {column ^ lane_index() / 8, column ^ (lane_index() / 8 + 4)};
  Vector<float, 4> held[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) held[i / 4][i % 4] = load_vector<4>(line(4 * rows[i / 4] + i % 4, column));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto& piece = held[i / 4];
    store_vector(line(4 * column + i % 4, rows[i / 4]), Vector<float, 4>{piece[0][i % 4], piece[1][i % 4], piece[2][i % 4], piece[3][i % 4]});
  }
}
