"""Lengths of vectors, distances between them, and the losses that learn a distance."""

from minidl import ops
from minidl.core.dtypes import promote_types
from minidl.core.errors import ShapeError
from minidl.nn.functional.arguments import Sizes, loss_dtype, reduction_of
from minidl.nn.functional.loss import reduce_losses
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import widened
from minidl.tensor import Tensor
from minidl.tracing import composite

_SMALLEST_SQUARE = 1e-12  # as in PyTorch: it keeps the cosine of a zero vector finite


@checks_tensors
@composite
def normalize(input: Tensor, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12) -> Tensor:
    """input / max(its p-norm along `dim`, eps)."""
    wide = widened(input)
    return (wide / wide.norm(p, dim, keepdim=True).clamp(min=eps)).to(input.dtype)


@checks_tensors
@composite
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim=keepdim)


def _require_one_rank(name: str, *tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise ShapeError(f"{name}: the tensors must have one rank, got shapes {[tensor.shape for tensor in tensors]}")


@checks_tensors
@composite
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far the negative falls short of being `margin` further from the anchor than the positive is."""
    _require_one_rank("triplet_margin_loss", anchor, positive, negative)
    if margin <= 0:
        raise ValueError(f"triplet_margin_loss: margin must be positive, got {margin}")
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = ops.minimum(far, pairwise_distance(positive, negative, p, eps))
    losses = (margin + near - far).clamp(min=0)
    return reduce_losses("triplet_margin_loss", losses, reduction_of(size_average, reduce, reduction))


@checks_tensors
@composite
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far input1 falls short of leading input2 by `margin`, or where the target is -1, of trailing it."""
    _require_one_rank("margin_ranking_loss", input1, input2, target)
    losses = (margin - target * (input1 - input2)).clamp(min=0)
    return reduce_losses("margin_ranking_loss", losses, reduction_of(size_average, reduce, reduction))


@checks_tensors
@composite
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """1 - the cosine of a pair whose target is 1, and how far the cosine exceeds `margin` where it is -1."""
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        shapes = [given.shape for given in (input1, input2, target)]
        raise ShapeError(f"cosine_embedding_loss: takes [N, D], [N, D] and [N], where N may be absent, got {shapes}")
    first, second = widened(input1), widened(input2)
    squares = [vectors.square().sum(-1) + _SMALLEST_SQUARE for vectors in (first, second)]
    cosine = (first * second).sum(-1) / (squares[0] * squares[1]).sqrt()
    losses = ops.where(target == 1, 1 - cosine, ops.where(target == -1, (cosine - margin).clamp(min=0), 0))
    loss = reduce_losses("cosine_embedding_loss", losses, reduction_of(size_average, reduce, reduction))
    return loss.to(promote_types(loss_dtype(input1), input2.dtype))
