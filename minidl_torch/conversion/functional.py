"""Sends a convolution to our kernels if they can run it, and else to PyTorch's.

Whatever watches operators (a compiler, a dispatch mode) sees the custom ones. A plain eager call is bound by the host,
so it leaves the dispatcher out, and autocast's casts of weight and bias become part of its programs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from minidl_torch.conversion import operators
from minidl_torch.conversion.passes import FLOATS, Passes, passes_for
from minidl_torch.internals import dispatch_mode_count, has_storage, is_transformed

_PLAIN_TYPES = (Tensor, Parameter)
_DEVICE_TYPES = ("cuda", "cpu")
_FLOAT_TYPES = tuple(FLOATS)
_FORWARD = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether its elements lie at its address as they are: not so for a sparse, batched or lazily negated one."""
    return type(tensor) in _PLAIN_TYPES and has_storage(tensor) and not tensor.is_neg()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> tuple[Tensor, ...]:
        """A cast weight is a second result, so that a gradient of the gradient finds its way to the weight."""
        results = passes.forward(input, weight, bias, passes.casts_weight)
        ctx.save_for_backward(input, results[1] if passes.casts_weight else weight)
        ctx.set_materialize_grads(False)
        ctx.passes = passes
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_cast: Tensor | None = None) -> tuple[Tensor | None, ...]:
        passes, wanted = ctx.passes, ctx.needs_input_grad[:3]
        if grad is None:
            return None, of_cast, None, None
        input, weight = ctx.saved_tensors
        if is_compiling() or torch.is_grad_enabled() or dispatch_mode_count():
            found = operators.convolution_backward(grad, input, weight, wanted, *passes.settings)
        elif _is_in_memory(grad):
            found = passes.backward(grad, input, weight, wanted)
        else:
            bias_shape = passes.output.shape[1:2]
            found = torch.ops.aten.convolution_backward(grad, input, weight, bias_shape, *passes.settings, wanted)
            found = [gradient for gradient, is_wanted in zip(found, wanted, strict=True) if is_wanted]
        input_grad, weight_grad, bias_grad = operators.spread(found, wanted)
        if of_cast is not None and weight_grad is not None:
            weight_grad = weight_grad + of_cast
        return input_grad, weight_grad, bias_grad, None


def _our_dtype(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The dtype that the convolution runs in, or None if it must stay PyTorch's, be it only for the error."""
    if type(input) not in _PLAIN_TYPES or is_transformed():
        return None
    device, found = input.device, None
    kind = device.type
    if kind not in _DEVICE_TYPES or torch.jit.is_tracing():  # a traced model must run without us
        return None
    lowered = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided or tensor.device != device:
            return None
        own = tensor.dtype
        dtype = own if lowered is None or own is torch.float64 else lowered
        if own not in _FLOAT_TYPES or (found is not None and dtype is not found):
            return None
        found = dtype
    return found if weight.ndim == rank + 2 and 1 <= input.ndim - rank <= 2 and weight.numel() else None


def _convolution(dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Any, settings: tuple[Any, ...]) -> Tensor:
    if input.ndim < weight.ndim:
        return _convolution(dtype, input.unsqueeze(0), weight, bias, settings).squeeze(0)
    if is_compiling() or dispatch_mode_count():
        return operators.convolution(input, weight, bias, *settings)
    if input.is_neg() or weight.is_neg() or (bias is not None and bias.is_neg()):  # the dispatcher resolves it
        return operators.convolution(input, weight, bias, *settings)
    if input.dtype is not dtype:
        input = input.to(dtype)  # outside the function, so that backward keeps only the small copy
    passes = passes_for(input, weight, bias, settings)
    if torch.is_grad_enabled():
        return _Convolution.apply(input, weight, bias, passes)[0]
    return passes.forward(input, weight, bias)[0]


def _per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * rank if len(values) == 1 else values


def conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv1d` to `F.conv3d`."""
    dtype, stride, dilation = _our_dtype(rank, input, weight, bias), _per_axis(stride, rank), _per_axis(dilation, rank)
    is_named = isinstance(padding, str)
    if dtype is None or (is_named and padding != "valid" and (padding != "same" or stride != (1,) * rank)):
        return _FORWARD[rank - 1](input, weight, bias, stride, padding, dilation, groups)
    if is_named:
        totals = [
            (size - 1) * gap if padding == "same" else 0 for size, gap in zip(weight.shape[2:], dilation, strict=True)
        ]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            input = torch.nn.functional.pad(input, [side for total in totals[::-1] for side in (0, total % 2)])
    settings = (stride, _per_axis(padding, rank), dilation, False, (0,) * rank, groups)
    return _convolution(dtype, input, weight, bias, settings)


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """`F.conv_transpose1d` to `F.conv_transpose3d`."""
    dtype = _our_dtype(rank, input, weight, bias)
    if dtype is None:
        return _TRANSPOSED[rank - 1](input, weight, bias, stride, padding, output_padding, groups, dilation)
    stride, padding, dilation, extra = [_per_axis(item, rank) for item in (stride, padding, dilation, output_padding)]
    return _convolution(dtype, input, weight, bias, (stride, padding, dilation, True, extra, groups))


class OurConvolutions(TorchFunctionMode):
    """While it is on, the convolutions of `torch.nn.functional` are ours."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for rank in (1, 2, 3):
            if func is _FORWARD[rank - 1]:
                return conv(rank, *args, **(kwargs or {}))
            if func is _TRANSPOSED[rank - 1]:
                return conv_transpose(rank, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
