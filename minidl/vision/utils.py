"""Many images as one picture."""

from collections.abc import Sequence
from typing import Any

from minidl import ops
from minidl.core import dtypes
from minidl.core.errors import ShapeError, type_name
from minidl.namespaces import missing_names
from minidl.nn import functional as F
from minidl.tensor import Tensor
from minidl.vision.extra import needs_extra

__all__ = ["make_grid", "save_image"]


def _stretched(images: Tensor, value_range: Sequence[float] | None, each: bool) -> Tensor:
    if value_range is not None:
        low, high = value_range
        return (images.clamp(low, high) - low) / max(high - low, 1e-5)
    axes = (1, 2, 3) if each else (0, 1, 2, 3)
    least = images.amin(axes, keepdim=True)
    return (images - least) / (images.amax(axes, keepdim=True) - least).clamp(min=1e-5)


def make_grid(
    tensor: Tensor | list[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Lays images [N, C, H, W] out in rows of `nrow`, as one [C, H', W']. Grey ones get three channels.

    `normalize` stretches `value_range` to (0, 1); by default that is the range of all the images, or of each.
    """
    images = ops.stack(tensor) if isinstance(tensor, list) else tensor
    if not isinstance(images, Tensor):
        raise TypeError(f"make_grid: takes a tensor or a list of tensors, got {type_name(tensor)}")
    if not 2 <= images.ndim <= 4 or not images.numel() or nrow < 1:
        raise ShapeError(
            f"make_grid: takes images [N, C, H, W] and nrow >= 1, got {tuple(images.shape)} and nrow={nrow}"
        )
    images = images.detach()[(None,) * (4 - images.ndim)]
    if images.shape[1] == 1:
        images = images.repeat(1, 3, 1, 1)
    if normalize:
        images = _stretched(images, value_range, scale_each)
    if len(images) == 1:
        return images[0]
    columns = min(nrow, len(images))
    tiles = F.pad(images, (padding, 0, padding, 0, 0, 0, 0, -len(images) % columns), value=pad_value)
    sheet = tiles.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    return F.pad(sheet, (0, padding, 0, padding), value=pad_value).contiguous()


def save_image(tensor: Tensor | list[Tensor], fp: Any, format: str | None = None, **options: Any) -> None:
    """Saves `make_grid(tensor, **options)` to a path or a binary file, with 0 as black and 1 as white."""
    with needs_extra():
        from PIL import Image
    grid = make_grid(tensor, **options)
    levels = (grid.to(ops.promote_types(grid.dtype, dtypes.float32)) * 255 + 0.5).clamp(0, 255)
    Image.fromarray(levels.permute(1, 2, 0).to("cpu", dtypes.uint8).numpy()).save(fp, format)


__getattr__ = missing_names(globals())
