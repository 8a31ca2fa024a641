"""Resizing, cropping, padding and flipping, of PIL images and of tensors [..., H, W]; and rotation of PIL images."""

import math
from collections.abc import Sequence
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.geometry import per_axis
from minidl.nn import functional as F
from minidl.nn.functional.arguments import Sizes, require_choice
from minidl.tensor import Tensor
from minidl.vision.transforms.images import Image, image_size, require_pillow

Fill = float | Sequence[float] | None


class InterpolationMode(Enum):
    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


def _mode(interpolation: Any) -> InterpolationMode:
    """Pillow's own constants serve too."""
    if isinstance(interpolation, int):
        return InterpolationMode[Image.Resampling(interpolation).name]
    return InterpolationMode(interpolation)


def _filter(interpolation: Any) -> Image.Resampling:
    return Image.Resampling[_mode(interpolation).name.removesuffix("_EXACT")]


def _color(img: Image.Image, fill: Fill) -> Any:
    bands, kind = len(img.getbands()), float if img.mode == "F" else int
    values = tuple(fill) if isinstance(fill, Sequence) else (fill or 0,)
    if len(values) not in (1, bands):
        raise ValueError(f"fill takes one number, or one for each of the image's {bands} channels, got {fill}")
    return kind(values[0]) if bands == 1 else tuple(map(kind, values * (bands // len(values))))


def _new_size(height: int, width: int, size: Sizes, max_size: int | None) -> tuple[int, ...]:
    wanted = per_axis("resize", "size", size, 2)
    if isinstance(size, Sequence) and len(size) == 2:
        if max_size is not None:
            raise ValueError(f"resize: with max_size, size is the shorter side alone, got {size}")
        return wanted
    short, long = wanted[0], int(wanted[0] * max(height, width) / min(height, width))
    if max_size is not None and max_size <= short:
        raise ValueError(f"resize: max_size must be more than size={size}, got {max_size}")
    if max_size is not None and long > max_size:
        short, long = int(max_size * short / long), max_size
    return (long, short) if width <= height else (short, long)


def resize(
    img: Any,
    size: Sizes,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """`size` is (height, width), or the shorter side. Pillow always antialiases."""
    old = image_size("resize", img)
    height, width = _new_size(*old, size, max_size)
    if (height, width) == old:
        return img
    if not isinstance(img, Tensor):
        return img.resize((width, height), _filter(interpolation))
    mode = _mode(interpolation).value
    planes = img.reshape(1, math.prod(img.shape[:-2]), *old)
    planes = planes if img.is_floating_point() else planes.float()
    result = F.interpolate(planes, (height, width), mode=mode, antialias=bool(antialias) and "nearest" not in mode)
    if not img.is_floating_point() and "nearest" not in mode:
        result = result.clamp(ops.iinfo(img.dtype).min, ops.iinfo(img.dtype).max).round()
    return result.to(img.dtype).reshape(*img.shape[:-2], height, width)


def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """What lies outside the image is black."""
    rows, columns = image_size("crop", img)
    if not isinstance(img, Tensor):
        return img.crop((left, top, left + width, top + height))
    sides = [max(side, 0) for side in (-left, left + width - columns, -top, top + height - rows)]
    top, left = max(top, 0), max(left, 0)
    return (F.pad(img, sides) if any(sides) else img)[..., top : top + height, left : left + width]


def center_crop(img: Any, output_size: Sizes) -> Any:
    sizes = per_axis("center_crop", "output_size", output_size, 2)
    spare = (old - new for old, new in zip(image_size("center_crop", img), sizes, strict=True))
    top, left = (round(extra / 2) if extra > 0 else int(extra / 2) for extra in spare)
    return crop(img, top, left, *sizes)


def resized_crop(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Sizes,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Any:
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def pad(img: Any, padding: Sizes, fill: Fill = 0, padding_mode: str = "constant") -> Any:
    """`padding` is one number, (left and right, top and bottom), or (left, top, right, bottom). Negative ones crop."""
    require_choice("pad", "padding_mode", padding_mode, ("constant", "edge", "reflect", "symmetric"))
    sides = tuple(padding) if isinstance(padding, Sequence) else (padding,)
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"pad: padding takes 1, 2 or 4 numbers, got {padding}")
    (left, top, right, bottom), (height, width) = sides * (4 // len(sides)), image_size("pad", img)
    if padding_mode == "constant" and isinstance(img, Tensor):
        if not isinstance(fill, Real | None):
            raise TypeError(f"pad: a tensor takes one number as its fill, got {fill}")
        return F.pad(img, (left, right, top, bottom), value=fill or 0)
    if padding_mode == "constant":
        result = img.crop((-left, -top, width + right, height + bottom))  # a crop keeps the palette
        result.paste(_color(img, fill), (0, 0, *result.size))
        result.paste(img, (left, top))
        return result
    rows, columns = (
        np.pad(np.arange(max(-before, 0), size + min(after, 0)), (max(before, 0), max(after, 0)), padding_mode)  # type: ignore[call-overload]
        for size, before, after in ((height, top, bottom), (width, left, right))
    )
    if isinstance(img, Tensor):
        return img[..., rows, :][..., columns]
    result, pixels = img.crop((0, 0, len(columns), len(rows))), np.asarray(img)[rows][:, columns]
    result.frombytes((np.packbits(pixels, 1) if img.mode == "1" else pixels).tobytes())
    return result


def hflip(img: Any) -> Any:
    image_size("hflip", img)
    return img.flip(-1) if isinstance(img, Tensor) else img.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def vflip(img: Any) -> Any:
    image_size("vflip", img)
    return img.flip(-2) if isinstance(img, Tensor) else img.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def rotate(
    img: Any,
    angle: float,
    interpolation: Any = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = None,
) -> Any:
    """Anticlockwise, in degrees."""
    require_pillow("rotate", img)
    return img.rotate(angle, _filter(interpolation), expand, center, fillcolor=_color(img, fill))
