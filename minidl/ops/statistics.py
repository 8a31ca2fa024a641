"""Variances, norms and distances."""

import math
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType, compute_dtype
from minidl.core.errors import ShapeError
from minidl.core.primitives import Reduce
from minidl.ops.arguments import Dims, as_dtype, axis_of, require_float, require_rank, tensor_list
from minidl.ops.calling import operation
from minidl.ops.elementary import autocast_widens, cast, pointwise, reduced, row_major, without
from minidl.ops.products import product
from minidl.ops.promotion import promoted
from minidl.ops.reductions import Reduction
from minidl.ops.views import atleast_2d, broadcast_tensors
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tracing.composites.composite import composite

__all__ = [
    "cdist", "corrcoef", "cosine_similarity", "cov", "dist", "norm", "renorm", "std", "std_mean", "trapezoid", "trapz",
    "var", "var_mean",
]  # fmt: skip


def _root(total: Tensor, order: float = 2) -> Tensor:
    """`total ** (1 / order)`, with the subgradient 0 at 0 in place of an infinite slope."""
    zero = total == 0
    return (total.masked_fill(zero, 1) ** (1 / order)).masked_fill(zero, 0 if order > 0 else math.inf)


@composite
def _moments(input: Tensor, dim: Dims, keepdim: bool, correction: float, root: bool) -> tuple[Tensor, Tensor]:
    reduction = Reduction("std" if root else "var", input, dim, keepdim)
    mean, variance = apply(Reduce("moments", reduction.axes, compute_dtype(input.dtype)), reduction.source)
    if correction:
        freedom = reduction.count - correction
        variance = variance * (reduction.count / freedom if freedom > 0 else math.inf)
    spread = _root(variance) if root else variance
    return cast(reduction.finish(spread), input.dtype), cast(reduction.finish(mean), input.dtype)


def _spread(name: str, root: bool, with_mean: bool) -> Any:
    def function(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        require_float(name, input.dtype)
        if isinstance(dim, bool):  # var(x, False)
            dim, unbiased = None, dim
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        elif unbiased is not None:
            raise TypeError(f"{name}: give unbiased or correction, not both")
        results = _moments(input, dim, keepdim, correction, root)
        return results if with_mean else results[0]

    function.__name__ = function.__qualname__ = name
    return operation(function)


var = _spread("var", root=False, with_mean=False)
std = _spread("std", root=True, with_mean=False)
var_mean = _spread("var_mean", root=False, with_mean=True)
std_mean = _spread("std_mean", root=True, with_mean=True)


@composite
def _norm(input: Tensor, order: float, dim: Dims, keepdim: bool, dtype: DType) -> Tensor:
    reduction = Reduction("norm", cast(input, compute_dtype(dtype)), dim, keepdim)
    source, axes = reduction.source, reduction.axes
    if order == 2:
        result = _root(reduced("sum", source * source, axes))
    elif order == 1:
        result = reduced("sum", source.abs(), axes)
    elif order == 0:
        result = reduced("sum", (source.sign() + source.isnan()).abs(), axes)
    elif math.isinf(order):
        result = reduced("max" if order > 0 else "min", source.abs(), axes)
    else:
        zero = source == 0
        powers = (source.masked_fill(zero, 1).abs() ** order).masked_fill(zero, 0 if order > 0 else math.inf)
        result = _root(reduced("sum", powers, axes), order)
    return cast(reduction.finish(result), dtype)


@operation
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    """The vector norm of order `p`, over all of `dim` at once."""
    if p == "nuc":
        raise NotImplementedError("norm: the nuclear norm is not supported; p may be a number or 'fro'")
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm: p must be a number or 'fro', got {p!r}")
    require_float("norm", input.dtype)
    dtype = as_dtype("norm", dtype or (dtypes.float32 if autocast_widens(input) else input.dtype))
    require_float("norm", dtype)
    return _norm(input, 2 if p is None or p == "fro" else float(p), dim, keepdim, dtype)


@operation
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return norm(input - other, p)


@operation
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The distance from each row of `x1` to each row of `x2`."""
    modes = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
    if compute_mode not in modes:
        raise ValueError(f"cdist: compute_mode must be one of {modes}, got {compute_mode!r}")
    for rows in tensor_list("cdist", [x1, x2]):
        require_rank("cdist", rows, 2)
    if x1.shape[-1] != x2.shape[-1] or p < 0:
        raise ShapeError(f"cdist: needs rows of one length and p >= 0, got {x1.shape}, {x2.shape} and p={p}")
    many = max(x1.shape[-2], x2.shape[-2]) > 25  # where PyTorch trades accuracy for a matrix product
    if p != 2 or compute_mode == modes[2] or (compute_mode == modes[0] and not many):
        return norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    squares = x1.square().sum(-1, True) + x2.square().sum(-1).unsqueeze(-2) - 2 * product(x1, x2.mT)
    return _root(squares.clamp_min(0))


@composite
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    dtype = promoted(x1, x2)
    require_float("cosine_similarity", dtype)
    vectors = [cast(x, compute_dtype(dtype)) for x in broadcast_tensors(x1, x2)]
    first, second = (x / norm(x, 2, dim, True).clamp_min(eps) for x in vectors)
    return cast((first * second).sum(dim), dtype)


@operation
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors that lie along `dim`."""
    return _cosine_similarity(x1, x2, dim, eps)


@operation
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scales down each slice along `dim` whose norm exceeds `maxnorm`."""
    require_rank("renorm", input, 2)
    if p <= 0 or maxnorm < 0:
        raise RuntimeError(f"renorm: needs p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    norms = norm(input, p, without(range(input.ndim), [axis_of("renorm", dim, input.ndim)]), True)
    return row_major(pointwise("mul", input.dtype, input, (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1)))


@operation
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of the rows. `fweights` counts each column, and `aweights` says how much it matters."""
    require_rank("cov", input, 0, 2)
    rows = atleast_2d(input) / 1
    for given in (fweights, aweights):
        if given is not None and (given.numel() != rows.shape[1] or given.ndim > 1 or (given < 0).any()):
            raise ShapeError(f"cov: weights must be {rows.shape[1]} numbers that are not negative, got {given}")
    importance = 1 if aweights is None else aweights
    weights = cast(rows.new_ones(rows.shape[1]) * (1 if fweights is None else fweights) * importance, rows.dtype)
    total = weights.sum()
    freedom = total - correction * cast((weights * importance).sum(), rows.dtype) / total
    centred = rows - (rows * weights).sum(1, True) / total
    return (product(centred * weights, centred.mT) / freedom.clamp_min(0)).squeeze()


@operation
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviation = covariance.diagonal().sqrt()
    return (covariance / deviation[:, None] / deviation).clamp(-1, 1)


@operation
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The area under `y`, sampled at `x` or every `dx`."""
    require_rank("trapezoid", y, 1)
    heights = y.movedim(dim, -1)
    widths = dx if x is None else (x if x.ndim == 1 else x.expand_as(y).movedim(dim, -1)).diff()
    return ((heights[..., 1:] + heights[..., :-1]) * widths).sum(-1) / 2


trapz = trapezoid
