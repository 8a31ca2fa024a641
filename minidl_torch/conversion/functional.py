"""Sends a convolution to our kernels if they can run it, and else to PyTorch's.

Whatever watches operators (a compiler, a dispatch mode) sees the custom ones. A plain eager call does without them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from minidl_torch.conversion import operators
from minidl_torch.conversion.eager import PLAIN_TYPES, first_call, is_in_memory, repeated_call
from minidl_torch.conversion.passes import FLOATS
from minidl_torch.internals import dispatch_mode_count, is_transformed

_DEVICE_TYPES = ("cuda", "cpu")
_FLOAT_TYPES = tuple(FLOATS)
_FORWARD = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _our_dtype(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The dtype that the convolution runs in, or None if it must stay PyTorch's, be it only for the error."""
    if type(input) not in PLAIN_TYPES or is_transformed():
        return None
    device, found = input.device, None
    kind = device.type
    if kind not in _DEVICE_TYPES or torch.jit.is_tracing():  # a traced model must run without us
        return None
    lowered = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.device != device:
            return None
        own = tensor.dtype
        dtype = own if lowered is None or own is torch.float64 else lowered
        if own not in _FLOAT_TYPES or (found is not None and dtype is not found):
            return None
        found = dtype
    return found if weight.ndim == rank + 2 and 1 <= input.ndim - rank <= 2 and weight.numel() else None


def _convolution(
    dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Any, settings: tuple[Any, ...], call: Any = None
) -> Tensor:
    if input.ndim < weight.ndim:
        return _convolution(dtype, input.unsqueeze(0), weight, bias, settings).squeeze(0)
    if is_compiling() or dispatch_mode_count():
        return operators.convolution(input, weight, bias, *settings)
    if not (is_in_memory(input) and is_in_memory(weight) and (bias is None or is_in_memory(bias))):
        return operators.convolution(input, weight, bias, *settings)  # the dispatcher resolves them
    return first_call(dtype, input, weight, bias, settings, call)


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
    call = (rank, stride, padding, dilation, groups)
    if not is_compiling() and (output := repeated_call(input, weight, bias, call)) is not None:
        return output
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
            return conv(rank, input, weight, bias, stride, tuple(padding), dilation, groups)
    settings = (stride, _per_axis(padding, rank), dilation, False, (0,) * rank, groups)
    return _convolution(dtype, input, weight, bias, settings, call)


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
    if type(output_padding) is list:  # as the layers pass it
        output_padding = tuple(output_padding)
    call = (rank, stride, padding, dilation, groups, output_padding)
    if not is_compiling() and (output := repeated_call(input, weight, bias, call)) is not None:
        return output
    dtype = _our_dtype(rank, input, weight, bias)
    if dtype is None:
        return _TRANSPOSED[rank - 1](input, weight, bias, stride, padding, output_padding, groups, dilation)
    stride, padding, dilation, extra = [_per_axis(item, rank) for item in (stride, padding, dilation, output_padding)]
    return _convolution(dtype, input, weight, bias, (stride, padding, dilation, True, extra, groups), call)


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
