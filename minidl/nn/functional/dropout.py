"""Zeroing random elements, or random channels."""

from collections.abc import Callable

from minidl import ops
from minidl.core import dtypes
from minidl.core.errors import ShapeError
from minidl.core.spec import Shape
from minidl.nn.functional.arguments import family, require_float
from minidl.ops.calling import checks_tensors
from minidl.ops.generator import Generator
from minidl.tensor import Tensor
from minidl.tracing import composite


def require_probability(p: float) -> None:
    if p is None or not 0 <= p <= 1:
        raise ValueError(f"dropout: the probability p must be between 0 and 1, got {p}")


def dropped(input: Tensor, mask_shape: Shape, p: float, generator: Generator | None = None) -> tuple[Tensor, Tensor]:
    """The result, and the mask of what is kept."""
    require_float("dropout", input)
    kept = ops.rand(mask_shape, generator=generator, dtype=dtypes.float32, device=input.device) >= p
    return input * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@composite
def _masked(input: Tensor, mask_shape: Shape, p: float) -> Tensor:
    return dropped(input, mask_shape, p)[0]


def _drop(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    require_probability(p)
    if not training or p == 0:
        return input
    output = _masked(input, mask_shape, p)
    return input.copy_(output) if inplace else output


@checks_tensors
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability p, and divides the others by 1 - p."""
    return _drop(input, tuple(input.shape), p, training, inplace)


def _channel_dropout(rank: int) -> Callable[..., Tensor]:
    @checks_tensors
    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Zeroes each channel of each sample with probability p, and divides the others by 1 - p."""
        if input.ndim < 2:
            raise ShapeError(f"dropout{rank}d: input needs 2 or more axes, got shape {tuple(input.shape)}")
        leading = 2 if rank == 2 or input.ndim == rank + 2 else 1  # PyTorch reads every 2-D input as batched
        return _drop(input, (*input.shape[:leading], *(1,) * (input.ndim - leading)), p, training, inplace)

    return dropout


dropout1d, dropout2d, dropout3d = family("dropout", _channel_dropout)
