"""PyTorch's dtypes and strides beside ours."""

from collections.abc import Sequence

import torch

from minidl.core import dtypes
from minidl.core.spec import Shape

Strides = tuple[int, ...]  # in elements

TORCH_DTYPES: dict[dtypes.DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}


def strides_like(shape: Shape, strides: Sequence[int]) -> Strides:
    """Dense strides with the same order of axes. An axis of size 1 lies just outside the one after it."""
    dense, step = [1] * len(shape), 1
    for axis in sorted(reversed(range(len(shape))), key=lambda axis: abs(strides[axis])):
        dense[axis], step = step, step * max(shape[axis], 1)
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            dense[axis] = 1 if axis == len(shape) - 1 else dense[axis + 1] * max(shape[axis + 1], 1)
    return tuple(dense)


def stand_in(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
