"""Limiting gradients, in place and on their own device."""

import math
from collections.abc import Iterable

from minidl import ops
from minidl.autograd import no_grad
from minidl.ops.elementary import widened
from minidl.tensor import Tensor
from minidl.tracing import composite


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


@composite
def _total_norm(gradients: list[Tensor], order: float) -> Tensor:
    if order == 2:
        return ops.stack([widened(gradient).square().sum() for gradient in gradients]).sum().sqrt()
    return ops.stack([widened(gradient).flatten().norm(order) for gradient in gradients]).norm(order)


@composite
def _shrink(gradients: list[Tensor], norm: Tensor, max_norm: float) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)


@composite
def _clamp(gradients: list[Tensor], limit: float) -> None:
    for gradient in gradients:
        gradient.clamp_(-limit, limit)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    gradients = _gradients(parameters)
    if not gradients:
        return ops.zeros(())
    with no_grad():
        norm = _total_norm(gradients, float(norm_type))
        if error_if_nonfinite and not math.isfinite(norm.item()):
            raise RuntimeError(f"clip_grad_norm_: the total norm is non-finite, {norm.item()}, so it cannot be clipped")
        _shrink(gradients, norm, float(max_norm))
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamps each element of each gradient to [-clip_value, clip_value]."""
    if gradients := _gradients(parameters):
        with no_grad():
            _clamp(gradients, float(clip_value))
