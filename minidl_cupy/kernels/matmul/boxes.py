"""The Hopper kernel's operands, as boxes.cuh and realigner.cuh load them."""

from minidl_cupy.device.kernel import Fields, TensorMap, box_lengths, round_up
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix
from minidl_cupy.kernels.matmul.work import ROW_BYTES


def boxed_operand(problem: MatmulProblem, matrix: Matrix, size: int, extent: int, sharers: int, paired: bool) -> Fields:
    """With `size` of M or N, and `extent` of it in a tile. So many `sharers` load a part of each box."""
    tile_k = ROW_BYTES // problem.dtype.itemsize

    def map_of(length: int) -> TensorMap | bytes:
        k, length = (tile_k // sharers, length) if matrix.transposed else (tile_k, length // sharers)
        return problem.tensor_map(matrix, size, length, k, ROW_BYTES) if length else b""

    box, end = (tile_k, round_up(size, 16 // problem.dtype.itemsize)) if matrix.transposed else (extent, size)
    if paired or extent % box:  # a pair, and squares that begin anywhere, have whole boxes only
        end = round_up(size + 2 * extent, box)
    whole, last = map(map_of, box_lengths(end, box))
    rows = box // sharers * (sharers > 1)
    return Fields(map=whole, last_map=last, end=end, batch_steps=matrix.batch_steps, multicast_rows=rows)


def unaligned_operand(problem: MatmulProblem) -> Fields:
    """A."""
    rows, columns = (problem.k, problem.m) if problem.a.transposed else (problem.m, problem.k)
    return Fields(matrices=problem.a.params, rows=rows, columns=columns)
