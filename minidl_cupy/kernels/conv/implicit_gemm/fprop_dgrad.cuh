// The forward pass (fprop) and the input gradient (dgrad), for any geometry, as one grouped GEMM in one launch.
//
//   GEMM view   M = the points of a phase, N = a group's result channels, K = the phase's taps x source channels.
//   Tile        BlockMma's. The grid runs over N tiles, groups, phases, M tiles and splits of K, in that order, so blocks
//               that read the same pixels run together. A dead phase has K = 0 and stores zeros.
//   Pipeline    matmul's multistage main loop, with an Im2colMatrix for A.
//   Bound by    the tensor cores on wide layers, and by L2 on narrow ones, since each tap loads again.
#pragma once
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/kit/epilogue.cuh>
#include <kernels/kit/scheduler.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, bool DGRAD, int RANK, int SOURCE_VECTOR, int RESULT_VECTOR, class Epilogue> struct FpropDgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  using Im2col = Choose<BlockMma::INTERLEAVED, MaskedIm2colMatrix<T, RANK>, Im2colMatrix<T, RANK>>;
  using LoaderA = matmul::Loader<BlockMma, Im2col, TILE_M, false, SOURCE_VECTOR>;
  using FpropLoaderB = matmul::Loader<BlockMma, matmul::DenseMatrix<T>, TILE_N, false, SOURCE_VECTOR>;
  using DgradLoaderB = matmul::Loader<BlockMma, DgradFilterMatrix<T, RANK>, TILE_N, true, RESULT_VECTOR>;

  struct Params {
    const T *source, *filter;
    Compute<T>* workspace;  // or null, if K is not split
    WalkAxis axes[RANK];
    FastDivmod source_channels;  // of one group, as are the result's
    int result_channels, points, filter_taps, in_bounds;
    FastDivmod n_tiles, groups, phases, m_tiles;
    KSplits k_splits;  // in units of ROW_BYTES
    Epilogue epilogue;
  };

  static DEVICE void run(const Params& p) {
    int index = blockIdx.x;
    const int first_n = p.n_tiles.divmod(index) * TILE_N, group = p.groups.divmod(index), slot = index;
    const int phase_index = p.phases.divmod(index), first_m = p.m_tiles.divmod(index) * TILE_M, split = index;
    const int channels = p.source_channels.value;
    const Phase<RANK> phase = DGRAD ? Phase<RANK>(p.axes, phase_index) : Phase<RANK>(p.axes);

    const T* source = p.source + group * channels;
    const LoaderA a(Im2col{Im2colMatrix<T, RANK>{source, u32(p.groups.value * channels), p.source_channels, p.axes, phase}}, first_m, p.points);
    const T* filter = p.filter + group * p.result_channels * p.filter_taps * channels;
    const KRange range = p.k_splits.range(split);
    constexpr int UNIT = ROW_BYTES / sizeof(T);
    const int k = phase.tap_count * channels, k_begin = range.begin * UNIT, k_end = min(range.end * UNIT, k);
    BlockMma mma;
    if constexpr (DGRAD) {
      const DgradFilterMatrix<T, RANK> matrix{filter, p.result_channels, p.filter_taps, p.source_channels, p.axes, phase};
      matmul::multistage_main_loop(mma, a, DgradLoaderB(matrix, first_n, p.result_channels), k_begin, k_end, p.in_bounds);
    } else {
      matmul::multistage_main_loop(mma, a, FpropLoaderB({filter, k}, first_n, p.result_channels), k_begin, k_end, p.in_bounds);
    }

    const int first_channel = group * p.result_channels + first_n, columns = p.result_channels - first_n;
    if (p.workspace) {  // points are pixels then
      const int pitch = p.groups.value * p.result_channels, first_row = split * p.points + first_m;
      return matmul::store_partial<RESULT_VECTOR>(mma, p.workspace, pitch, first_row, first_channel, p.points - first_m, columns);
    }
    const auto pixel_of = [&](int m) {
      const int point = first_m + m;
      return point >= p.points ? -1 : DGRAD ? phase.result_pixel(p.axes, point) : point;
    };
    store_tile<RESULT_VECTOR, SharedStorage::BYTES>(p.epilogue, mma, pixel_of, first_channel, columns, slot);
  }
};
}  // namespace conv::implicit_gemm
