"""The transforms as functions, which draw no random numbers."""

from minidl.namespaces import missing_names
from minidl.vision.transforms.color import (
    adjust_brightness,
    adjust_contrast,
    adjust_hue,
    adjust_saturation,
    erase,
    normalize,
    rgb_to_grayscale,
)
from minidl.vision.transforms.geometry import (
    InterpolationMode,
    center_crop,
    crop,
    hflip,
    pad,
    resize,
    resized_crop,
    rotate,
    vflip,
)
from minidl.vision.transforms.images import convert_image_dtype, pil_to_tensor, to_pil_image, to_tensor

__all__ = [
    "InterpolationMode", "adjust_brightness", "adjust_contrast", "adjust_hue", "adjust_saturation", "center_crop",
    "convert_image_dtype", "crop", "erase", "hflip", "normalize", "pad", "pil_to_tensor", "resize", "resized_crop",
    "rgb_to_grayscale", "rotate", "to_pil_image", "to_tensor", "vflip",
]  # fmt: skip

__getattr__ = missing_names(globals())
