// The weight gradient (wgrad), for any geometry, with split-K.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = batch x output positions.
//   Tile        BlockMma's, over one split of K. An empty split stores zeros.
//   Pipeline    matmul's interleaved or plain loop, with both operands transposed and the patches for B. SplitKReduce
//               then adds up the workspace; if K is not split, the result is rounded and stored here.
//   Bound by    the tensor cores. A thread resolves one or two pixels of the im2col matrix in each K tile.
#pragma once
#include <kernels/conv/implicit_gemm/vector_loaders.cuh>
#include <kernels/conv/split_k.cuh>
#include <kernels/matmul/warp_stores.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, int RANK, int INPUT_VECTOR, int OUTPUT_VECTOR, class Order> struct Wgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  static constexpr bool MAY_BE_EMPTY = false, GATHERS_STATISTICS = false;

  struct Params {
    const T *input, *output_grad;
    Compute<T>* workspace;  // or null, to write `weight_grad`
    T* weight_grad;
    WalkAxis axes[RANK];
    FastDivmod in_channels;  // of one group, as are the output's
    int out_channels, pixels, pixels_per_split, in_bounds;
    TileGrid grid;  // whose batch is the groups
    PersistentScheduler scheduler;
    Order order;
  };
  struct WorkTile : TileGrid::WorkTile { int k_begin, k_end, k_tiles; };

  static DEVICE WorkTile locate(const Params& p, int number) {
    const TileGrid::WorkTile tile = p.grid.template locate<TILE_M, TILE_N>(number);
    const int k_begin = min(i64(tile.split) * p.pixels_per_split, i64(p.pixels)), k = min(p.pixels_per_split, p.pixels - k_begin);
    return {tile, k_begin, k_begin + k, int(ceil_div(u32(max(k, 1)), BlockMma::K_BYTES / sizeof(T)))};
  }
  static DEVICE int columns_of(const Params& p) { return p.order.taps * p.in_channels.value; }

  static DEVICE void finish(const Params& p, const WorkTile& tile, BlockMma& mma, char* scratch) {
    const int rows = p.out_channels - tile.first_m, first_row = tile.batch * p.out_channels + tile.first_m, columns = columns_of(p);
    if (!p.workspace) {
      const StoreEpilogue<T> epilogue{p.weight_grad, nullptr, columns};
      const matmul::AdjacentRows tile_rows{first_row, rows};
      return matmul::store_result_tile<INPUT_VECTOR>(epilogue, mma, scratch, tile_rows, tile.first_n, columns - tile.first_n, 0);
    }
    Compute<T>* const partial = p.workspace + i64(tile.split) * p.grid.batches.value * p.out_channels * columns;
    if constexpr (same_type<Order, ChannelsLast>) {
      matmul::store_partial_tile<INPUT_VECTOR>(mma, scratch, partial, columns, first_row, tile.first_n, rows, columns - tile.first_n);
    } else {
      mma.for_each_pair([&](int m, int n, Vector<Compute<T>, 2> pair) {
        UNROLLED for (int i = 0; i < 2; ++i) {
          int tap = tile.first_n + n + i;
          const int channel = p.in_channels.divmod(tap);
          if (m < rows && tap < p.order.taps) partial[(first_row + m) * columns + p.order.column(tap, channel)] = pair[i];
        }
      });
    }
  }

  static DEVICE void run_plain(const Params& p, Im2colMatrix<T, RANK> input, matmul::DenseMatrix<T> gradient) {
    const WorkTile tile = locate(p, blockIdx.x);
    input.data += tile.batch * p.in_channels.value, gradient.data += tile.batch * p.out_channels;
    const matmul::TileLoader<BlockMma, decltype(gradient), TILE_M, true, OUTPUT_VECTOR> a(gradient, tile.first_m, p.out_channels);
    const matmul::TileLoader<BlockMma, decltype(input), TILE_N, true, INPUT_VECTOR> b(input, tile.first_n, columns_of(p));
    BlockMma mma;
    matmul::plain_loop(mma, a, b, tile.k_begin, tile.k_end, p.in_bounds);
    finish(p, tile, mma, shared_memory());
  }

  static DEVICE void run_interleaved(const Params& p, const Im2colMatrix<T, RANK>& input, const matmul::DenseMatrix<T>& gradient) {
    matmul::DenseLoader<BlockMma, TILE_M, true> a(gradient.pitch);
    TransposedIm2colLoader<BlockMma, RANK> b(input);
    const auto aim = [&](const WorkTile& tile) {
      a.aim(gradient.data + tile.batch * p.out_channels, {tile.first_m, p.out_channels, tile.k_begin, tile.k_end});
      b.aim(input.data + tile.batch * p.in_channels.value, {tile.first_n, columns_of(p), tile.k_begin, tile.k_end});
    };
    const auto store = [&](const WorkTile& tile, BlockMma& mma, char* scratch) { finish(p, tile, mma, scratch); };
    matmul::interleaved_loop<BlockMma>(p.scheduler, a, b, [&](int number) { return locate(p, number); }, aim, store);
  }

  static DEVICE void run(const Params& p) {
    const int groups = p.grid.batches.value;
    const Phase<RANK> phase(p.axes);
    const Im2colMatrix<T, RANK> input{p.input, u32(groups * p.in_channels.value), p.in_channels, p.axes, phase};
    const matmul::DenseMatrix<T> gradient{p.output_grad, groups * p.out_channels};
    if constexpr (BlockMma::INTERLEAVED) run_interleaved(p, input, gradient);
    else run_plain(p, input, gradient);
  }
};
}  // namespace conv::implicit_gemm
