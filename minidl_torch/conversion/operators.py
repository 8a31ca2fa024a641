"""The custom operators `minidl::convolution`, which takes the arguments of `torch.convolution`, and its backward."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from minidl.core.errors import DTypeError, ShapeError
from minidl_torch.conversion.passes import Passes, passes_for
from minidl_torch.conversion.results import Settings, empty_gradients, empty_output, memory_format

_SETTINGS = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups"
)
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)  # the operands' strides decide the results'

_library = torch.library.Library("minidl", "FRAGMENT")
_library.define(f"convolution(Tensor input, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor", tags=_TAGS)
_library.define(
    f"convolution_backward(Tensor grad, Tensor input, Tensor weight, bool[] wanted, {_SETTINGS}) -> Tensor[]",
    tags=_TAGS,
)
convolution = torch.ops.minidl.convolution.default
convolution_backward = torch.ops.minidl.convolution_backward.default  # gives only the wanted gradients


def _require_alike(input: Tensor, **others: Tensor | None) -> None:
    for label, other in others.items():
        if other is not None and other.dtype != input.dtype:
            raise DTypeError(f"convolution: {label} must have the input's dtype {input.dtype}, got {other.dtype}")
        if other is not None and other.device != input.device:
            raise RuntimeError(f"convolution: {label} must be on the input's device {input.device}, got {other.device}")


def _passes(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any]) -> Passes:
    frozen = tuple([tuple(item) if type(item) is list else item for item in settings])
    return passes_for(input, weight, bias, frozen, input.dtype)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    _require_alike(input, weight=weight, bias=bias)
    return _passes(input, weight, bias, settings).forward(input, weight, bias)[0]


def _backward(grad: Tensor, input: Tensor, weight: Tensor, wanted: list[bool], *settings: Any) -> list[Tensor]:
    _require_alike(input, grad=grad, weight=weight)
    passes = _passes(input, weight, None, settings)
    if grad.shape != passes.output.shape:
        raise ShapeError(f"convolution: grad must have the output's {passes.output.shape}, got {grad.shape}")
    if len(wanted) != 3:
        raise ValueError(f"convolution: wanted needs a flag each for input, weight and bias, got {wanted}")
    return passes.backward(grad, input, weight, tuple(wanted))


def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    _require_alike(input, weight=weight, bias=bias)
    named = Settings(*settings)
    return empty_output(input, weight, named, memory_format(input, weight, named, input.device))


def _fake_backward(grad: Tensor, input: Tensor, weight: Tensor, wanted: list[bool], *settings: Any) -> list[Tensor]:
    named = Settings(*settings)
    return empty_gradients(input, weight, named, memory_format(input, weight, named, input.device), wanted)


def spread(gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    """With None in the place of each that was not wanted."""
    found = iter(gradients)
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    gradients = convolution_backward(grad, *ctx.saved_tensors, wanted, *ctx.settings)
    return *spread(gradients, wanted), *[None] * len(ctx.settings)


def _save_for_double_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.wanted, ctx.settings = inputs[3], inputs[4:]
    ctx.set_materialize_grads(False)


def _second_gradients(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Each gradient is linear in `grad` and in one other operand, so its own gradients are the same three passes."""
    grad, input, weight = ctx.saved_tensors
    of_input_grad, of_weight_grad, of_bias_grad = spread(gradients, ctx.wanted)
    needs_grad, needs_input, needs_weight = ctx.needs_input_grad[:3]
    terms, input_grad, weight_grad = [], None, None
    if of_input_grad is not None:
        terms += [convolution(of_input_grad, weight, None, *ctx.settings)] if needs_grad else []
        if needs_weight:
            (weight_grad,) = convolution_backward(grad, of_input_grad, weight, (False, True, False), *ctx.settings)
    if of_weight_grad is not None:
        terms += [convolution(input, of_weight_grad, None, *ctx.settings)] if needs_grad else []
        if needs_input:
            (input_grad,) = convolution_backward(grad, input, of_weight_grad, (True, False, False), *ctx.settings)
    if of_bias_grad is not None and needs_grad:
        terms.append(of_bias_grad.reshape(-1, *[1] * (grad.ndim - 2)).expand_as(grad))
    grad_grad = sum(terms[1:], terms[0]) if terms else None
    return grad_grad, input_grad, weight_grad, None, *[None] * len(ctx.settings)


def _flops(input: Sequence[int], weight: Sequence[int], output: Sequence[int], settings: Sequence[Any]) -> int:
    """Of one pass, from the shapes."""
    batch, _, *sizes = input if Settings(*settings).transposed else output
    return 2 * batch * math.prod(sizes) * math.prod(weight)


@register_flop_formula(convolution.overloadpacket)
def _forward_flops(input: Any, weight: Any, bias: Any, *settings: Any, out_shape: Any) -> int:
    return _flops(input, weight, out_shape, settings)


@register_flop_formula(convolution_backward.overloadpacket)
def _backward_flops(grad: Any, input: Any, weight: Any, wanted: list[bool], *settings: Any, out_shape: Any) -> int:
    return sum(wanted[:2]) * _flops(input, weight, grad, settings)


def _autocast(device_type: str, *arguments: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(device_type)
    operands = [
        item.to(dtype) if item is not None and item.is_floating_point() and item.dtype is not torch.float64 else item
        for item in arguments[:3]
    ]
    with torch.autocast(device_type, enabled=False):
        return convolution(*operands, *arguments[3:])


for _key in ("CPU", "CUDA"):
    _library.impl("convolution", _forward, _key)
    _library.impl("convolution_backward", _backward, _key)
    _library.impl("convolution", partial(_autocast, _key.lower()), f"Autocast{_key}")
torch.library.register_fake(convolution, _fake_forward, lib=_library)
torch.library.register_fake(convolution_backward, _fake_backward, lib=_library)
torch.library.register_autograd(convolution, _gradients, setup_context=_save_for_backward, lib=_library)
torch.library.register_autograd(
    convolution_backward, _second_gradients, setup_context=_save_for_double_backward, lib=_library
)
