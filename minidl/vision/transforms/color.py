"""Changes of pixel values: normalization and erasing of tensors, and the colours of PIL images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core.errors import DTypeError, ShapeError
from minidl.nn.functional.arguments import require_choice
from minidl.ops import as_tensor
from minidl.tensor import Tensor
from minidl.vision.extra import needs_extra
from minidl.vision.transforms.images import Image, require_channels, require_pillow

with needs_extra():
    from PIL import ImageEnhance

PerChannel = float | Sequence[float] | Tensor


def normalize(tensor: Tensor, mean: PerChannel, std: PerChannel, inplace: bool = False) -> Tensor:
    """(tensor - mean) / std, with one number, or one for each channel."""
    require_channels("normalize", tensor)
    if not tensor.is_floating_point():
        raise DTypeError(f"normalize: takes a float tensor, got {tensor.dtype.name}; use ConvertImageDtype first")
    if not np.all(std.tolist() if isinstance(std, Tensor) else std):
        raise ValueError(f"normalize: std must not be 0, got {std}")
    shift, scale = (as_tensor(given, dtype=tensor.dtype, device=tensor.device) for given in (mean, std))
    shift, scale = (given.reshape(-1, 1, 1) if given.ndim < 2 else given for given in (shift, scale))
    if any(given.ndim == 3 and len(given) not in (1, tensor.shape[-3]) for given in (shift, scale)):
        raise ShapeError(
            f"normalize: an image of shape {tuple(tensor.shape)} needs {tensor.shape[-3]} numbers in mean and std, "
            f"got {mean} and {std}"
        )
    return tensor.sub_(shift).div_(scale) if inplace else (tensor - shift) / scale


def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Tensor | float, inplace: bool = False) -> Tensor:
    """Sets the `h` rows from `i` and the `w` columns from `j` to `v`."""
    require_channels("erase", img)
    result = img if inplace else img.clone()
    result[..., i : i + h, j : j + w] = v
    return result


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    require_choice("rgb_to_grayscale", "num_output_channels", num_output_channels, (1, 3))
    if not isinstance(img, Tensor):
        require_pillow("rgb_to_grayscale", img)
        return img.convert("L").convert("RGB" if num_output_channels == 3 else "L")
    if img.ndim < 3 or img.shape[-3] not in (1, 3):
        raise ShapeError(f"rgb_to_grayscale: takes [..., 1 or 3, H, W], got shape {tuple(img.shape)}")
    if img.shape[-3] == 3:
        red, green, blue = img.split(1, -3)
        img = (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)
    return img.expand(*img.shape[:-3], num_output_channels, -1, -1).clone()


def _enhanced(name: str, enhancer: Any, img: Any, factor: float) -> Image.Image:
    require_pillow(name, img)
    return enhancer(img).enhance(factor)


def adjust_brightness(img: Any, brightness_factor: float) -> Image.Image:
    return _enhanced("adjust_brightness", ImageEnhance.Brightness, img, brightness_factor)


def adjust_contrast(img: Any, contrast_factor: float) -> Image.Image:
    return _enhanced("adjust_contrast", ImageEnhance.Contrast, img, contrast_factor)


def adjust_saturation(img: Any, saturation_factor: float) -> Image.Image:
    return _enhanced("adjust_saturation", ImageEnhance.Color, img, saturation_factor)


def adjust_hue(img: Any, hue_factor: float) -> Image.Image:
    """Turns the colour wheel by that part of a whole turn."""
    require_pillow("adjust_hue", img)
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"adjust_hue: hue_factor must be from -0.5 to 0.5, got {hue_factor}")
    if img.mode in ("1", "L", "I", "F"):
        return img
    hue, *others = img.convert("HSV").split()
    turned = hue.point(lambda level: (level + int(hue_factor * 255)) % 256)
    return Image.merge("HSV", (turned, *others)).convert(img.mode)
