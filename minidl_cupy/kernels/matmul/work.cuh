// What the matrix products share: how a batch of them is cut into work tiles, and what follows a split of K.
#pragma once
#include <kernels/kit/scheduler.cuh>
#include <kernels/kit/split_k.cuh>

namespace matmul {

constexpr int BATCH_AXES = 3;  // as many as a tensor map has to spare

template <class T> struct StridedMatrices {
  const T* data;
  i64 batch_strides[BATCH_AXES];
  int pitch;
};

struct Work {
  BandedGrid grid;
  KSplits k_splits;
  FastDivmod batch_sizes[BATCH_AXES];  // the innermost first

  // The result is a dense stack of matrices, and a workspace has such a stack for each split.
  DEVICE int result_matrix(const TileGrid::WorkTile& tile) const { return tile.split * grid.batches.value + tile.batch; }

  DEVICE void locate_matrix(int (&at)[BATCH_AXES], int batch) const {
    UNROLLED for (int axis = 0; axis < BATCH_AXES; ++axis) at[axis] = batch_sizes[axis].divmod(batch);
  }
  template <class T> DEVICE const T* matrix_of(const StridedMatrices<T>& matrices, int batch) const {
    const T* data = matrices.data;
    int at[BATCH_AXES];
    locate_matrix(at, batch);
    UNROLLED for (int axis = 0; axis < BATCH_AXES; ++axis) data += at[axis] * matrices.batch_strides[axis];
    return data;
  }
};

// An Order for SplitKReduce that hands the totals to an epilogue, which must gather no statistics.
template <class Epilogue> struct ThroughEpilogue {
  FastDivmod columns;
  Epilogue epilogue;

  DEVICE i64 source_of(i64 element) const { return element; }
};

template <class Epilogue, class T, int WIDTH>
DEVICE void store_total(const ThroughEpilogue<Epilogue>& order, T*, i64 element, const Vector<Compute<T>, WIDTH>& total) {
  const Epilogue& epilogue = order.epilogue;
  int row = element, column = order.columns.divmod(row);
  Vector<Compute<T>, WIDTH> biased = total;
  UNROLLED for (int i = 0; i < WIDTH; ++i)
    if (epilogue.has_bias()) biased[i] += epilogue.bias(column + i);
  typename Epilogue::template Fragment<WIDTH> fragment(epilogue, column);
  fragment.store(epilogue, row, convert<T>(biased), fragment.fetch(epilogue, row));
}
}  // namespace matmul
