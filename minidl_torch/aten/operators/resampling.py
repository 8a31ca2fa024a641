"""Interpolation and patches."""

from typing import Any

from minidl.nn import functional as F
from minidl.tensor import Tensor
from minidl_torch.aten import interpolation
from minidl_torch.aten.gradients import transposed
from minidl_torch.aten.table import Call, translates


@translates(interpolation.resize)
def _resize(call: Call, input: Tensor, *settings: Any) -> Tensor:
    return F.interpolate(input, *settings)


@translates(interpolation.resize_backward)
def _resize_backward(call: Call, gradient: Tensor, shape: tuple[int, ...], *settings: Any) -> Tensor:
    return transposed(lambda input: F.interpolate(input, *settings), gradient, shape)


@translates("im2col")
def _im2col(call: Call, input: Tensor, *settings: Any) -> Tensor:
    return F.unfold(input, *settings)


@translates("col2im")
def _col2im(call: Call, input: Tensor, *settings: Any) -> Tensor:
    return F.fold(input, *settings)
