// The weight gradient (wgrad), for any geometry, with split-K.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = batch x output positions.
//   Tile        BlockMma's, over one split of K. An empty split stores zeros.
//   Pipeline    matmul's multistage main loop, with both operands transposed and an Im2colMatrix for B. SplitKReduce
//               then adds up the workspace; if K is not split, the result is rounded and stored here.
//   Bound by    the issue rate of mma.sync, which also pays for resolving each pixel of the im2col matrix.
#pragma once
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/conv/split_k.cuh>

namespace conv::implicit_gemm {

template <class BlockMma, int RANK, int INPUT_VECTOR, int OUTPUT_VECTOR, class Order> struct Wgrad {
  using T = typename BlockMma::T;
  using SharedStorage = matmul::SharedStorage<BlockMma>;
  static constexpr int THREADS = BlockMma::THREADS, MIN_BLOCKS = 1, TILE_M = BlockMma::TILE_M, TILE_N = BlockMma::TILE_N;
  using LoaderA = matmul::TileLoader<BlockMma, matmul::DenseMatrix<T>, TILE_M, true, OUTPUT_VECTOR>;
  using LoaderB = matmul::TileLoader<BlockMma, Im2colMatrix<T, RANK>, TILE_N, true, INPUT_VECTOR>;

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
    const Im2colMatrix<T, RANK> input{group_input, groups * p.in_channels.value, p.in_channels, p.axes, phase};
    const matmul::DenseMatrix<T> gradient{p.output_grad + group * p.out_channels, groups * p.out_channels};
    BlockMma mma;
    matmul::multistage_main_loop(mma, LoaderA(gradient, first_m, p.out_channels), LoaderB(input, first_n, columns),
                                 k_begin, k_end, p.in_bounds);

    const i64 group_size = p.out_channels * columns;
    if (p.workspace) store(p, mma, p.workspace + (i64(split) * groups + group) * group_size, p.order, first_m, first_n);
    else store(p, mma, p.weight_grad + group * group_size, ChannelsLast{p.order.taps, p.order.channels}, first_m, first_n);
  }

  template <class Stored, class StoredOrder>
  static DEVICE void store(const Params& p, const BlockMma& mma, Stored* matrix, StoredOrder order, int first_m, int first_n) {
    const int columns = order.taps * order.channels;
    mma.for_each_pair([&](int m, int n, Vector<Compute<T>, 2> pair) {
      m += first_m, n += first_n;
      if (m >= p.out_channels || n >= columns) return;
      Stored* row = matrix + m * columns;
      if constexpr (same_type<StoredOrder, ChannelsLast> && INPUT_VECTOR > 1) {
        store_vector(row + n, convert<Stored>(pair));
      } else {
        UNROLLED for (int i = 0; i < 2; ++i) {
          int tap = n + i;
          const int channel = p.in_channels.divmod(tap);
          if (tap < order.taps) row[order.column(tap, channel)] = convert<Stored>(pair[i]);
        }
      }
    });
  }
};
}  // namespace conv::implicit_gemm
