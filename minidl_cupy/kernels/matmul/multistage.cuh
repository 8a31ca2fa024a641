// The pipeline that all three passes share: while the cores multiply one stage of shared memory, the loads of the
// next STAGES - 1 steps are in flight. One barrier a step both publishes a stage and frees the one before it.
#pragma once
#include <kernels/matmul/loader.cuh>

template <class Cores, class Matrix, int EXTENT, bool TRANSPOSED, int VECTOR>
struct Operand : Loader<Matrix, OperandTile<typename Cores::T, EXTENT, TRANSPOSED>, VECTOR, Cores::DIRECT, Cores::THREADS> {
  using Layout = OperandTile<typename Cores::T, EXTENT, TRANSPOSED>;
  DEVICE Operand(const Matrix& matrix, int first, int extent) : Operand::Loader(matrix, first, extent) {}
};

// Adds terms `begin` to `end - 1` of left x right to the cores' sums.
template <class Cores, class Left, class Right>
DEVICE void accumulate(Cores& cores, const Left& left, const Right& right, int begin, int end, bool in_bounds) {
  using LeftTile = typename Left::Layout;
  using RightTile = typename Right::Layout;
  constexpr int STAGES = Cores::STAGES, DEPTH = LeftTile::DEPTH, STAGE_BYTES = LeftTile::BYTES + RightTile::BYTES;
  char* const stages = shared_memory();
  int next_term = begin, filling = 0, reading = 0;
  const auto refill = [&](int operand) {
    if (operand == 0) {
      if (next_term < end) left.load(stages + filling, next_term, end, in_bounds);
      return;
    }
    if (next_term < end) right.load(stages + filling + LeftTile::BYTES, next_term, end, in_bounds);
    if constexpr (Cores::DIRECT) commit_copies();
    next_term += DEPTH, filling = filling == (STAGES - 1) * STAGE_BYTES ? 0 : filling + STAGE_BYTES;
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) refill(0), refill(1);
#pragma unroll 1
  for (int term = begin; term < end; term += DEPTH) {
    if constexpr (Cores::DIRECT) wait_for_copies<STAGES - 2>();
    __syncthreads();
    cores.template multiply<LeftTile, RightTile>(stages + reading, stages + reading + LeftTile::BYTES, refill);
    reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
  }
}
