"""Lengths of vectors, and distances between them."""

from minidl import ops
from minidl.nn.functional.arguments import Sizes, reduction_of
from minidl.nn.functional.loss import reduced
from minidl.ops.elementary import widened
from minidl.tensor import Tensor
from minidl.tracing import composite


@composite
def normalize(input: Tensor, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12) -> Tensor:
    """input / max(its p-norm along `dim`, eps)."""
    wide = widened(input)
    return (wide / wide.norm(p, dim, keepdim=True).clamp(min=eps)).to(input.dtype)


@composite
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors that lie along `dim`."""
    first, second = (normalize(widened(vectors), 2, dim, eps) for vectors in ops.broadcast_tensors(x1, x2))
    return (first * second).sum(dim).to(ops.result_type(x1, x2))


@composite
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim=keepdim)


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
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = ops.minimum(far, pairwise_distance(positive, negative, p, eps))
    losses = (margin + near - far).clamp(min=0)
    return reduced("triplet_margin_loss", losses, reduction_of(size_average, reduce, reduction))
