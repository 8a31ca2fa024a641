// What the Hopper kernels share: a ring of stages between TMA and wgmma, and the view of a source image
// as one long run of pixels.
#pragma once
#include <kernels/kit/common.cuh>

constexpr int WARPGROUP = 128;
// An operand is stored in rows of 128 swizzled bytes: one pixel's, or one filter's, run of channels.
constexpr int ROW_BYTES = 128, BOX_BYTES = 64 * ROW_BYTES;

// Names 8-row blocks that follow each other from `address`. Since the swizzle depends on the address alone, an operand
// may start at any row: that is how a tap reuses pixels loaded for another. A transposed operand wider than one row
// goes on `next_columns` bytes further. In a cluster, an address's upper bits hold the block's rank.
DEVICE u64 describe(u32 address, u32 next_columns = 16) {
  return u64(8 * ROW_BYTES >> 4 | 1u << 30) << 32 | (address >> 4 & 0x3FFF | next_columns >> 4 << 16);
}
// The address never carries into the upper word, and saying so halves the arithmetic.
DEVICE u64 advanced(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | (u32(descriptor) + (bytes >> 4)); }
// How far an operand advances for the next 32 bytes of the sum.
template <bool TRANSPOSED> constexpr int SLICE_BYTES = TRANSPOSED ? 16 * ROW_BYTES : 32;

// Through a shuffle, or the compiler would read a slow special register anew at each use.
DEVICE u32 shared_base() { return shuffle_word(shared_address(shared_memory()), 0); }

// The compiler's front end does not know that wgmma is asynchronous, so accumulators are pinned after their last wait,
// and once they have been started from a value. If it sees that they start as shifted integers (a bfloat16 bias), it
// carries them through the loop as integers, by copying registers that are in flight. ptxas then notes C7517, and the
// wait that it injects misses some of the wgmmas. Constant zeros are left unpinned: pinning those brings the same note.
template <int COUNT> DEVICE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (float& sum : sums) pin_register(sum);
}
template <int BLOCKS, int COUNT> DEVICE void pin(float (&sums)[BLOCKS][COUNT]) {
#pragma unroll
  for (auto& block : sums) pin(block);
}

struct RingShape { int offset, stage_bytes, stages; };

// Each stage has a "full" barrier, which TMA completes, and an "empty" one, at which consumers arrive.
struct Ring {
  static constexpr int MAX_STAGES = 16, BARRIER_BYTES = 16 * MAX_STAGES;
  const RingShape& shape;
  u32 base, barriers;
  int stage = 0, lap = 0;

  DEVICE u32 data() const { return base + shape.offset + stage * shape.stage_bytes; }
  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }

  // The block's WARPS warps share the stages out.
  template <int WARPS> DEVICE void init(int warp, int consumers) const {
#pragma unroll 1
    for (int index = warp; index < shape.stages; index += WARPS)
      if (is_elected()) barrier_init(barriers + 16 * index, 1), barrier_init(barriers + 16 * index + 8, consumers);
  }
  // By a whole warp. Once the stage is empty, one lane calls load(stage's address, barrier), which brings `bytes`.
  // If consumers read the stage with ordinary loads, a proxy fence must lie between those and TMA's writes. It is here
  // because a consumer's own would wait for its stores to global memory.
  template <bool READ_BY_THREADS = false, class Load> DEVICE void fill(u32 bytes, Load load) {
    barrier_wait(empty(), lap ^ 1);
    if constexpr (READ_BY_THREADS) fence_async_proxy();
    if (is_elected()) barrier_expect(full(), bytes), load(data(), full());
    next();
  }
  DEVICE void wait() const { barrier_wait(full(), lap); }
  DEVICE void next() { if (++stage == shape.stages) stage = 0, lap ^= 1; }
  DEVICE void skip(int count) {
    const int laps = (stage + count) / shape.stages;
    stage += count - laps * shape.stages, lap ^= laps & 1;
  }
};

// The cells that an im2col map walks through, innermost axis first. An axis whose taps share one load has a few more
// cells than the result has positions; their products are dropped.
template <int RANK> struct CellGrid {
  Divisor cells[RANK];

  // Where a load that starts at `cell` begins: (channel, positions..., sample).
  DEVICE void locate(int (&at)[RANK + 2], int cell, const int (&first)[RANK], const int (&step)[RANK]) const {
#pragma unroll
    for (int a = 0; a < RANK; ++a) at[1 + a] = first[a] + cells[a].peel(cell) * step[a];
    at[RANK + 1] = cell;
  }
};

template <int RANK> struct PixelSource {
  TensorMap map;
  int first[RANK], step[RANK], load_bytes;
};
