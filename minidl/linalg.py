"""The norms of `torch.linalg` that need no decomposition."""

import math
from collections.abc import Sequence

from minidl import ops
from minidl.core.dtypes import DType
from minidl.namespaces import missing_names
from minidl.ops.arguments import Dims, axes_of, require_rank
from minidl.ops.calling import operation
from minidl.tensor import Tensor

__all__ = ["cross", "matmul", "matrix_norm", "norm", "vector_norm"]

matmul = ops.matmul


@operation
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return ops.cross(input, other, dim)


@operation
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return ops.norm(x, float(ord), dim, keepdim, dtype)


@operation
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    require_rank("matrix_norm", input, 2)
    if len(dim) != 2:
        raise RuntimeError(f"matrix_norm: dim must name two axes, got {dim}")
    rows, columns = axes_of("matrix_norm", dim, input.ndim)
    if ord == "fro":
        return ops.norm(input, 2, dim, keepdim, dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotImplementedError(f"matrix_norm: ord may be 'fro', 1, -1, inf or -inf, got {ord!r}")
    summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
    result = (ops.amax if ord > 0 else ops.amin)(ops.norm(input, 1, summed, True, dtype), compared, True)
    return result if keepdim else result.squeeze(rows, columns)


@operation
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm along one axis, or a matrix norm over two. With neither `ord` nor `dim`, of all elements."""
    if ord is None and dim is None:
        return vector_norm(input, keepdim=keepdim, dtype=dtype)
    axes = axes_of("norm", range(input.ndim) if dim is None else dim, input.ndim)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(input, 2 if ord is None else ord, axes, keepdim, dtype=dtype)
    return matrix_norm(input, "fro" if ord is None else ord, axes, keepdim, dtype=dtype)


__getattr__ = missing_names(globals())
