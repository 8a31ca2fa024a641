// The forward pass and the input gradient, for any geometry, as one grouped GEMM in one launch.
//
//   GEMM view   M = the cells of a phase, N = a group's result channels, K = the phase's taps x source channels.
//   Tile        Cores::ROWS x Cores::COLUMNS. The grid runs over channel tiles, groups, phases and cell tiles, in that
//               order, so blocks that read the same pixels run together. A dead phase has K = 0 and stores zeros.
//   Pipeline    main_loop.cuh. The rounded tile then passes through shared memory, to leave in whole vectors.
//   Bound by    the issue rate of mma.sync on wide layers, and by L2 on narrow ones, since each tap loads again.
#pragma once
#include <kernels/matmul/multistage.cuh>
#include <kernels/conv/implicit_gemm/matrices.cuh>
#include <kernels/kit/epilogue.cuh>

template <class Cores, bool INPUT_GRAD, int RANK, int SOURCE_VECTOR, int RESULT_VECTOR, class Epilogue> struct GatherGemm {
  using T = typename Cores::T;
  static constexpr int THREADS = Cores::THREADS, MIN_BLOCKS = 1, ROWS = Cores::ROWS, COLUMNS = Cores::COLUMNS;

  struct Params {
    const T *source, *filter;
    WalkAxis axes[RANK];
    Divisor source_channels;  // of one group, as are the result's
    int result_channels, cells, filter_taps, in_bounds;
    Divisor channel_tiles, groups, phases;
    Epilogue epilogue;
  };

  static DEVICE void run(const Params& p) {
    int index = blockIdx.x;
    const int first_channel = p.channel_tiles.peel(index) * COLUMNS, group = p.groups.peel(index), slot = index;
    const int phase_index = p.phases.peel(index), first_cell = index * ROWS, source_channels = p.source_channels.value;
    const Phase<RANK> phase = INPUT_GRAD ? Phase<RANK>(p.axes, phase_index) : Phase<RANK>(p.axes);

    using Patches = PatchMatrix<T, RANK>;
    const Patches patches{p.source + group * source_channels, p.groups.value * source_channels, p.source_channels, p.axes, phase};
    const Operand<Cores, Patches, ROWS, false, SOURCE_VECTOR> left(patches, first_cell, p.cells);
    const T* filter = p.filter + group * p.result_channels * p.filter_taps * source_channels;
    const int terms = phase.tap_count * source_channels;
    Cores cores;
    if constexpr (INPUT_GRAD) {
      using Filter = PhaseFilterMatrix<T, RANK>;
      const Filter matrix{filter, p.result_channels, p.filter_taps, p.source_channels, p.axes, phase};
      accumulate(cores, left, Operand<Cores, Filter, COLUMNS, true, RESULT_VECTOR>(matrix, first_channel, p.result_channels), 0, terms, p.in_bounds);
    } else {
      using Filter = DenseMatrix<T>;
      accumulate(cores, left, Operand<Cores, Filter, COLUMNS, false, SOURCE_VECTOR>({filter, terms}, first_channel, p.result_channels), 0, terms, p.in_bounds);
    }
    store(p, cores, phase, first_cell, group * p.result_channels + first_channel, p.result_channels - first_channel, slot);
  }

  // `channels` counts the group's channels from the tile's first on.
  static DEVICE void store(const Params& p, const Cores& cores, const Phase<RANK>& phase, int first_cell, int first_channel, int channels, int slot) {
    using Staged = Tile<T, ROWS, COLUMNS>;
    char* const staged = shared_memory();
    int* const pixels = reinterpret_cast<int*>(staged + Staged::BYTES);
    __syncthreads();
    for (int row = threadIdx.x; row < ROWS; row += THREADS) {
      const int cell = first_cell + row;
      pixels[row] = cell >= p.cells ? -1 : INPUT_GRAD ? phase.result_pixel(p.axes, cell) : cell;
    }
    const auto stage_sums = [&](auto bias_of) {
      cores.for_each_pair([&](int row, int column, Vector<Compute<T>, 2> sums) {
        store_vector(Staged::at(staged, row, column), convert<T>(Vector<Compute<T>, 2>{bias_of(sums[0], column), bias_of(sums[1], column + 1)}));
      });
    };
    if (p.epilogue.has_bias()) stage_sums([&](auto sum, int column) { return sum + p.epilogue.bias(first_channel + min(column, channels - 1)); });
    else stage_sums([](auto sum, int) { return sum; });
    __syncthreads();

    constexpr int ACROSS = COLUMNS / RESULT_VECTOR, ROW_STEP = THREADS / ACROSS, BATCH = ROWS / ROW_STEP < 4 ? ROWS / ROW_STEP : 4;
    const int channel = threadIdx.x % ACROSS * RESULT_VECTOR;
    const bool valid = channel < channels;
    typename Epilogue::template Column<RESULT_VECTOR> column(p.epilogue, first_channel + (valid ? channel : 0));
#pragma unroll 1
    for (int row = threadIdx.x / ACROSS; valid && row < ROWS; row += BATCH * ROW_STEP) {
      store_pixels<BATCH>(p.epilogue, column, [&](int i) { return pixels[row + i * ROW_STEP]; },
                          [&](int i) { return load_vector<RESULT_VECTOR>(Staged::at(staged, row + i * ROW_STEP, channel)); });
    }
    if constexpr (Epilogue::GATHERS_STATISTICS) __syncthreads();
    publish_statistics<ACROSS, THREADS>(p.epilogue, column, valid, slot, threadIdx.x, staged, 0);
  }
};
