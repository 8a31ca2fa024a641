// The weight gradient (wgrad), for any geometry, with split-K.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = batch x output positions.
//   Tile        BlockMma's, over one split of K. An empty split stores zeros.
//   Pipeline    matmul's multistage main loop, with both operands transposed and an Im2colMatrix for B. SplitKReduce
//               then adds up the workspace; if K is not split, the result is rounded and stored here.
//   Bound by    the tensor cores. A thread resolves one or two pixels of the im2col matrix in each K tile.
#pragma once
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/conv/split_k.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, int RANK, int INPUT_VECTOR, int OUTPUT_VECTOR, class Order> struct Wgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = BlockMma::MIN_BLOCKS, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  using LoaderA = matmul::Loader<BlockMma, matmul::DenseMatrix<T>, TILE_M, true, OUTPUT_VECTOR>;
  using LoaderB = matmul::Loader<BlockMma, Im2colMatrix<T, RANK>, TILE_N, true, INPUT_VECTOR>;

  struct Params {
    const T *input, *output_grad;
    Compute<T>* workspace;  // or null, to write `weight_grad`
    T* weight_grad;
    WalkAxis axes[RANK];
    FastDivmod in_channels;  // of one group, as are the output's
    int out_channels, pixels, pixels_per_split, in_bounds, work_tiles;
    FastDivmod n_tiles, m_tiles, groups;
    Order order;
  };

  struct WorkTile { int first_n, first_m, group, split; };
  static DEVICE WorkTile locate(const Params& p, int index) {
    return {p.n_tiles.divmod(index) * TILE_N, p.m_tiles.divmod(index) * TILE_M, p.groups.divmod(index), index};
  }

  template <class Run> static DEVICE void open(const Params& p, const WorkTile& tile, Run run) {
    const auto [first_n, first_m, group, split] = tile;
    const int groups = p.groups.value, columns = p.order.taps * p.in_channels.value;
    const int k_begin = min(i64(split) * p.pixels_per_split, i64(p.pixels));
    const int k_end = k_begin + min(p.pixels_per_split, p.pixels - k_begin);
    const Phase<RANK> phase(p.axes);

    const T* group_input = p.input + group * p.in_channels.value;
    const Im2colMatrix<T, RANK> input{group_input, u32(groups * p.in_channels.value), p.in_channels, p.axes, phase};
    const matmul::DenseMatrix<T> gradient{p.output_grad + group * p.out_channels, groups * p.out_channels};
    run(LoaderA(gradient, first_m, p.out_channels), LoaderB(input, first_n, columns), k_begin, k_end, p.in_bounds);
  }

  static DEVICE void finish(const Params& p, const WorkTile& tile, BlockMma& mma, char* scratch) {
    const int first_n = tile.first_n, columns = p.order.taps * p.in_channels.value;
    const int rows = p.out_channels - tile.first_m, first_row = tile.group * p.out_channels + tile.first_m;
    if (!p.workspace) {
      const StoreEpilogue<T> epilogue{p.weight_grad, nullptr, columns};
      const auto row_of = [&](int m) { return m < rows ? first_row + m : -1; };
      return matmul::store_result<INPUT_VECTOR>(epilogue, mma, row_of, first_n, columns - first_n, 0, scratch);
    }
    Compute<T>* const partial = p.workspace + i64(tile.split) * p.groups.value * p.out_channels * columns;
    if constexpr (same_type<Order, ChannelsLast>) {
      matmul::store_partial<INPUT_VECTOR>(mma, partial, columns, first_row, first_n, rows, columns - first_n);
    } else {
      mma.for_each_pair([&](int m, int n, Vector<Compute<T>, 2> pair) {
        UNROLLED for (int i = 0; i < 2; ++i) {
          int tap = first_n + n + i;
          const int channel = p.in_channels.divmod(tap);
          if (m < rows && tap < p.order.taps) partial[(first_row + m) * columns + p.order.column(tap, channel)] = pair[i];
        }
      });
    }
  }

  static DEVICE void run(const Params& p) {
    matmul::multistage_main_loop<BlockMma>(p.work_tiles, [&](int index, auto run) { open(p, locate(p, index), run); },
                                           [&](int index, BlockMma& mma, char* scratch) { finish(p, locate(p, index), mma, scratch); });
  }
};
}  // namespace conv::implicit_gemm
