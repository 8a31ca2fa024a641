// Copies dense matrices into their transposes, such as NCHW images into NHWC. Bound by memory.
//
// A block takes one square tile through shared memory, so that it reads and writes whole cache lines.
#pragma once
#include <compiler/codegen/sweeps.cuh>

// LOAD and STORE are the elements in one access. They divide the rows of the source and those of the target.
template <class T, int LOAD, int STORE> struct Transposing {
  // An odd number of words in a row spreads a column over the banks.
  static constexpr int TILE = 64, PITCH = TILE + (sizeof(T) + 3) / sizeof(T);
  static constexpr int SHARED_BYTES = TILE * PITCH * sizeof(T);

  struct Params {
    const T* source;
    T* target;
    int rows, columns;  // of the source
    FastDivmod row_tiles, column_tiles;
  };

  static DEVICE void run(const Params& p, int block) {
    const int first_column = p.column_tiles.divmod(block) * TILE, first_row = p.row_tiles.divmod(block) * TILE;
    const int rows = p.rows - first_row, columns = p.columns - first_column;
    const i64 matrix = i64(block) * p.rows * p.columns;
    T* tile = reinterpret_cast<T*>(shared_memory());
    {
      constexpr int ACROSS = TILE / LOAD, DOWN = SWEEP_THREADS / ACROSS, STEPS = TILE / DOWN;
      const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * LOAD;
      const T* source = p.source + matrix + i64(first_row + row) * p.columns + first_column + column;
      Vector<T, LOAD> values[STEPS] = {};
      UNROLLED for (int step = 0; step < STEPS; ++step)
        if (row + step * DOWN < rows && column < columns) values[step] = load_vector<LOAD>(source + i64(step * DOWN) * p.columns);
      UNROLLED for (int step = 0; step < STEPS; ++step)
        UNROLLED for (int i = 0; i < LOAD; ++i) tile[(row + step * DOWN) * PITCH + column + i] = values[step][i];
    }
    __syncthreads();
    constexpr int ACROSS = TILE / STORE, DOWN = SWEEP_THREADS / ACROSS;
    const int row = threadIdx.x % ACROSS * STORE;
    UNROLLED for (int step = 0; step < TILE / DOWN; ++step) {
      const int column = threadIdx.x / ACROSS + step * DOWN;
      if (row >= rows || column >= columns) break;
      Vector<T, STORE> values;
      UNROLLED for (int i = 0; i < STORE; ++i) values[i] = tile[(row + i) * PITCH + column];
      store_vector(p.target + matrix + i64(first_column + column) * p.rows + first_row + row, values);
    }
  }
};
