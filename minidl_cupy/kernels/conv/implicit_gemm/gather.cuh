// A loader of any rows of a matrix, for stacked.cuh. A thread keeps the number of each row that it copies.
#pragma once
#include <kernels/matmul/vector_loaders.cuh>

namespace conv::implicit_gemm {

constexpr int GATHERERS = WARP / 2;  // lanes that share the work of finding their rows, of which each finds one

// What VectorCopies needs to know of a block.
template <class T_, int BLOCK_THREADS, int K> struct GatherShape {
  using T = T_;
  static constexpr int THREADS = BLOCK_THREADS, TILE_K = K;
  static constexpr bool CP_ASYNC = true;
};

// If TRANSPOSED, the tile is a pile of matrices that each have `tile_k` rows of K.
template <class Shape, int EXTENT, bool TRANSPOSED> struct GatherLoader : matmul::VectorCopies<Shape, EXTENT, TRANSPOSED> {
  using Copies = matmul::VectorCopies<Shape, EXTENT, TRANSPOSED>;
  static_assert(Copies::COPIES <= GATHERERS);

  const int pitch_bytes, tile_k, k_tile_bytes;
  const char* in_first_row;
  int k_left;
  u32 end, rows[Copies::COPIES];

  DEVICE GatherLoader(int pitch_bytes, int tile_k, int k_tile_bytes) : pitch_bytes(pitch_bytes), tile_k(tile_k), k_tile_bytes(k_tile_bytes) {}
  // A row of the tile is row `own + shared(row)` of the matrix, if that is below `row_count`.
  template <class Shared> DEVICE void aim(const typename Shape::T* data, int k_end, u32 row_count, u32 own, Shared shared) {
    in_first_row = reinterpret_cast<const char*>(data + Copies::first_column());
    k_left = k_end - (TRANSPOSED ? Copies::first_row() % tile_k : Copies::first_column()), end = k_left > 0 ? row_count : 0;
    const u32 thread = u32(opaque(threadIdx.x)) % Shape::THREADS;  // or all that follows from it would be kept, and spill
    const u32 part = shared(thread / Copies::ACROSS + thread % GATHERERS * Copies::ROW_STEP);
    UNROLLED for (int r = 0; r < Copies::COPIES; ++r) rows[r] = opaque(own + shuffle(part, (thread & GATHERERS) + r));
  }
  DEVICE void load(int tile, int r) { Copies::start(tile, r, {stepped(in_first_row, rows[r], pitch_bytes), rows[r] < end}); }
  DEVICE void advance() { in_first_row += k_tile_bytes, k_left -= tile_k, end = opaque(k_left > 0 ? end : 0); }
};
}  // namespace conv::implicit_gemm
