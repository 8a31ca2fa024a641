// The weight gradient, for any geometry, with its long sum split across blocks.
//
//   GEMM view   M = a group's output channels, N = taps x input channels, K = batch x output positions.
//   Tile        Cores::ROWS x Cores::COLUMNS, over one split of K. A split with no terms stores zeros.
//   Pipeline    main_loop.cuh, with both operands transposed. split_sum.cuh then adds the partials; a sum that the
//               plan leaves whole is rounded and stored here.
//   Bound by    the issue rate of mma.sync, which also pays for resolving each pixel of the im2col matrix.
#pragma once
#include <kernels/matmul/multistage.cuh>
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/conv/split_k.cuh>

template <class Cores, int RANK, int INPUT_VECTOR, int OUTPUT_VECTOR, class Order> struct WeightGradGemm {
  using T = typename Cores::T;
  static constexpr int THREADS = Cores::THREADS, MIN_BLOCKS = 1, ROWS = Cores::ROWS, COLUMNS = Cores::COLUMNS;

  struct Params {
    const T *input, *output_grad;
    Compute<T>* partials;  // or null, to write `weight_grad`
    T* weight_grad;
    WalkAxis axes[RANK];
    Divisor in_channels;  // of one group, as are the output's
    int out_channels, pixels, pixels_per_split, in_bounds;
    Divisor column_tiles, row_tiles, groups;
    Order order;
  };

  static DEVICE void run(const Params& p) {
    int index = blockIdx.x;
    const int first_column = p.column_tiles.peel(index) * COLUMNS, first_row = p.row_tiles.peel(index) * ROWS;
    const int group = p.groups.peel(index), split = index, groups = p.groups.value, columns = p.order.taps * p.in_channels.value;
    const int begin = min(i64(split) * p.pixels_per_split, i64(p.pixels)), end = begin + min(p.pixels_per_split, p.pixels - begin);
    const Phase<RANK> phase(p.axes);

    using Patches = PatchMatrix<T, RANK>;
    const Patches patches{p.input + group * p.in_channels.value, groups * p.in_channels.value, p.in_channels, p.axes, phase};
    const DenseMatrix<T> gradients{p.output_grad + group * p.out_channels, groups * p.out_channels};
    Cores cores;
    accumulate(cores, Operand<Cores, DenseMatrix<T>, ROWS, true, OUTPUT_VECTOR>(gradients, first_row, p.out_channels),
               Operand<Cores, Patches, COLUMNS, true, INPUT_VECTOR>(patches, first_column, columns), begin, end, p.in_bounds);

    const i64 group_size = p.out_channels * columns;
    if (p.partials) store(p, cores, p.partials + (i64(split) * groups + group) * group_size, p.order, first_row, first_column);
    else store(p, cores, p.weight_grad + group * group_size, ChannelsLast{p.order.taps, p.order.channels}, first_row, first_column);
  }

  template <class Stored, class StoredOrder>
  static DEVICE void store(const Params& p, const Cores& cores, Stored* matrix, StoredOrder order, int first_row, int first_column) {
    const int columns = order.taps * order.channels;
    cores.for_each_pair([&](int row, int column, Vector<Compute<T>, 2> sums) {
      row += first_row, column += first_column;
      if (row >= p.out_channels || column >= columns) return;
      Stored* line = matrix + row * columns;
      if constexpr (same_type<StoredOrder, ChannelsLast> && INPUT_VECTOR > 1) {
        store_vector(line + column, convert<Stored>(sums));
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          int tap = column + i;
          const int channel = p.in_channels.peel(tap);
          if (tap < order.taps) line[order.column(tap, channel)] = convert<Stored>(sums[i]);
        }
      }
    });
  }
};
