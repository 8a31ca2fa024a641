"""Augmentation of a whole batch on its own device, with a separate draw for each sample. It can be compiled."""

from collections.abc import Sequence

from minidl import ops
from minidl.core.errors import ShapeError
from minidl.core.geometry import per_axis
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import along, gathered, iota
from minidl.tensor import Tensor


def _one_each(images: Tensor) -> tuple[int, ...]:
    """The shape of one number for each sample."""
    return (len(images),) + (1,) * (images.ndim - 1)


def _check_batch(name: str, images: Tensor) -> None:
    if images.ndim < 3:
        raise ShapeError(f"{name}: takes a batch [N, C, *spatial], got shape {tuple(images.shape)}")


@checks_tensors
def random_flip(images: Tensor, p: float = 0.5, dim: int = -1, *, generator: ops.Generator | None = None) -> Tensor:
    """Mirrors each sample of [N, C, *spatial] along `dim`, with probability `p`."""
    _check_batch("random_flip", images)
    if not 0 <= p <= 1:
        raise ValueError(f"random_flip: p must be from 0 to 1, got {p}")
    if not 0 < abs(dim) < images.ndim:
        raise IndexError(f"random_flip: dim must be an axis of {tuple(images.shape)} after the batch's, got {dim}")
    draws = ops.rand(_one_each(images), generator=generator, device=images._backend)
    return ops.where(draws < p, ops.flip(images, (dim,)), images)


@checks_tensors
def random_crop(
    images: Tensor,
    size: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    fill: float = 0,
    *,
    generator: ops.Generator | None = None,
) -> Tensor:
    """Pads [N, C, *spatial] with `fill` on both sides, and cuts a window of `size` from each sample at a random place.

    `size` and `padding` are one integer, or one for each spatial axis. The default size is the images' own.
    """
    _check_batch("random_crop", images)
    rank, spatial, backend = images.ndim, tuple(images.shape[2:]), images._backend
    sizes = spatial if size is None else per_axis("random_crop", "size", size, len(spatial))
    paddings = per_axis("random_crop", "padding", padding, len(spatial))
    axes = list(zip(spatial, sizes, paddings, strict=True))
    if not all(pad >= 0 and old > 0 and 0 < new <= old + 2 * pad for old, new, pad in axes):
        raise ShapeError(f"random_crop: size {sizes} must fit in {spatial} with padding {paddings} (0 or more) a side")
    for axis, (old, new, pad) in enumerate(axes, 2):
        starts = ops.randint(-pad, old + pad - new + 1, _one_each(images), generator=generator, device=backend)
        wanted = starts + along(iota(new, backend), axis, rank)
        inside = wanted.clamp(0, old - 1)
        images = gathered(images, axis, inside)
        if pad:
            images = images.masked_fill(wanted != inside, fill)
    return images
