"""Interpolation, as a map for each axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.geometry import per_axis
from minidl.core.spec import Shape
from minidl.nn.functional.adaptive_pooling import area_means
from minidl.nn.functional.arguments import Sizes
from minidl.nn.functional.resampling import MOST_READS, AxisMap, Taps, resample, resample_bytes
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import in_format_of
from minidl.ops.joining import repeated
from minidl.tensor import Tensor
from minidl.tracing import composite

Factors = float | Sequence[float]

NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in its cell an output looks from
FILTERED = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}  # the spatial axes of each
SMALL_IMAGE = 128  # height plus width of the output


def _nearest_taps(inputs: int, outputs: int, factor: float | None, offset: float) -> Taps:
    step = np.float32(1 / factor if factor else inputs / outputs)  # PyTorch's rounding decides the ties
    index = np.floor((np.arange(outputs, dtype=np.float32) + np.float32(offset)) * step).astype(np.int64)
    return np.minimum(index, inputs - 1)[None], np.ones((1, outputs))


def _repeated_taps(inputs: int, outputs: int) -> Taps:
    return np.arange(outputs)[None] // (outputs // inputs), np.ones((1, outputs))


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


def _filter(mode: str, antialias: bool) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
    """How many cells it reaches to each side, and the weight at a distance."""
    if mode == "bicubic":
        return 2, partial(_cubic, a=-0.5 if antialias else -0.75)
    return (3, _lanczos) if mode == "lanczos" else (1, _triangle)


def _filter_taps(inputs: int, outputs: int, factor: float | None, mode: str, corners: bool, antialias: bool) -> Taps:
    if inputs == outputs and (antialias or mode != "bicubic"):
        return _nearest_taps(inputs, outputs, None, 0)
    radius, weight_at = _filter(mode, antialias)
    step = (inputs - 1) / max(outputs - 1, 1) * (outputs > 1) if corners else 1 / factor if factor else inputs / outputs
    cell = np.arange(outputs)
    centre = cell * step if corners and not antialias else (cell + 0.5) * step - 0.5
    width = max(step, 1) if antialias else 1
    reach = radius * width
    index = np.floor(centre - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    weight = weight_at(np.abs(index - centre) / width)
    if antialias:  # taps beyond the edge are dropped; otherwise they read the edge
        weight *= (index >= 0) & (index < inputs)
        weight /= weight.sum(0)
    return np.clip(index, 0, inputs - 1), weight


def _target(old: Sequence[int], size: Any, scale_factor: Any, recompute: bool | None) -> tuple[Any, Any]:
    """The output size, and for each axis the factor that places its cells, or None to use the ratio of sizes."""
    rank = len(old)
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate: give either size or scale_factor, got {size} and {scale_factor}")
    given = scale_factor if size is None else size
    if isinstance(given, Sequence) and len(given) != rank:
        raise ShapeError(f"interpolate: {given} must have one value for each spatial axis of {tuple(old)}")
    if size is not None:
        if recompute:
            raise ValueError("interpolate: recompute_scale_factor needs a scale_factor, not a size")
        return per_axis("interpolate", "size", size, rank), (None,) * rank
    factors = tuple(map(float, given if isinstance(given, Sequence) else (given,) * rank))
    if not all(0 < factor < math.inf for factor in factors):
        raise ShapeError(f"interpolate: scale_factor must be positive and finite, got {scale_factor}")
    sizes = tuple(math.floor(length * factor) for length, factor in zip(old, factors, strict=True))
    return sizes, (None,) * rank if recompute else factors


def _check_mode(input: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    rank = input.ndim - 2
    modes = [*NEAREST, "area", *(name for name, axes in FILTERED.items() if axes == rank)]
    if not 1 <= rank <= 3:
        raise NotImplementedError(f"interpolate: input must have 3, 4 or 5 axes, got shape {tuple(input.shape)}")
    if mode not in modes:
        raise NotImplementedError(f"interpolate: input {tuple(input.shape)} takes a mode of {modes}, got {mode!r}")
    if align_corners is not None and mode not in FILTERED:
        raise ValueError(f"interpolate: align_corners goes with the modes {list(FILTERED)}, got {mode!r}")
    if antialias and FILTERED.get(mode) != 2:
        raise ValueError(f"interpolate: antialias goes with the modes 'bilinear', 'bicubic', 'lanczos', got {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(
            f"interpolate: 'lanczos' needs antialias=True and no align_corners, got {antialias} and {align_corners}"
        )
    takes_bytes = FILTERED.get(mode) == 2
    if not (mode in NEAREST or input.dtype.is_floating_point or (takes_bytes and input.dtype is dtypes.uint8)):
        allowed = "float or uint8" if takes_bytes else "float"
        raise DTypeError(f"interpolate: mode {mode!r} takes a {allowed} tensor, got {input.dtype.name}")


def _goes_by_sizes(input: Tensor, sizes: Sequence[int]) -> bool:
    """Whether 'nearest' disregards the factor of an axis whose size stays or doubles.

    One of PyTorch's two CPU kernels does, and it runs on small images and on channels-last ones with many channels.
    """
    if len(sizes) == 2 and sum(sizes) <= SMALL_IMAGE:
        return True
    return len(sizes) > 1 and input.shape[1] > 3 and input.movedim(1, -1).is_contiguous()


@composite
def _enlarged(input: Tensor, sizes: Shape) -> Tensor:
    counts = [new // old for old, new in zip(input.shape[2:], sizes, strict=True)]
    return repeated(input, [1, 1, *counts], each_element=True)


def _resized(input: Tensor, sizes: Shape, factors: Any, mode: str, align_corners: bool, antialias: bool) -> Tensor:
    axes = list(zip(input.shape[2:], sizes, factors, strict=True))
    if mode == "area":
        return area_means(input, sizes)
    if math.prod(input.shape[2:]) == 1:  # as after a global pool
        return _enlarged(input, sizes)
    if mode in FILTERED:
        if input.dtype is dtypes.uint8:  # for which PyTorch skips an axis whose size stays
            axes = [(old, new, None if old == new else factor) for old, new, factor in axes]
        settings = (mode, align_corners, antialias)
        maps = {
            at: AxisMap(_filter_taps, old, new, (factor, *settings)) for at, (old, new, factor) in enumerate(axes, 2)
        }
        return (resample_bytes if input.dtype is dtypes.uint8 else resample)(input, maps)
    disputed = any(new in (old, 2 * old) and factor not in (None, new // old) for old, new, factor in axes)
    if mode == "nearest" and disputed and _goes_by_sizes(input, sizes):
        axes = [(old, new, None if new in (old, 2 * old) else factor) for old, new, factor in axes]
    if all(new % old == 0 and factor in (None, new // old) for old, new, factor in axes):
        maps = {at: AxisMap(_repeated_taps, old, new) for at, (old, new, _) in enumerate(axes, 2) if new != old}
        if input.requires_grad and maps and math.prod(new // old for old, new, _ in axes) <= MOST_READS:
            return resample(input, maps, partial(_enlarged, sizes=sizes))
        return _enlarged(input, sizes)
    maps = {at: AxisMap(_nearest_taps, old, new, (by, NEAREST[mode])) for at, (old, new, by) in enumerate(axes, 2)}
    return resample(input, maps)


@checks_tensors
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the spatial axes of [N, C, *spatial], to `size` or by `scale_factor`."""
    _check_mode(input, mode, align_corners, antialias)
    sizes, factors = _target(input.shape[2:], size, scale_factor, recompute_scale_factor)
    if min(*sizes, *input.shape[2:]) < 1:
        raise ShapeError(f"interpolate: sizes must be 1 or more, got input {tuple(input.shape)} and output {sizes}")
    return in_format_of(_resized(input, sizes, factors, mode, bool(align_corners), antialias), input)


def upsample(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Sizes | None = None, scale_factor: Factors | None = None) -> Tensor:
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Sizes | None = None, scale_factor: Factors | None = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
