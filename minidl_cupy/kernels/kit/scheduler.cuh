// Which tile of the result, and which part of K, a block or a warpgroup takes.
#pragma once
#include <kernels/kit/common.cuh>

// Takes the number of a work tile apart. N is innermost, so blocks that run together read the same rows of A.
struct TileGrid {
  struct WorkTile { int first_n, first_m, batch, split; };
  FastDivmod n_tiles, m_tiles, batches;

  template <int TILE_M, int TILE_N> DEVICE WorkTile locate(int index) const {
    return {n_tiles.divmod(index) * TILE_N, m_tiles.divmod(index) * TILE_M, batches.divmod(index), index};
  }
};

// The same, but N is cut into bands that are walked one after the other. The tiles that run together then form a
// rectangle, whose operands L2 can hold however wide the result is.
struct BandedGrid {
  FastDivmod matrix_tiles, batches, band_tiles, band_width, last_band_width;
  int last_band;

  DEVICE TileGrid::WorkTile locate(int index, int tile_m, int tile_n) const {
    int band = matrix_tiles.divmod(index), m = band_tiles.divmod(band);
    const int n = band == last_band ? last_band_width.divmod(m) : band_width.divmod(m);
    return {(band * band_width.value + n) * tile_n, m * tile_m, batches.divmod(index), index};
  }
};

// Persistent blocks: each of `blocks` stays on its SM, and takes every `blocks`th work tile.
struct PersistentScheduler {
  int work_tiles, blocks;

  template <class Work> DEVICE void for_each(int block, Work work) const {
    for (int tile = block; tile < work_tiles; tile += blocks) work(tile);
  }
  DEVICE bool is_last(int tile) const { return tile + blocks >= work_tiles; }
};

// The phases of a strided input gradient are innermost among its work tiles. They differ in cost, so every other wave of
// blocks takes them backwards, which pairs long ones with short ones. They rotate with each such pair of waves.
struct RotatingPhases {
  FastDivmod count, tiles_in_a_wave;

  // As FastDivmod's.
  DEVICE int divmod(int& index) const {
    int phase = count.divmod(index);
    const int wave = tiles_in_a_wave.divide(index);
    phase += wave & ~1;
    const int rotated = count.divmod(phase);
    return wave % 2 ? count.value - 1 - rotated : rotated;
  }
};

struct KRange { int begin, end; };

// Split-K as evenly as can be: each split has `k_tiles`, and the first `longer_splits` have one more.
struct KSplits {
  int k_tiles, longer_splits;

  DEVICE KRange range(int split) const {
    const int begin = split * k_tiles + min(split, longer_splits);
    return {begin, begin + k_tiles + (split < longer_splits)};
  }
};

// Ping-pong: two consumer warpgroups take work tiles in turn, so that one's epilogue hides behind the other's main
// loop. Named barriers BARRIER and BARRIER + 1 keep the main loops in order. The block's first tile does not wait, and
// its last does not hand over.
template <int BARRIER> struct PingPong {
  static DEVICE void wait(int warpgroup) { named_barrier_sync(BARRIER + warpgroup, 2 * WARPGROUP); }
  static DEVICE void hand_over(int warpgroup) { named_barrier_arrive(BARRIER + 1 - warpgroup, 2 * WARPGROUP); }
};
