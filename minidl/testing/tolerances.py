"""Error bounds that follow from a dtype and the length of a sum."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.primitives import Precision

TF32_EPSILON = 2.0**-10


class Expected(NamedTuple):
    """Unrounded values, and how far from them a result may be before its last rounding. None asks for equality."""

    values: np.ndarray
    slack: np.ndarray | float | None = None


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next number."""
    return float(ml_dtypes.finfo(dtype.numpy).eps)


def sum_error(dtype: DType, length: int, precision: Precision = "highest") -> float:
    """The error allowed in a sum of `length` products, as a share of the sum of their magnitudes.

    Rounding errors add like a random walk, and a few more come from forming each product. TF32 may cut both factors.
    """
    cut = 2 * TF32_EPSILON if dtype is dtypes.float32 and precision == "high" else 0
    return (math.sqrt(length) + 4) * epsilon(dtypes.compute_dtype(dtype)) + cut


@np.errstate(all="ignore")
def rounded(values: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(values).astype(dtypes.compute_dtype(dtype).numpy).astype(dtype.numpy)


@np.errstate(all="ignore")
def assert_matches(actual: np.ndarray, expected: Expected, label: str = "result") -> None:
    """Raises unless `actual` is `expected`, within its slack and one rounding. NaN and inf must match."""
    dtype, values = dtypes.from_numpy(actual.dtype), np.asarray(expected.values)
    if actual.shape != values.shape:
        raise AssertionError(f"{label} has shape {actual.shape}, expected {values.shape}")
    wide = np.float64 if dtype.is_floating_point else dtype.numpy
    got, nearest = actual.astype(wide), rounded(values, dtype).astype(wide)
    good = (got == nearest) | ((got != got) & (nearest != nearest))
    allowed = np.zeros(actual.shape)
    if expected.slack is not None and dtype.is_floating_point:
        underflow = max(
            float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal),
            float(np.finfo(dtypes.compute_dtype(dtype).numpy).tiny),
        )
        allowed = allowed + expected.slack + epsilon(dtype) / 2 * (np.abs(values) + expected.slack) + underflow
        good |= np.isfinite(values) & np.isfinite(got) & (np.abs(got - values) <= allowed)
    if not good.all():
        first = tuple(map(int, np.argwhere(~good)[0]))
        raise AssertionError(
            f"{label}: {np.count_nonzero(~good)} of {good.size} {dtype.name} values in shape {actual.shape} are wrong; "
            f"at {first} got {got[first]}, expected {values[first]} within {allowed[first]:.3g}"
        )
