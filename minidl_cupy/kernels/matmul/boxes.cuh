// How the Hopper kernel loads an operand by TMA: a K tile is a single box if it is K-major, and else one for each square.
#pragma once
#include <kernels/kit/tiles.cuh>
#include <kernels/matmul/work.cuh>

namespace matmul {

// TMA is slow to write zeros for what overhangs M or N, so there `last_map` has a smaller box. What that leaves in a stage
// reaches only results that are dropped.
struct BoxedOperand {
  TensorMap map, last_map;
  int end;                      // of what is loaded along M or N
  int batch_steps[BATCH_AXES];  // 1, or 0 where it is broadcast
  int multicast_rows;           // of each box, if a pair of blocks shares it
};

// One work tile's. A small tile's speed is the producer's, so all that K does not change is worked out here, and passes through
// a shuffle lest the compiler work it out again.
template <class T, int EXTENT, bool TRANSPOSED, bool PAIRED> struct Boxes {
  static constexpr int SQUARE = ROW_BYTES / sizeof(T), BOX = TRANSPOSED ? SQUARE : EXTENT;
  const BoxedOperand& operand;
  int first, length, batch[BATCH_AXES];
  const TensorMap* first_map;

  static DEVICE void prefetch(const BoxedOperand& operand) {
    if (operand.end >= BOX) prefetch_tensor_map(operand.map);
    if (operand.end % BOX) prefetch_tensor_map(operand.last_map);
  }

  DEVICE Boxes(const BoxedOperand& operand, int first, const int (&matrix)[BATCH_AXES])
      : operand(operand), first(first), length(shuffle(min(operand.end - first, EXTENT), 0)), first_map(shuffle(map_at(0), 0)) {
    UNROLLED for (int axis = 0; axis < BATCH_AXES; ++axis) batch[axis] = shuffle(matrix[axis] * operand.batch_steps[axis], 0);
  }
  DEVICE const TensorMap* map_at(int box) const { return box + BOX <= length ? &operand.map : &operand.last_map; }
  DEVICE int bytes() const { return length * ROW_BYTES; }

  DEVICE void load(u32 target, u32 barrier, int k) const {
    const int skipped = PAIRED ? blockIdx.x % 2 * operand.multicast_rows : 0;
    UNROLLED for (int box = 0; box < EXTENT; box += BOX) {
      const int at[] = {TRANSPOSED ? first + box : k, (TRANSPOSED ? k : first) + skipped, batch[0], batch[1], batch[2]};
      const u32 to = target + (box + skipped) * ROW_BYTES;
      if (PAIRED && operand.multicast_rows) tma_load_multicast(to, operand.map, barrier, at, 0b11);
      else if (PAIRED) tma_load(to, operand.map, barrier, at);
      else if (!box || box < length) tma_load(to, *(box ? map_at(box) : first_map), barrier, at);
    }
  }
};
}  // namespace matmul
