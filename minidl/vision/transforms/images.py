"""The two kinds of image, Pillow's and a tensor [..., C, H, W], and conversions between them."""

from typing import Any

import numpy as np

from minidl import ops
from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.errors import DTypeError, ShapeError, type_name
from minidl.tensor import Tensor, from_host, get_default_dtype
from minidl.vision.extra import needs_extra

with needs_extra():
    from PIL import Image

_PIXEL_TYPES = {"I": np.int32, "I;16": np.int16, "F": np.float32}  # torchvision takes 16 bits as signed
_GREY_MODES = {np.dtype(kind): mode for mode, kind in {**_PIXEL_TYPES, "L": np.uint8}.items()}
_COLOR_MODES = {2: ("LA",), 3: ("RGB", "YCbCr", "HSV"), 4: ("RGBA", "CMYK", "RGBX")}


def image_size(name: str, img: Any) -> tuple[int, int]:
    """Height and width. It refuses what is no image."""
    if isinstance(img, Image.Image):
        return img.height, img.width
    if not isinstance(img, Tensor):
        raise TypeError(f"{name}: takes a PIL image or a tensor, got {type_name(img)}")
    if img.ndim < 2:
        raise ShapeError(f"{name}: an image is [..., H, W], got shape {tuple(img.shape)}")
    return img.shape[-2], img.shape[-1]


def require_pillow(name: str, img: Any) -> None:
    if not isinstance(img, Image.Image):
        raise TypeError(f"{name}: takes a PIL image, got {type_name(img)}; put it before ToTensor")


def require_channels(name: str, img: Any) -> None:
    if not isinstance(img, Tensor):
        raise TypeError(f"{name}: takes a tensor, got {type_name(img)}; put it after ToTensor")
    if img.ndim < 3:
        raise ShapeError(f"{name}: an image is [..., C, H, W], got shape {tuple(img.shape)}")


def _channels_first(name: str, pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim not in (2, 3):
        raise ShapeError(f"{name}: an array must be [H, W] or [H, W, C], got shape {pixels.shape}")
    return np.array(np.atleast_3d(pixels).transpose(2, 0, 1), order="C")


def to_tensor(pic: Any) -> Tensor:
    """A PIL image, or an array [H, W, C], as [C, H, W] on the current backend. Bytes become floats from 0 to 1."""
    if isinstance(pic, Image.Image):
        pic = np.asarray(pic.convert("L") if pic.mode == "1" else pic).astype(_PIXEL_TYPES.get(pic.mode, np.uint8))
    elif not isinstance(pic, np.ndarray):
        raise TypeError(f"to_tensor: takes a PIL image or a NumPy array, got {type_name(pic)}")
    pixels = _channels_first("to_tensor", pic)
    if pixels.dtype == np.uint8:
        dtype = get_default_dtype().numpy
        pixels = (pixels.astype(dtype) / 255).astype(dtype, copy=False)
    return from_host(pixels, private=True)


def pil_to_tensor(pic: Any) -> Tensor:
    """As [C, H, W], with the values unchanged. 16-bit pixels come as int32, since minidl has no uint16."""
    require_pillow("pil_to_tensor", pic)
    pixels = np.asarray(pic)
    if pixels.dtype == np.bool_:
        pixels = pixels.view(np.uint8) != 0  # Pillow's true is 255
    return from_host(
        _channels_first("pil_to_tensor", pixels.astype(np.int32) if "16" in pic.mode else pixels), private=True
    )


def to_pil_image(pic: Any, mode: str | None = None) -> Image.Image:
    """From a tensor [C, H, W] or an array [H, W, C]. Floats from 0 to 1 become bytes, unless the mode is "F"."""
    if isinstance(pic, Tensor):
        pic = (pic.permute(1, 2, 0) if pic.ndim == 3 else pic).detach().cpu()
        pic = (pic.float() if pic.dtype is dtypes.bfloat16 else pic).numpy()
    elif not isinstance(pic, np.ndarray):
        raise TypeError(f"to_pil_image: takes a tensor or a NumPy array, got {type_name(pic)}")
    if pic.ndim not in (2, 3) or not 1 <= np.atleast_3d(pic).shape[2] <= 4:
        raise ShapeError(f"to_pil_image: takes one image of 1 to 4 channels, got [H, W, C] = {pic.shape}")
    if pic.dtype.kind == "f" and mode != "F":
        pic = (pic * 255).astype(np.uint8)
    height, width, channels = np.atleast_3d(pic).shape
    if pic.dtype not in (_GREY_MODES if channels == 1 else [np.uint8]):
        raise DTypeError(f"to_pil_image: Pillow has no mode for {channels} channels of {pic.dtype}")
    modes = _COLOR_MODES.get(channels) or (_GREY_MODES[pic.dtype],)
    if mode not in (None, *modes):
        raise ValueError(f"to_pil_image: {channels} channels of {pic.dtype} take a mode in {modes}, got {mode!r}")
    return Image.frombytes(mode or modes[0], (width, height), pic.tobytes())


def convert_image_dtype(image: Tensor, dtype: DType = dtypes.float32) -> Tensor:
    """Keeps the brightness: white is 1 in a float, and the largest value in an integer."""
    if not isinstance(image, Tensor):
        raise TypeError(f"convert_image_dtype: takes a tensor, got {type_name(image)}")
    if image.dtype is dtype or (image.is_floating_point() and dtype.is_floating_point):
        return image.to(dtype)
    if dtype.is_floating_point:
        return image.to(dtype) / ops.iinfo(image.dtype).max
    levels = ops.iinfo(dtype).max + 1
    if image.is_floating_point():
        if levels * ops.finfo(image.dtype).eps > 1:
            raise DTypeError(f"convert_image_dtype: {image.dtype.name} is too coarse to become {dtype.name}")
        return (image * (levels - 1e-3)).to(dtype)
    own = ops.iinfo(image.dtype).max + 1
    return (image // (own // levels)).to(dtype) if own > levels else image.to(dtype) * (levels // own)
