// The forward pass (fprop) and the input gradient (dgrad), for any geometry, as one grouped GEMM in one launch.
//
//   GEMM view   M = the points of a phase, N = a group's result channels, K = the phase's taps x source channels.
//   Tile        BlockMma's. Work tiles run over phases, N tiles, groups, M tiles and splits of K, in that order, so those
//               that read the same pixels run together. A dead phase has K = 0 and stores zeros.
//   Pipeline    matmul's multistage main loop, with an Im2colMatrix for A.
//   Bound by    the tensor cores on wide layers, and by L2 on narrow ones, since each tap loads again.
#pragma once
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/kit/scheduler.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, bool DGRAD, int RANK, int SOURCE_VECTOR, int RESULT_VECTOR, class Epilogue> struct FpropDgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = BlockMma::MIN_BLOCKS, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  using Im2col = Choose<BlockMma::INTERLEAVED, MaskedIm2colMatrix<T, RANK>, Im2colMatrix<T, RANK>>;
  using LoaderA = matmul::Loader<BlockMma, Im2col, TILE_M, false, SOURCE_VECTOR>;
  using FpropLoaderB = matmul::Loader<BlockMma, matmul::DenseMatrix<T>, TILE_N, false, SOURCE_VECTOR>;
  using DgradLoaderB = matmul::Loader<BlockMma, DgradFilterMatrix<T, RANK>, TILE_N, true, RESULT_VECTOR>;

  struct Params {
    const T *source, *filter;
    Compute<T>* workspace;  // or null, if K is not split
    WalkAxis axes[RANK];
    FastDivmod source_channels;  // of one group, as are the result's
    int result_channels, points, filter_taps, in_bounds, work_tiles;
    FastDivmod phases, n_tiles, groups, m_tiles;
    KSplits k_splits;  // in units of ROW_BYTES
    Epilogue epilogue;
  };

  struct WorkTile { int phase, first_n, group, m_tile, split; };
  static DEVICE WorkTile locate(const Params& p, int index) {
    return {DGRAD ? p.phases.divmod(index) : 0, p.n_tiles.divmod(index) * TILE_N, p.groups.divmod(index), p.m_tiles.divmod(index), index};
  }
  static DEVICE Phase<RANK> phase_of(const Params& p, const WorkTile& tile) { return DGRAD ? Phase<RANK>(p.axes, tile.phase) : Phase<RANK>(p.axes); }

  template <class Run> static DEVICE void open(const Params& p, const WorkTile& tile, Run run) {
    const Phase<RANK> phase = phase_of(p, tile);
    const int channels = p.source_channels.value;
    const Im2colMatrix<T, RANK> source{p.source + tile.group * channels, u32(p.groups.value * channels), p.source_channels, p.axes, phase};
    const LoaderA a(Im2col{source}, tile.m_tile * TILE_M, p.points);
    const T* filter = p.filter + tile.group * p.result_channels * p.filter_taps * channels;
    const KRange range = p.k_splits.range(tile.split);
    constexpr int UNIT = ROW_BYTES / sizeof(T);
    const int k = phase.tap_count * channels, k_begin = range.begin * UNIT, k_end = min(range.end * UNIT, k);
    if constexpr (DGRAD) {
      const DgradFilterMatrix<T, RANK> matrix{filter, p.result_channels, p.filter_taps, p.source_channels, p.axes, phase};
      run(a, DgradLoaderB(matrix, tile.first_n, p.result_channels), k_begin, k_end, p.in_bounds);
    } else {
      run(a, FpropLoaderB({filter, k}, tile.first_n, p.result_channels), k_begin, k_end, p.in_bounds);
    }
  }

  static DEVICE void finish(const Params& p, const WorkTile& tile, BlockMma& mma, char* scratch) {
    const int first_m = tile.m_tile * TILE_M, first_channel = tile.group * p.result_channels + tile.first_n, columns = p.result_channels - tile.first_n;
    if (p.workspace) {  // points are pixels then
      const int pitch = p.groups.value * p.result_channels, first_row = tile.split * p.points + first_m;
      return matmul::store_partial<RESULT_VECTOR>(mma, p.workspace, pitch, first_row, first_channel, p.points - first_m, columns);
    }
    const Phase<RANK> phase = phase_of(p, tile);
    const auto pixel_of = [&](int m) {
      const int point = first_m + m;
      return point >= p.points ? -1 : DGRAD ? phase.result_pixel(p.axes, point) : point;
    };
    matmul::store_result<RESULT_VECTOR>(p.epilogue, mma, pixel_of, first_channel, columns, tile.m_tile * p.phases.value + tile.phase, scratch);
  }

  static DEVICE void run(const Params& p) {
    matmul::multistage_main_loop<BlockMma>(p.work_tiles, [&](int index, auto run) { open(p, locate(p, index), run); },
                                           [&](int index, BlockMma& mma, char* scratch) { finish(p, locate(p, index), mma, scratch); });
  }
};
}  // namespace conv::implicit_gemm
