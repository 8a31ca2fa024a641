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
#include <kernels/kit/epilogue.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, int RANK, int INPUT_VECTOR, int OUTPUT_VECTOR, class Order> struct Wgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  using LoaderA = matmul::Loader<BlockMma, matmul::DenseMatrix<T>, TILE_M, true, OUTPUT_VECTOR>;
  using LoaderB = matmul::Loader<BlockMma, Im2colMatrix<T, RANK>, TILE_N, true, INPUT_VECTOR>;

  struct Params {
    const T *input, *output_grad;
    Compute<T>* workspace;  // or null, to write `weight_grad`
    T* weight_grad;
    WalkAxis axes[RANK];
    FastDivmod in_channels;  // of one group, as are the output's
    int out_channels, pixels, pixels_per_split, in_bounds;
    FastDivmod n_tiles, m_tiles, groups;
    Order order;
  };

  static DEVICE void run(const Params& p) {
    int index = blockIdx.x;
    const int first_n = p.n_tiles.divmod(index) * TILE_N, first_m = p.m_tiles.divmod(index) * TILE_M;
    const int group = p.groups.divmod(index), split = index;
    const int groups = p.groups.value, columns = p.order.taps * p.in_channels.value;
    const int k_begin = min(i64(split) * p.pixels_per_split, i64(p.pixels));
    const int k_end = k_begin + min(p.pixels_per_split, p.pixels - k_begin);
    const Phase<RANK> phase(p.axes);

    const T* group_input = p.input + group * p.in_channels.value;
    const Im2colMatrix<T, RANK> input{group_input, u32(groups * p.in_channels.value), p.in_channels, p.axes, phase};
    const matmul::DenseMatrix<T> gradient{p.output_grad + group * p.out_channels, groups * p.out_channels};
    BlockMma mma;
    matmul::multistage_main_loop(mma, LoaderA(gradient, first_m, p.out_channels), LoaderB(input, first_n, columns),
                                 k_begin, k_end, p.in_bounds);

    const int rows = p.out_channels - first_m, first_row = group * p.out_channels + first_m;
    if (!p.workspace) {
      const StoreEpilogue<T> epilogue{p.weight_grad, nullptr, columns};
      const auto row_of = [&](int m) { return m < rows ? first_row + m : -1; };
      return store_tile<INPUT_VECTOR, SharedStorage::BYTES>(epilogue, mma, row_of, first_n, columns - first_n, 0);
    }
    Compute<T>* const partial = p.workspace + i64(split) * groups * p.out_channels * columns;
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
};
}  // namespace conv::implicit_gemm
