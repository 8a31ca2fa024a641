"""Attention as plain data."""

from typing import NamedTuple

from minidl.core.dtypes import DType
from minidl_cupy.device.kernel import Pointer


class Heads(NamedTuple):
    """An array with the axes (batch, head, row, column) as it lies. Strides count elements, and are 0 to broadcast."""

    pointer: Pointer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Gradients(NamedTuple):
    """`mask` has a slot for each sample, or in float32 for every so many samples, which are added up in it."""

    output: Heads
    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    statistics: Heads  # a workspace of (batch, head, 2 or with a mask 3, queries) in float32


class AttentionProblem(NamedTuple):
    """Rows are contiguous and aligned to 16 bytes, but for those of `logsumexp`."""

    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    seeds: Pointer
    output: Heads
    logsumexp: Heads
    scale: float
    causal: bool
    dropped_below: int
    kept_scale: float
    gradients: Gradients | None = None
