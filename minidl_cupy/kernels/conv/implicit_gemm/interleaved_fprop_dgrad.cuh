// The forward pass (fprop) and the input gradient (dgrad) where channels fill whole vectors, and the taps fit a table.
//
//   GEMM view   As in fprop_dgrad.cuh.
//   Tile        An MmaSync's. Work tiles run over phases, N tiles, groups, M tiles and splits of K, in that order, so those
//               that read the same pixels run together. A dead phase has no K tiles and stores zeros.
//   Pipeline    matmul's interleaved loop, with an Im2colLoader for A. If the BlockMma has several TAPS, they share it.
//   Bound by    the tensor cores on wide layers, and by L2 on narrow ones, where each tap loads again.
#pragma once
#include <kernels/conv/implicit_gemm/halo.cuh>
#include <kernels/matmul/warp_stores.cuh>

namespace conv::implicit_gemm {

struct Trimming {
  FastDivmod samples;  // whose M tiles take turns
  int sample_tiles, outer_k;  // the last for each tap of the outermost axis
};

// STRIDED is for a dgrad whose points are not the result's pixels. If it TRIMS, a tile near the top or the bottom of an image
// leaves out the filter's rows that lie in the padding. Those two and DEAD_PHASES each cost a tile some time.
template <class BlockMma, bool DGRAD, bool STRIDED, bool DEAD_PHASES, bool TRIMS, int RANK, int RESULT_VECTOR, class Epilogue>
struct InterleavedFpropDgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  static constexpr bool HAS_HALO = BlockMma::TAPS > 1, MAY_BE_EMPTY = DEAD_PHASES, GATHERS_STATISTICS = Epilogue::GATHERS_STATISTICS;

  struct Params {
    const T *source, *filter;
    float* workspace;  // or null, if K is not split
    int result_channels, points, filter_taps;
    RotatingPhases phases;
    FastDivmod n_tiles, groups, tiles_of_a_split;
    KSplits k_splits;  // of the longest phase, in K tiles
    PersistentScheduler scheduler;
    int dilation;  // along a row, if its taps share a box
    Trimming trimming;
    Epilogue epilogue;
    TapTable<RANK> table;
  };
  struct WorkTile { int phase, first_n, group, first_m, split, k_begin, k_end, k_tiles; };

  static DEVICE WorkTile locate(const Params& p, int number) {
    WorkTile tile;
    tile.split = number, number = p.tiles_of_a_split.divmod(tile.split), tile.phase = STRIDED ? p.phases.divmod(number) : 0;
    tile.first_n = p.n_tiles.divmod(number) * TILE_N, tile.group = p.groups.divmod(number), tile.first_m = number * TILE_M;
    const PhaseTaps& phase = p.table.phases[tile.phase];
    const KRange range = p.k_splits.range(tile.split);
    tile.k_begin = range.begin * BlockMma::TILE_K;
    tile.k_end = min(range.end * BlockMma::TILE_K, (phase.last - phase.first) * p.table.channels.value);
    if constexpr (TRIMS) {  // K is not split then
      const int sample = p.trimming.samples.divmod(number);
      tile.first_m = (sample * p.trimming.sample_tiles + number) * TILE_M;
      const KRange taps = p.table.outer_taps(tile.first_m, min(tile.first_m + TILE_M, p.points) - 1);
      tile.k_begin = taps.begin * p.trimming.outer_k, tile.k_end = taps.end * p.trimming.outer_k;
    }
    tile.k_tiles = ceil_div(u32(tile.k_end - tile.k_begin), BlockMma::TILE_K);
    return tile;
  }

  static DEVICE void finish(const Params& p, const WorkTile& tile, BlockMma& mma, char* scratch) {
    const int first_channel = tile.group * p.result_channels + tile.first_n, columns = p.result_channels - tile.first_n;
    if (p.workspace) {  // points are pixels then
      const int pitch = p.groups.value * p.result_channels, first_row = tile.split * p.points + tile.first_m;
      return matmul::store_partial_tile<RESULT_VECTOR>(mma, scratch, p.workspace, pitch, first_row, first_channel, p.points - tile.first_m, columns);
    }
    const matmul::AdjacentRows points{tile.first_m, p.points - tile.first_m};
    const auto pixel_of = [&](int m) {
      return points(m) < 0 ? -1 : result_pixel(p.table.axes, p.table.phases[tile.phase].first_position, points(m));
    };
    const int slot = tile.first_m / TILE_M * p.phases.count.value + tile.phase;
    const auto store = [&](auto rows) { matmul::store_by_warps<T, RESULT_VECTOR>(p.epilogue, mma, scratch, rows, first_channel, columns, slot); };
    if constexpr (STRIDED) store(pixel_of);
    else store(points);
  }

  template <class Pixels> static DEVICE auto filter_loader(const Params& p, const Pixels& pixels) {
    using DgradLoader = Choose<HAS_HALO, DgradTapsLoader<BlockMma, RANK>, DgradFilterLoader<BlockMma, RANK>>;
    if constexpr (DGRAD) return DgradLoader(p.table, p.result_channels, p.filter_taps);
    else if constexpr (HAS_HALO) return FpropTapsLoader<BlockMma, Pixels>(pixels, p.filter_taps);
    else return matmul::DenseLoader<BlockMma, TILE_N, false>(p.filter_taps * p.table.channels.value);
  }

  static DEVICE void run(const Params& p) {
    const int channels = p.table.channels.value, reach = BlockMma::TAPS / 2 * p.dilation;
    Im2colLoader<BlockMma, RANK, SharedStorage::A_ROWS> a(p.table, p.groups.value * channels);
    auto b = filter_loader(p, a);
    const auto aim = [&](const WorkTile& tile) {
      const PhaseTaps& phase = p.table.phases[tile.phase];
      const int end = HAS_HALO ? min(tile.first_m + TILE_M + reach, p.points) : p.points;
      a.aim(p.source + tile.group * channels, phase, {tile.first_m - reach, end, tile.k_begin, tile.k_end});
      const T* const filter = p.filter + tile.group * p.result_channels * p.filter_taps * channels;
      const Window window{tile.first_n, p.result_channels, tile.k_begin, tile.k_end};
      if constexpr (DGRAD) b.aim(filter, phase, window);
      else b.aim(filter, window);
    };
    const auto store = [&](const WorkTile& tile, BlockMma& mma, char* scratch) { finish(p, tile, mma, scratch); };
    const auto loop = [&](auto... reader) {
      matmul::interleaved_loop<BlockMma, MAY_BE_EMPTY>(p.scheduler, a, b, [&](int number) { return locate(p, number); }, aim, store, reader...);
    };
    if constexpr (HAS_HALO) loop(HaloReader<BlockMma, typename decltype(b)::Tile, DGRAD>(p.table.axes[RANK - 1].points, p.dilation));
    else loop();
  }
};
}  // namespace conv::implicit_gemm
