// A matrix product's operands for tma_loop.cuh.
#pragma once
#include <kernels/matmul/tma_loop.cuh>
#include <kernels/matmul/work.cuh>

namespace matmul {

struct MappedMatrices {
  TensorMap map;
  int batch_steps[BATCH_AXES];  // 1, or 0 where they are broadcast
};

template <class BlockMma, bool TRANSPOSED_A, bool TRANSPOSED_B> struct DenseOperands {
  using TileA = TmaTile<BlockMma, BlockMma::TILE_M, TRANSPOSED_A>;
  using TileB = TmaTile<BlockMma, BlockMma::TILE_N, TRANSPOSED_B>;
  MappedMatrices a, b;

  DEVICE void prefetch() const { prefetch_tensor_map(a.map), prefetch_tensor_map(b.map); }

  template <class Tile>
  static DEVICE void start(const MappedMatrices& from, u32 tile, u32 barrier, int first, int k, const int (&batch)[BATCH_AXES]) {
    const auto box = [&](u32 target, int column, int row) {
      const auto& steps = from.batch_steps;
      tma_load(target, from.map, barrier, {column, row, batch[0] * steps[0], batch[1] * steps[1], batch[2] * steps[2]});
    };
    if constexpr (Tile::TRANSPOSED) Tile::for_each_panel(tile, [&](u32 panel, int column) { box(panel, first + column, k); });
    else box(tile, k, first);
  }

  template <class Params, class WorkTile, class Next> DEVICE void load(const Params& p, const WorkTile& tile, int k, Next next) const {
    int batch[BATCH_AXES];
    p.work.locate_matrix(batch, tile.batch);
    k += tile.k.begin;
    next([&](u32 tile_a, u32 tile_b, u32 barrier) {
      start<TileA>(a, tile_a, barrier, tile.first_m, k, batch), start<TileB>(b, tile_b, barrier, tile.first_n, k, batch);
    });
  }
};
}  // namespace matmul
