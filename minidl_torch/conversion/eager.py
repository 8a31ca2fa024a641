"""A convolution that nothing watches. The host bounds it, so it leaves the dispatcher out.

Autocast's casts are part of its programs, and a call like an earlier one is told by one test in C++.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_autocast_dtype, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from minidl_cupy.executor.executable import remember
from minidl_torch.conversion import operators
from minidl_torch.conversion.passes import Passes, passes_for
from minidl_torch.internals import dispatch_mode_count, has_storage, is_transformed, tensors_like

PLAIN_TYPES = (Tensor, Parameter)

_MAX_CALLS = 4096
_MAX_VARIANTS = 8  # of calls with the same shapes and settings


def is_in_memory(tensor: Tensor) -> bool:
    """Whether its elements lie at its address as they are: not so for a sparse, batched or lazily negated one."""
    return type(tensor) in PLAIN_TYPES and has_storage(tensor) and not tensor.is_neg()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> tuple[Tensor, ...]:
        """Backward keeps only the casts. They are results too, so that a second gradient finds its way through them."""
        results = passes.forward(input, weight, bias, True)
        if passes.cast:
            ctx.set_materialize_grads(False)
            input, weight = results[1] if 0 in passes.cast else input, results[-1] if 1 in passes.cast else weight
        ctx.save_for_backward(input, weight)
        ctx.passes = passes
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *of_casts: Tensor | None) -> tuple[Tensor | None, ...]:
        passes, wanted = ctx.passes, ctx.needs_input_grad[:3]
        if grad is None:
            found, wanted = [], (False, False, False)
        elif is_compiling() or is_grad_enabled() or dispatch_mode_count():
            found = operators.convolution_backward(grad, *ctx.saved_tensors, wanted, *passes.settings)
        elif is_in_memory(grad):
            found = passes.backward(grad, *ctx.saved_tensors, wanted)
        else:
            settings = (passes.output.shape[1:2], *passes.settings, wanted)
            found = torch.ops.aten.convolution_backward(grad, *ctx.saved_tensors, *settings)
            found = [gradient for gradient, is_wanted in zip(found, wanted, strict=True) if is_wanted]
        gradients = [*found, None, None] if wanted == (True, True, False) else [*operators.spread(found, wanted), None]
        for number, more in enumerate(of_casts):
            if more is not None:
                at = passes.cast[number]
                gradients[at] = more if gradients[at] is None else gradients[at] + more
        return tuple(gradients)


_apply = super(torch.autograd.Function, _Convolution).apply  # `Function.apply` adds only what `torch.func` needs


class _Call(NamedTuple):
    accepts: Callable[..., bool]
    is_biased: bool
    device_type: str
    autocast_dtype: torch.dtype  # `accepts` sees only whether autocast is on
    passes: Passes


_calls: dict[Any, tuple[_Call, ...]] = {}


def first_call(
    dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, ...], call: Any
) -> Tensor:
    """Runs the convolution in `dtype`. Unless `call` is None, `repeated_call` will know the next like it."""
    if input.dtype is not dtype and not input.movedim(1, -1).is_contiguous():
        input, call = input.to(dtype), None  # our cast would transpose it too, and slowly
    passes = passes_for(input, weight, bias, settings, dtype)
    output = _apply(input, weight, bias, passes)[0] if is_grad_enabled() else passes.forward(input, weight, bias)[0]
    if call is not None:
        accepts = tensors_like(input, weight) if bias is None else tensors_like(input, weight, bias)
        known = _Call(accepts, bias is not None, input.device.type, get_autocast_dtype(input.device.type), passes)
        with suppress(TypeError):  # a setting is a list
            key = (input.shape, weight.shape, call)
            remember(_calls, key, (known, *_calls.pop(key, ()))[:_MAX_VARIANTS], _MAX_CALLS)
    return output


def repeated_call(input: Tensor, weight: Tensor, bias: Tensor | None, call: Any) -> Tensor | None:
    """The output, if an earlier call had the same settings and tensors like these."""
    if type(input) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or is_transformed():
        return None
    try:
        known = _calls[input.shape, weight.shape, call]
    except (KeyError, TypeError):
        return None
    for accepts, is_biased, device_type, autocast_dtype, passes in known:
        is_alike = accepts(input, weight, bias) if is_biased else bias is None and accepts(input, weight)
        if is_alike and get_autocast_dtype(device_type) is autocast_dtype:
            return (_apply(input, weight, bias, passes) if is_grad_enabled() else passes.forward(input, weight, bias))[
                0
            ]
    return None
