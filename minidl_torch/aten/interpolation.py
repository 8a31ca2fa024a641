"""Interpolation as one operator with a gradient.

PyTorch spells it out as indexing before it differentiates, so its gradient is a scatter. minidl's is a short gather.
Like those in `library`, these operators have no kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from minidl_torch.aten.library import define

_SETTINGS = "SymInt[]? size, float[]? factors, str mode, bool? align_corners, bool? recompute, bool antialias"

resize = define(f"resize(Tensor input, {_SETTINGS}) -> Tensor")
resize_backward = define(f"resize_backward(Tensor gradient, SymInt[] shape, {_SETTINGS}) -> Tensor")


def _keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.arguments = inputs[0].shape, *inputs[1:]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return resize_backward(gradient, *ctx.arguments), *(None,) * (len(ctx.arguments) - 1)


def _gradient_like(gradient: torch.Tensor, shape: Sequence[int], *settings: Any) -> torch.Tensor:
    return torch.empty_permuted(shape, gradient.dim_order(), dtype=gradient.dtype, device=gradient.device)


torch.library.register_fake(resize, lambda input, *settings: F.interpolate(input, *settings))
torch.library.register_fake(resize_backward, _gradient_like)
torch.library.register_autograd(resize, _backward, setup_context=_keep)


def interpolate(input: torch.Tensor, dtype: torch.dtype, size: Any, factors: Any, *settings: Any) -> torch.Tensor:
    """`F.interpolate`, where autocast makes its result `dtype`."""
    size, factors = (
        given if given is None or isinstance(given, Sequence) else [given] * (input.ndim - 2)
        for given in (size, factors)
    )
    return resize(input.to(dtype), size, factors and list(map(float, factors)), *settings)
