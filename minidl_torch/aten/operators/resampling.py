"""Patches. Interpolation arrives as indexing, since PyTorch spells it out before it differentiates."""

from typing import Any

from minidl.nn import functional as F
from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, translates


@translates("im2col")
def _im2col(call: Call, input: Tensor, *settings: Any) -> Tensor:
    return F.unfold(input, *settings)


@translates("col2im")
def _col2im(call: Call, input: Tensor, *settings: Any) -> Tensor:
    return F.fold(input, *settings)
