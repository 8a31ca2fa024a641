// The loaders of the interleaved loop, for operands whose rows are whole vectors of 16 bytes. They have no branch, so
// their instructions fall between the MMAs, and few of them, since each one there delays the MMAs a little.
//
// A loader derives from VectorCopies. Its `aim` turns it to the first K tile of a work tile, and `advance` to the next.
// `source(row, column)` is where one of the thread's vectors of that K tile comes from.
#pragma once
#include <kernels/kit/tiles.cuh>

namespace matmul {

struct Source {
  const char* address;
  bool exists;  // or else the vector is zeros. It must get no stand-in: the loads of one line by all SMs queue up.
};

// Which vectors of a tile a thread copies. Eight threads take 128 adjacent bytes. A thread has few indices of K, since
// those change with every K tile, and as many of M or N as that leaves.
template <class BlockMma, int EXTENT, bool TRANSPOSED> struct VectorCopies {
  using T = typename BlockMma::T;
  using Tile = OperandTile<T, EXTENT, TRANSPOSED, BlockMma::TILE_K>;
  static constexpr int THREADS = BlockMma::THREADS, TILE_K = Tile::TILE_K, VECTOR = 16 / sizeof(T), ROW_VECTORS = Tile::COLUMNS / VECTOR;
  static constexpr int WANTED = THREADS > 8 * Tile::ROWS ? THREADS / Tile::ROWS : 8, ACROSS = ROW_VECTORS < WANTED ? ROW_VECTORS : WANTED;
  static constexpr int ROW_STEP = THREADS / ACROSS, OWN_ROWS = (Tile::ROWS + ROW_STEP - 1) / ROW_STEP;
  static constexpr int COLUMN_STEP = ACROSS * VECTOR, OWN_COLUMNS = ROW_VECTORS / ACROSS, COPIES = OWN_ROWS * OWN_COLUMNS;
  // The swizzle then repeats from one of a thread's vectors to the next, so they lie at constant distances.
  static_assert(OWN_COLUMNS * ACROSS == ROW_VECTORS && (OWN_ROWS == 1 || ROW_STEP % 8 == 0));

  static DEVICE int first_row() { return threadIdx.x / ACROSS; }
  static DEVICE int first_column() { return threadIdx.x % ACROSS * VECTOR; }
  static DEVICE bool has_copy(int i) { return (i / OWN_COLUMNS + 1) * ROW_STEP <= Tile::ROWS || first_row() < Tile::ROWS % ROW_STEP; }

  const u32 first_target = in_register(shared_address(shared_memory()) + Tile::offset(first_row(), first_column()));
  Vector<u32, 4> held[COPIES];  // on their way, where the card has no cp.async

  // `tile` counts bytes from the start of shared memory.
  DEVICE u32 target(int tile, int i) const { return first_target + tile + i / OWN_COLUMNS * ROW_STEP * Tile::PITCH + i % OWN_COLUMNS * ACROSS * 16; }
  DEVICE void start(int tile, int i, Source source) {
    if (!has_copy(i)) return;
    if constexpr (BlockMma::CP_ASYNC) cp_async<16>(target(tile, i), source.address, source.exists);
    else held[i] = source.exists ? load_vector<4>(reinterpret_cast<const u32*>(source.address)) : Vector<u32, 4>{};
  }
  DEVICE void land(int tile) const {
    UNROLLED for (int i = 0; i < COPIES; ++i)
      if (!BlockMma::CP_ASYNC && has_copy(i)) store_vector(shared_pointer<u32>(target(tile, i)), held[i]);
  }
};

// The part of a matrix that a work tile multiplies.
struct Window { int mn_begin, mn_end, k_begin, k_end; };

template <class BlockMma, int EXTENT, bool TRANSPOSED> struct DenseLoader;

// K runs along the rows.
template <class BlockMma, int EXTENT> struct DenseLoader<BlockMma, EXTENT, false> : VectorCopies<BlockMma, EXTENT, false> {
  using Copies = VectorCopies<BlockMma, EXTENT, false>;
  const int pitch_bytes;
  int k_left, mn_end, rows[Copies::OWN_ROWS];
  const char* in_first_row;

  DEVICE DenseLoader(int pitch) : pitch_bytes(pitch * int(sizeof(typename Copies::T))) {}
  DEVICE void aim(const typename Copies::T* data, Window window) {
    const int k = window.k_begin + Copies::first_column();
    in_first_row = reinterpret_cast<const char*>(data + k), k_left = window.k_end - k, mn_end = k_left > 0 ? window.mn_end : 0;
    UNROLLED for (int r = 0; r < Copies::OWN_ROWS; ++r) rows[r] = opaque(window.mn_begin + Copies::first_row() + r * Copies::ROW_STEP);
  }
  DEVICE void advance() { in_first_row += BlockMma::K_BYTES, k_left -= Copies::TILE_K, mn_end = opaque(k_left > 0 ? mn_end : 0); }
  DEVICE Source source(int r, int) const { return {stepped(in_first_row, rows[r], pitch_bytes), rows[r] < mn_end}; }
};

// K runs down the columns.
template <class BlockMma, int EXTENT> struct DenseLoader<BlockMma, EXTENT, true> : VectorCopies<BlockMma, EXTENT, true> {
  using Copies = VectorCopies<BlockMma, EXTENT, true>;
  const int pitch_bytes;
  int k_left, mn_left;
  const char* first;

  DEVICE DenseLoader(int pitch) : pitch_bytes(pitch * int(sizeof(typename Copies::T))) {}
  DEVICE void aim(const typename Copies::T* data, Window window) {
    const int k = window.k_begin + Copies::first_row(), mn = window.mn_begin + Copies::first_column();
    first = stepped(data + mn, k, pitch_bytes), k_left = window.k_end - k, mn_left = window.mn_end - mn;
  }
  DEVICE void advance() { first = stepped(first, Copies::TILE_K, pitch_bytes), k_left -= Copies::TILE_K; }
  DEVICE Source source(int r, int c) const {
    const char* const row = r ? stepped(first, r * Copies::ROW_STEP, pitch_bytes) : first;
    return {row + c * Copies::ACROSS * 16, r * Copies::ROW_STEP < k_left && c * Copies::COLUMN_STEP < mn_left};
  }
};
}  // namespace matmul
