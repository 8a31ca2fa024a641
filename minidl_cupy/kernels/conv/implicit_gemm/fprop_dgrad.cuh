// The forward pass (fprop) and the input gradient (dgrad), for any geometry, as one grouped GEMM in one launch.
//
//   GEMM view   M = the points of a phase, N = a group's result channels, K = the phase's taps x source channels.
//   Tile        BlockMma's. The grid runs over N tiles, groups, phases and M tiles, in that order, so blocks that
//               read the same pixels run together. A dead phase has K = 0 and stores zeros.
//   Pipeline    matmul's plain loop, with an Im2colMatrix for A.
//   Bound by    the FMAs, or on tensor cores by the issue of loads.
#pragma once
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/kit/epilogue.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, bool DGRAD, int RANK, int SOURCE_VECTOR, int RESULT_VECTOR, class Epilogue> struct FpropDgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  using LoaderA = matmul::TileLoader<BlockMma, Im2colMatrix<T, RANK>, TILE_M, false, SOURCE_VECTOR>;
  using FpropLoaderB = matmul::TileLoader<BlockMma, matmul::DenseMatrix<T>, TILE_N, false, SOURCE_VECTOR>;
  using DgradLoaderB = matmul::TileLoader<BlockMma, DgradFilterMatrix<T, RANK>, TILE_N, true, RESULT_VECTOR>;

  struct Params {
    const T *source, *filter;
    WalkAxis axes[RANK];
    FastDivmod source_channels;  // of one group, as are the result's
    int result_channels, points, filter_taps, in_bounds;
    FastDivmod n_tiles, groups, phases;
    Epilogue epilogue;
  };

  static DEVICE void run(const Params& p) {
    int index = blockIdx.x;
    const int first_n = p.n_tiles.divmod(index) * TILE_N, group = p.groups.divmod(index), slot = index;
    const int phase_index = p.phases.divmod(index), first_m = index * TILE_M;
    const int channels = p.source_channels.value;
    const Phase<RANK> phase = DGRAD ? Phase<RANK>(p.axes, phase_index) : Phase<RANK>(p.axes);

    const T* source = p.source + group * channels;
    const LoaderA a({source, u32(p.groups.value * channels), p.source_channels, p.axes, phase}, first_m, p.points);
    const T* filter = p.filter + group * p.result_channels * p.filter_taps * channels;
    const int k = phase.tap_count * channels;
    BlockMma mma;
    if constexpr (DGRAD) {
      const DgradFilterMatrix<T, RANK> matrix{filter, p.result_channels, p.filter_taps, p.source_channels, p.axes, phase};
      matmul::plain_loop(mma, a, DgradLoaderB(matrix, first_n, p.result_channels), 0, k, p.in_bounds);
    } else {
      matmul::plain_loop(mma, a, FpropLoaderB({filter, k}, first_n, p.result_channels), 0, k, p.in_bounds);
    }

    const int first_channel = group * p.result_channels + first_n, columns = p.result_channels - first_n;
    const auto pixel_of = [&](int m) {
      const int point = first_m + m;
      return point >= p.points ? -1 : DGRAD ? result_pixel(p.axes, phase.first_position, point) : point;
    };
    store_tile<RESULT_VECTOR, SharedStorage::BYTES>(p.epilogue, mma, pixel_of, first_channel, columns, slot);
  }
};
}  // namespace conv::implicit_gemm
