"""The layer's sizes, operands for it, and what NumPy computes from them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from minidl.core.dtypes import bfloat16
from minidl.core.geometry import conv_geometry
from minidl_cupy.device.kernel import Fields, Pointer
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, Pass, Problem

CHANNELS, TAPS = 64, 9  # as in layer.cuh

# Operands are whole numbers up to this size, and float32 holds every sum of their products exactly. So the order of a
# sum does not matter, and a kernel's result must equal NumPy's, with no tolerance.
LARGEST = 3
MAX_PIXELS = 2**24 // LARGEST**2


@dataclass(frozen=True)
class Layer:
    batch: int
    height: int
    width: int

    def __post_init__(self) -> None:
        if min(self.batch, self.height, self.width) < 1 or self.pixels > MAX_PIXELS:
            raise ValueError(f"sizes must be 1 or more, and make at most {MAX_PIXELS} pixels, got {self}")

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width

    @property
    def images(self) -> Fields:
        """The `Images` of layer.cuh."""
        return Fields(width=self.width, height=self.height, pixels=self.pixels)

    def problem(self, conv_pass: Pass) -> Problem:
        """The same layer as the library describes it."""
        shapes = (self.batch, self.height, self.width, CHANNELS), (CHANNELS, 3, 3, CHANNELS)
        return Problem(conv_pass, conv_geometry("tutorial", *shapes, 1, 1, 1, 1, channels_last=True), bfloat16)


RESNET = Layer(batch=128, height=56, width=56)


@cache
def operand(layer: Layer, buffer: Pointer) -> np.ndarray:
    """x, w or, for OUTPUT, dy."""
    random = np.random.default_rng([INPUT, WEIGHT, OUTPUT].index(buffer))
    values = random.integers(-LARGEST, LARGEST, layer.problem("forward").shape_of(buffer), np.int8, endpoint=True)
    return values.astype(bfloat16.numpy)


def patches(image: np.ndarray) -> np.ndarray:
    """The im2col matrix of one image: a row for each pixel, and a column for each tap and channel."""
    padded = np.pad(image.astype(np.float32), ((1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, CHANNELS))
    return windows.reshape(-1, TAPS * CHANNELS)


def as_matrix(array: np.ndarray, columns: int) -> np.ndarray:
    return array.astype(np.float32).reshape(-1, columns)


@cache
def expected(layer: Layer, conv_pass: Pass) -> np.ndarray:
    """y, or else dw."""
    problem, x = layer.problem(conv_pass), operand(layer, INPUT)
    if conv_pass == "forward":
        w = as_matrix(operand(layer, WEIGHT), TAPS * CHANNELS)
        result = np.stack([patches(image) @ w.T for image in x])
    else:
        pairs = zip(operand(layer, OUTPUT), x, strict=True)
        result = sum(as_matrix(dy, CHANNELS).T @ patches(image) for dy, image in pairs)
    return result.astype(bfloat16.numpy).reshape(problem.shape_of(problem.result))
