"""Matrix products."""

import math

from minidl.core import dtypes
from minidl.core.dtypes import Number
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives import Matmul
from minidl.core.spec import broadcast_shapes
from minidl.core.switches import switches
from minidl.ops.arguments import require_rank
from minidl.ops.calling import operation
from minidl.ops.elementary import broadcast, reduced, reshaped, sliced
from minidl.tensor.autocast import autocast_operands
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply

__all__ = ["addmm", "addmv", "baddbmm", "bmm", "dot", "ger", "inner", "matmul", "mm", "mv", "outer"]

_INTEGER_CHUNK = 1 << 22  # products held at once


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    """The Matmul primitive is for floats, so integers multiply and sum, a few columns at a time."""
    depth, cells = left.shape[-1], math.prod(left.shape[:-1]) * right.shape[-1]
    step, axis = max(_INTEGER_CHUNK // max(cells, 1), 1), left.ndim - 1
    total = left.new_zeros((*left.shape[:-1], right.shape[-1]))
    for start in range(0, depth, step):
        count = min(step, depth - start)
        terms = sliced(left, axis, start, count).unsqueeze(-1) * sliced(right, axis - 1, start, count).unsqueeze(-3)
        total = total + reduced("sum", terms, (axis,)).squeeze(axis)
    return total


def _stacked_product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype.kind == "integer":
        return _integer_product(left, right)
    return apply(Matmul(switches.matmul_precision), left, right)[0]


def product(left: Tensor, right: Tensor, name: str = "matmul") -> Tensor:
    """`matmul` without autocast."""
    first, second = left._spec.shape, tuple(right.shape)
    if not first or not second or first[-1] != second[-2 if len(second) > 1 else 0]:
        raise ShapeError(
            f"{name}: shapes cannot be multiplied, got {first} and {second}; need [..., K] and [..., K, N]"
        )
    if left.dtype is not right.dtype or left.dtype is dtypes.bool_:
        raise DTypeError(
            f"{name}: operands must have the same number dtype, got {left.dtype.name} and {right.dtype.name}"
        )
    if len(second) <= 2:  # one tall product, so that the gradient of `right` needs no sum over a batch
        rows = reshaped(left, (math.prod(first[:-1]), first[-1]))
        columns = right if len(second) == 2 else reshaped(right, (second[0], 1))
        return reshaped(_stacked_product(rows, columns), first[:-1] + second[1:])
    batch = broadcast_shapes(name, first[:-2], second[:-2])
    rows = broadcast(left, batch + (1, *first)[-2:])
    return reshaped(_stacked_product(rows, broadcast(right, batch + second[-2:])), batch + first[-2:-1] + second[-1:])


def _of_ranks(name: str, left: Tensor, right: Tensor, ranks: tuple[int, int]) -> Tensor:
    if (left.ndim, right.ndim) != ranks or left.shape[:-2] != right.shape[:-2]:
        raise ShapeError(
            f"{name}: takes tensors of {ranks[0]} and {ranks[1]} dimensions, with no broadcasting, "
            f"got shapes {tuple(left.shape)} and {tuple(right.shape)}"
        )
    left, right = autocast_operands(left, right)
    return product(left, right, name)


@operation
def matmul(input: Tensor, other: Tensor) -> Tensor:
    return product(*autocast_operands(input, other))


@operation
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_ranks("mm", input, mat2, (2, 2))


@operation
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_ranks("bmm", input, mat2, (3, 3))


@operation
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _of_ranks("mv", input, vec, (2, 1))


@operation
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    for vector in (input, tensor):
        require_rank("dot", vector, 1, 1)
    return product(input, tensor, "dot")


@operation
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not input.ndim or not other.ndim:
        return input * other
    columns = reshaped(other, (math.prod(other.shape[:-1]), other.shape[-1])).mT
    return reshaped(matmul(input, columns), (*input.shape[:-1], *other.shape[:-1]))


@operation
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    for vector in (input, vec2):
        require_rank("outer", vector, 1, 1)
    return input.unsqueeze(1) * vec2


def _added(name: str, input: Tensor, result: Tensor, beta: Number, alpha: Number) -> Tensor:
    (input,) = autocast_operands(input)
    if input.dtype is not result.dtype:
        raise DTypeError(f"{name}: operands must have the same dtype, got {input.dtype.name} and {result.dtype.name}")
    if broadcast_shapes(name, tuple(input.shape), tuple(result.shape)) != result.shape:
        raise ShapeError(f"{name}: input {tuple(input.shape)} must broadcast to the product's {tuple(result.shape)}")
    if input.dtype.kind != "float":
        alpha, beta = int(alpha), int(beta)
    result = result if alpha == 1 else result * alpha
    if beta == 0:  # NaN in the input must not reach the result
        return result + input.where(input.new_zeros((), dtype=dtypes.bool_), 0)
    return result.add(input, alpha=beta)


@operation
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added("addmm", input, _of_ranks("addmm", mat1, mat2, (2, 2)), beta, alpha)


@operation
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added("addmv", input, _of_ranks("addmv", mat, vec, (2, 1)), beta, alpha)


@operation
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added("baddbmm", input, _of_ranks("baddbmm", batch1, batch2, (3, 3)), beta, alpha)


ger = outer
