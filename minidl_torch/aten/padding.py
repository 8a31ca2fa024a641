"""Circular padding as one operator with a gradient. PyTorch spells it out as a copy for each border."""

from typing import Any

import torch
from torch.nn import functional as F

from minidl_torch.aten.library import define

wrap = define("wrap(Tensor input, int[] pad) -> Tensor")
wrap_backward = define("wrap_backward(Tensor gradient, SymInt[] shape, int[] pad) -> Tensor")


def _keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.arguments = inputs[0].shape, inputs[1]


torch.library.register_fake(wrap, lambda input, pad: F.pad(input, pad, "circular"))
torch.library.register_fake(wrap_backward, lambda gradient, shape, pad: gradient.new_empty(shape))
torch.library.register_autograd(
    wrap, lambda ctx, grad: (wrap_backward(grad, *ctx.arguments), None), setup_context=_keep
)
