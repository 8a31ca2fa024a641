"""A matrix product on its operands as they lie. One is copied only if no kernel can read it, or if that is quicker."""

from itertools import product
from typing import Any

from minidl.core.primitives import Broadcast, Matmul, Permute, Precision, Reshape, Slice
from minidl_cupy.compiler.codegen.domain import merge_axes
from minidl_cupy.compiler.layout import VECTOR_BYTES, Array, dense_layout, row_major, view_layout
from minidl_cupy.compiler.lowering.tasks import Builder
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Pointer, round_up
from minidl_cupy.kernels.matmul.dispatch import least_cost
from minidl_cupy.kernels.matmul.problem import WORK, MatmulProblem, Matrix
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import MAX_COUNT

_A, _B = Pointer("a"), Pointer("b")

# Here both operands have the axes (batch..., M or N, K).


def _is_transposed(array: Array) -> bool | None:
    """None if neither axis is contiguous, or if its rows lie too far apart."""
    (size, k), strides = array.shape[-2:], array.layout.strides[-2:]
    if max(map(abs, strides)) > MAX_COUNT:
        return None
    if strides[1] == 1 or not array.layout.spec.size:
        return False
    return True if strides[0] == 1 else False if k == 1 else True if size == 1 else None


def _folded(a: Array, b: Array) -> list[Array]:
    """Batch axes that B does not vary along become more rows of A, as far as A's strides allow."""
    while len(a.shape) > 2 and not b.layout.strides[-3] and a.layout.spec.size and b.layout.spec.size:
        *outer, count, m, k = a.shape
        taller = Reshape((*outer, count * m, k))
        if view_layout(taller, a.layout) is None or _is_transposed(a.view(taller)) is None:
            break
        first = Slice((0,) * len(b.shape), (1,) * len(b.shape), (*outer, 1, *b.shape[-2:]))
        a, b = a.view(taller), b.view(first).view(Reshape((*outer, *b.shape[-2:])))
    return [a, b]


def _problem(precision: Precision, arrays: list[Array], padded: tuple[bool, ...]) -> MatmulProblem:
    arrays = _folded(*arrays)
    (*batch, m, k), n = arrays[0].shape, arrays[1].shape[-2]
    dims = merge_axes(tuple(batch), row_major(len(batch)), [x.layout.strides for x in arrays if k])

    def matrix(pointer: Pointer, array: Array, is_padded: bool) -> Matrix:
        transposed, strides = bool(_is_transposed(array)), array.layout.strides
        outer, inner = (-1, -2) if transposed else (-2, -1)
        pitch = strides[outer] if array.shape[outer] > 1 else round_up(array.shape[inner], VECTOR_BYTES)
        batch_strides = tuple(strides[dim.axis] for dim in dims)
        return Matrix(pointer, transposed, pitch, batch_strides, array.layout.misalignment, is_padded)

    a, b = map(matrix, (_A, _B), arrays, padded)
    return MatmulProblem(m, n, k, a, b, arrays[0].dtype, precision, tuple(dim.size for dim in dims))


def _padded(array: Array, transposed: bool, builder: Builder | None = None) -> Array:
    """A copy whose rows are filled up to whole vectors with zeros. With no builder, only its layout is worked out."""
    rank, inner = len(array.shape), -2 if transposed else -1
    batch = [size if stride else 1 for size, stride in zip(array.shape[:-2], array.layout.strides, strict=False)]
    shape, zeros, ones = (*batch, *array.shape[-2:]), (0,) * rank, (1,) * rank
    whole, start = list(shape), list(zeros)
    whole[inner], start[inner] = round_up(shape[inner], VECTOR_BYTES // array.dtype.itemsize), shape[inner]
    spec = array.layout.spec._replace(shape=tuple(whole))
    order = (*range(rank - 2), rank - 1, rank - 2) if transposed else row_major(rank)
    copy = builder.new_array(spec, order) if builder else Array(Pointer(None), dense_layout(spec, order))
    region = Slice(zeros, ones, shape)
    if builder:
        margin = Slice(tuple(start), ones, tuple(size - skipped for size, skipped in zip(whole, start, strict=True)))
        builder.run([builder.copy_job(array.view(region), copy.view(region)), builder.fill_job(copy.view(margin), 0)])
    return copy.view(region).view(Broadcast(array.shape))


def _pass_cost(gpu: DeviceProperties, nbytes: int, launches: int = 1, lone_elements: int = 0) -> Cost:
    """Of reading and writing so many bytes in kernels of their own, which move some elements one at a time."""
    cost = CostModel("matmul_pass", gpu)
    return cost(launch=launches, memory=cost.streaming(2 * nbytes), element=lone_elements / gpu.sm_count)


def _copies(gpu: DeviceProperties, precision: Precision, arrays: list[Array]) -> tuple[bool | None, ...]:
    """For each operand: None to leave it, or else whether its copy is transposed."""
    problem, majors = _problem(precision, arrays, (False, False)), list(map(_is_transposed, arrays))
    choices: list[list[bool | None]] = [
        [False] if major is None else [None] if matrix.alignment(problem.dtype) == VECTOR_BYTES else [None, major]
        for major, matrix in zip(majors, (problem.a, problem.b), strict=True)
    ]
    # A K-major copy of A also serves to fold a batch, and for the one pair of majors that Hopper's TF32 does not take.
    is_tf32 = problem.dtype.itemsize == 4 and problem.allows_tensor_cores
    if problem.b.batch_strides[:1] == (0,) or (is_tf32 and majors == [True, False]):
        choices[0].append(False)

    def cost(copies: tuple[bool | None, ...]) -> float:
        laid_out = [x if major is None else _padded(x, major) for x, major in zip(arrays, copies, strict=True)]
        changed = _problem(precision, laid_out, tuple(major is not None for major in copies))
        sizes = [x.layout.extent[1] for x, major in zip(laid_out, copies, strict=True) if major is not None]
        passes = sum(_pass_cost(gpu, size, 2, size // problem.dtype.itemsize).cycles for size in sizes)
        return least_cost(changed, gpu, changed.plain_epilogue).cycles + passes

    options = list(product(*choices))
    return (None, None) if problem.is_empty else min(options, key=cost) if options[1:] else options[0]


def place_matmul(
    builder: Builder, matmul: Matmul, left: Array, right: Array
) -> tuple[MatmulProblem, dict[Any, Pointer]]:
    """The problem, and where the operands that it names are."""
    *batch, row, column = range(len(left.shape))
    arrays = [left, right.view(Permute((*batch, column, row)))]
    if len(_problem(matmul.precision, arrays, (False, False)).batch) > WORK.BATCH_AXES:
        arrays = [
            builder.dense(x, (*batch, column, row) if _is_transposed(x) else (*batch, row, column)) for x in arrays
        ]
    copies = _copies(builder.gpu, matmul.precision, arrays)
    arrays = [x if major is None else _padded(x, major, builder) for x, major in zip(arrays, copies, strict=True)]
    problem = _problem(matmul.precision, arrays, tuple(major is not None for major in copies))
    return problem, {_A.buffer: arrays[0].pointer, _B.buffer: arrays[1].pointer}


def fusing_pays(problem: MatmulProblem, gpu: DeviceProperties, operations: int, sums: bool) -> bool:
    """Whether an epilogue of this much work is quicker than a second pass over the result."""
    plain = problem.plain_epilogue
    apart = least_cost(problem, gpu, plain) + _pass_cost(gpu, problem.size * problem.dtype.itemsize)
    fused = least_cost(problem, gpu, plain._replace(gathers_statistics=sums, operations=operations))
    return fused.cycles < apart.cycles
