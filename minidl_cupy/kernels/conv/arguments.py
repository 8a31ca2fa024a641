"""Turns the plain-array functions' arguments into a problem, or refuses them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.geometry import conv_geometry, integer
from minidl.core.switches import switches
from minidl_cupy.tuning.problem import PARTIAL_ORDERS, PASSES, Problem

MAX_SPLITS = 1 << 16


def _shape(name: str, label: str, shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence):
        raise TypeError(f"{name}: {label} must be a sequence of integers, got {shape!r}")
    return tuple(integer(name, label, size) for size in shape)


def _float_dtype(name: str, dtype: Any) -> dtypes.DType:
    for known in dtypes.FLOATS:
        if dtype is known or (not isinstance(dtype, dtypes.DType) and np.dtype(dtype) == known.numpy):
            return known
    raise DTypeError(f"{name}: takes float64, float32, float16 or bfloat16, got {dtype}")


def make_problem(
    name: str,
    conv_pass: Any,
    input_shape: Any,
    weight_shape: Any,
    dtype: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    splits: int | None = None,
    partial_order: Any = "channels_last",
) -> Problem:
    if conv_pass not in PASSES:
        raise ValueError(f"{name}: conv_pass must be one of {PASSES}, got {conv_pass!r}")
    if partial_order not in PARTIAL_ORDERS:
        raise ValueError(f"{name}: partial_order must be one of {PARTIAL_ORDERS}, got {partial_order!r}")
    splits = None if splits is None else integer(name, "splits", splits)
    if splits is not None and not 1 <= splits <= MAX_SPLITS:
        raise ValueError(f"{name}: splits must be None, or from 1 to {MAX_SPLITS}, got {splits}")
    shapes = _shape(name, "input_shape", input_shape), _shape(name, "weight_shape", weight_shape)
    geometry = conv_geometry(name, *shapes, stride, padding, dilation, groups, channels_last=True)
    return Problem(conv_pass, geometry, _float_dtype(name, dtype), switches.conv_precision, splits, partial_order)


def check_array(name: str, label: str, array: Any, shape: tuple[int, ...], dtype: dtypes.DType) -> None:
    if array.shape != shape:
        raise ShapeError(f"{name}: {label} must have shape {shape}, channels last, got {array.shape}")
    if array.dtype != dtype.numpy:
        raise DTypeError(f"{name}: {label} must be {dtype.name} like the first operand, got {array.dtype}")
