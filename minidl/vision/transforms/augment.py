"""Random transforms. They draw from minidl's stream on the host, once for an image or for a whole batch of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import minidl.vision.transforms.functional as F
from minidl import ops
from minidl.core import dtypes
from minidl.core.geometry import per_axis
from minidl.nn.functional.arguments import Sizes
from minidl.tensor import Tensor
from minidl.vision.transforms.fixed import Function, Transform, transform
from minidl.vision.transforms.geometry import Fill, InterpolationMode
from minidl.vision.transforms.images import image_size, require_channels

Range = Sequence[float]
Box = tuple[int, int, int, int]  # top, left, height, width

_ATTEMPTS = 10


def _uniform(count: int) -> list[float]:
    return ops.rand(count, dtype=dtypes.float64, device="cpu").tolist()


def _between(bounds: Range, draw: float) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * draw


def _checked_range(name: str, label: str, bounds: Any, least: float = -math.inf, most: float = math.inf) -> Range:
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        raise ValueError(f"{name}: {label} must give a range (low, high) within [{least}, {most}], got {bounds}")
    return tuple(bounds)


def _random_box(height: int, width: int, scale: Range, ratio: Range, margin: int = 0) -> Box | None:
    """A box with that share of the area, and that width over height. None if a few attempts all stick out."""
    draws, logarithms = _uniform(2 * _ATTEMPTS + 2), [math.log(bound) for bound in ratio]
    for at in range(_ATTEMPTS):
        area, aspect = (
            height * width * _between(scale, draws[2 * at]),
            math.exp(_between(logarithms, draws[2 * at + 1])),
        )
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height - margin and 0 < columns <= width - margin:
            return int(draws[-2] * (height - rows + 1)), int(draws[-1] * (width - columns + 1)), rows, columns
    return None


class _Sometimes(Transform):
    p: float

    def __post_init__(self) -> None:
        if not 0 <= self.p <= 1:
            raise ValueError(f"{type(self).__name__}: the probability p must be between 0 and 1, got {self.p}")

    def _change(self, img: Any) -> Any:
        raise NotImplementedError

    def forward(self, img: Any) -> Any:
        return self._change(img) if _uniform(1)[0] < self.p else img


@transform
class RandomHorizontalFlip(_Sometimes):
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.hflip(img)


@transform
class RandomVerticalFlip(_Sometimes):
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.vflip(img)


@transform
class RandomGrayscale(_Sometimes):
    p: float = 0.1

    def _change(self, img: Any) -> Any:
        image_size("RandomGrayscale", img)
        return F.rgb_to_grayscale(img, img.shape[-3] if isinstance(img, Tensor) else len(img.getbands()))


@transform
class RandomApply(_Sometimes):
    transforms: Iterable[Function]
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        for step in self.transforms:
            img = step(img)
        return img


@transform
class RandomChoice(Transform):
    transforms: Sequence[Function]
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.p is not None and len(self.p) != len(self.transforms):
            raise ValueError(
                f"RandomChoice: p needs a weight for each of {len(self.transforms)} transforms, got {self.p}"
            )

    def forward(self, *args: Any) -> Any:
        ends = np.cumsum([1] * len(self.transforms) if self.p is None else self.p)
        return self.transforms[np.searchsorted(ends, _uniform(1)[0] * ends[-1], "right")](*args)


@transform
class RandomCrop(Transform):
    size: Sizes
    padding: Sizes | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    @staticmethod
    def get_params(img: Any, output_size: Sizes) -> Box:
        (height, width), (rows, columns) = image_size("RandomCrop", img), per_axis("RandomCrop", "size", output_size, 2)
        if rows > height or columns > width:
            raise ValueError(f"RandomCrop: size {output_size} exceeds the image's {height, width}; set pad_if_needed")
        down, right = _uniform(2)
        return int(down * (height - rows + 1)), int(right * (width - columns + 1)), rows, columns

    def forward(self, img: Any) -> Any:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        sizes = zip(per_axis("RandomCrop", "size", self.size, 2), image_size("RandomCrop", img), strict=True)
        lacking = [max(wanted - size, 0) for wanted, size in sizes]
        if self.pad_if_needed and any(lacking):
            img = F.pad(img, lacking[::-1], self.fill, self.padding_mode)
        return F.crop(img, *self.get_params(img, self.size))


@transform
class RandomResizedCrop(Transform):
    size: Sizes
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Any = InterpolationMode.BILINEAR
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self.size = per_axis("RandomResizedCrop", "size", self.size, 2)

    @staticmethod
    def get_params(img: Any, scale: Range, ratio: Range) -> Box:
        """If no drawn box fits, it is the largest central one of an allowed shape."""
        height, width = image_size("RandomResizedCrop", img)
        rows, columns = min(height, round(width / min(ratio))), min(width, round(height * max(ratio)))
        return _random_box(height, width, scale, ratio) or ((height - rows) // 2, (width - columns) // 2, rows, columns)

    def forward(self, img: Any) -> Any:
        box = self.get_params(img, self.scale, self.ratio)
        return F.resized_crop(img, *box, self.size, self.interpolation, self.antialias)


@transform
class RandomRotation(Transform):
    degrees: Any
    interpolation: Any = InterpolationMode.NEAREST
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        bounds = self.degrees if isinstance(self.degrees, Sequence) else (-self.degrees, self.degrees)
        self.degrees = _checked_range("RandomRotation", "degrees", bounds)

    @staticmethod
    def get_params(degrees: Range) -> float:
        return _between(degrees, _uniform(1)[0])

    def forward(self, img: Any) -> Any:
        return F.rotate(img, self.get_params(self.degrees), self.interpolation, self.expand, self.center, self.fill)


@transform
class ColorJitter(Transform):
    """Each argument is a range of factors, or how far they may be from no change. They apply in a random order."""

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    def __post_init__(self) -> None:
        for label in ("brightness", "contrast", "saturation", "hue"):
            given, (neutral, *limits) = getattr(self, label), (0, -0.5, 0.5) if label == "hue" else (1, 0, math.inf)
            if not isinstance(given, Sequence):
                given = (-given, given) if label == "hue" else (max(1 - given, 0), 1 + given)
            bounds = _checked_range("ColorJitter", label, given, *limits)
            setattr(self, label, None if bounds == (neutral, neutral) else bounds)

    def forward(self, img: Any) -> Any:
        ranges, draws = (self.brightness, self.contrast, self.saturation, self.hue), _uniform(8)
        changes = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
        for at in np.argsort(draws[4:]):
            if ranges[at] is not None:
                img = changes[at](img, _between(ranges[at], draws[at]))
        return img


@transform
class RandomErasing(_Sometimes):
    """`ratio` is height over width. `value` is a number, one for each channel, or "random" for normal noise."""

    p: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: Any = 0
    inplace: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _checked_range("RandomErasing", "scale", self.scale, 0, 1)
        if isinstance(self.value, str) and self.value != "random":
            raise ValueError(f"RandomErasing: value must be numbers or 'random', got {self.value!r}")

    def _change(self, img: Tensor) -> Tensor:
        require_channels("RandomErasing", img)
        box = _random_box(*image_size("RandomErasing", img), self.scale, [1 / bound for bound in self.ratio], margin=1)
        if box is None:
            return img
        if isinstance(self.value, str):
            fill = ops.randn(img.shape[-3], *box[2:], device=img.device)
        else:
            fill = ops.tensor(self.value, device=img.device).reshape(-1, 1, 1)
        return F.erase(img, *box, fill, self.inplace)
