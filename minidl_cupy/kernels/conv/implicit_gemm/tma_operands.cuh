// The implicit GEMM's operands for matmul/tma_loop.cuh. A box lies within one tap, so the channels must fill whole ones.
#pragma once
#include <kernels/conv/im2col.cuh>
#include <kernels/matmul/tma_loop.cuh>

namespace conv::implicit_gemm {

using matmul::TmaTile;

struct TapOffset { u16 along[3]; };

// The offsets follow the order of the TapTable.
template <class BlockMma, int RANK, bool DGRAD> struct FpropDgradOperands {
  using TileA = TmaTile<BlockMma, BlockMma::TILE_M, false>;
  using TileB = TmaTile<BlockMma, BlockMma::TILE_N, DGRAD>;
  Im2colSource<RANK> source;
  TensorMap filter;
  PointGrid<RANK> points;
  TapOffset offsets[IM2COL_TAPS + IM2COL_PHASES];

  DEVICE void prefetch() const { prefetch_tensor_map(source.map), prefetch_tensor_map(filter); }

  template <class Params, class WorkTile, class Next> DEVICE void load(const Params& p, const WorkTile& tile, int k, Next next) const {
    int at[RANK + 2];
    points.locate(at, tile.first_m, source);
    k += tile.k_begin;
    const auto place = p.table.place_of(k, p.table.phases[tile.phase].first, p.table.phases[tile.phase].last);
    const int channel = place.channel, tap = p.table.filter_taps[place.tap];
    const TapOffset offset = offsets[place.tap];
    at[0] = tile.group * p.table.channels.value + channel;
    next([&](u32 tile_a, u32 tile_b, u32 barrier) {
      tma_load_im2col(tile_a, source.map, barrier, at, offset.along);
      const auto load_panel = [&](u32 panel, int n) { tma_load(panel, filter, barrier, {tile.first_n + n, tap, channel, tile.group}); };
      if constexpr (DGRAD) TileB::for_each_panel(tile_b, load_panel);
      else tma_load(tile_b, filter, barrier, {channel, tap, tile.first_n, tile.group});
    });
  }
};

template <class BlockMma, int RANK> struct WgradOperands {
  using TileA = TmaTile<BlockMma, BlockMma::TILE_M, true>;
  using TileB = TmaTile<BlockMma, BlockMma::TILE_N, true>;
  Im2colSource<RANK> input;
  TensorMap output_grad;
  PointGrid<RANK> points;
  TapOffset offsets[IM2COL_TAPS];

  DEVICE void prefetch() const { prefetch_tensor_map(input.map), prefetch_tensor_map(output_grad); }

  template <class Params, class WorkTile, class Next> DEVICE void load(const Params& p, const WorkTile& tile, int k, Next next) const {
    k += tile.k_begin;
    int at[RANK + 2];
    points.locate(at, k, input);
    next([&](u32 tile_a, u32 tile_b, u32 barrier) {
      TileA::for_each_panel(tile_a, [&](u32 panel, int m) {
        tma_load(panel, output_grad, barrier, {tile.batch * p.out_channels + tile.first_m + m, k});
      });
      TileB::for_each_panel(tile_b, [&](u32 panel, int n) {
        int tap = tile.first_n + n;
        at[0] = tile.batch * p.in_channels.value + p.in_channels.divmod(tap);
        tma_load_im2col(panel, input.map, barrier, at, offsets[min(tap, p.order.taps - 1)].along);
      });
    });
  }
};
}  // namespace conv::implicit_gemm
