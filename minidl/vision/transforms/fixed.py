"""Transforms that do the same to every image."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

import minidl.vision.transforms.functional as F
from minidl import nn
from minidl.core.dtypes import DType
from minidl.core.errors import type_name
from minidl.nn.functional.arguments import Sizes
from minidl.tensor import Tensor
from minidl.vision.transforms.color import PerChannel
from minidl.vision.transforms.geometry import Fill, InterpolationMode

Function = Callable[[Any], Any]
Kind = TypeVar("Kind", bound=type)


class Transform(nn.Module):
    """A module whose arguments are declared as fields."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        nn.Module.__init__(made)  # a dataclass's own __init__ calls no other
        return made

    def extra_repr(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in fields(self))  # type: ignore[arg-type]


@dataclass_transform(eq_default=False)
def transform(kind: Kind) -> Kind:
    return dataclass(eq=False, repr=False)(kind)  # type: ignore[return-value]


@transform
class Compose(Transform):
    transforms: Iterable[Function]

    def forward(self, img: Any) -> Any:
        for step in self.transforms:
            img = step(img)
        return img


@transform
class Lambda(Transform):
    lambd: Function

    def __post_init__(self) -> None:
        if not callable(self.lambd):
            raise TypeError(f"Lambda: lambd must be callable, got {type_name(self.lambd)}")

    def forward(self, img: Any) -> Any:
        return self.lambd(img)


@transform
class ToTensor(Transform):
    def forward(self, pic: Any) -> Tensor:
        return F.to_tensor(pic)


@transform
class PILToTensor(Transform):
    def forward(self, pic: Any) -> Tensor:
        return F.pil_to_tensor(pic)


@transform
class ToPILImage(Transform):
    mode: str | None = None

    def forward(self, pic: Any) -> Any:
        return F.to_pil_image(pic, self.mode)


@transform
class ConvertImageDtype(Transform):
    dtype: DType

    def forward(self, image: Tensor) -> Tensor:
        return F.convert_image_dtype(image, self.dtype)


@transform
class Normalize(Transform):
    mean: PerChannel
    std: PerChannel
    inplace: bool = False

    def forward(self, tensor: Tensor) -> Tensor:
        return F.normalize(tensor, self.mean, self.std, self.inplace)


@transform
class Resize(Transform):
    size: Sizes
    interpolation: Any = InterpolationMode.BILINEAR
    max_size: int | None = None
    antialias: bool | None = True

    def forward(self, img: Any) -> Any:
        return F.resize(img, self.size, self.interpolation, self.max_size, self.antialias)


@transform
class CenterCrop(Transform):
    size: Sizes

    def forward(self, img: Any) -> Any:
        return F.center_crop(img, self.size)


@transform
class Pad(Transform):
    padding: Sizes
    fill: Fill = 0
    padding_mode: str = "constant"

    def forward(self, img: Any) -> Any:
        return F.pad(img, self.padding, self.fill, self.padding_mode)


@transform
class Grayscale(Transform):
    num_output_channels: int = 1

    def forward(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, self.num_output_channels)


@transform
class ImageClassification(Transform):
    """How pretrained weights expect a photo, or a tensor of photos."""

    crop_size: int
    resize_size: int
    mean: PerChannel
    std: PerChannel
    interpolation: Any

    def forward(self, img: Any) -> Tensor:
        img = F.center_crop(F.resize(img, self.resize_size, self.interpolation), self.crop_size)
        pixels = img if isinstance(img, Tensor) else F.pil_to_tensor(img)
        return F.normalize(F.convert_image_dtype(pixels), self.mean, self.std)
