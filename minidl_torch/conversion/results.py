"""Empty tensors like the results of a convolution and of its backward pass. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minidl_torch.internals import suggest_memory_format


class Settings(NamedTuple):
    """The arguments of `torch.convolution` that are not tensors. Each sequence has a value for every spatial axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def memory_format(input: Tensor, weight: Tensor, settings: Settings, device: torch.device) -> torch.memory_format:
    """PyTorch's rule, on which later calls of `view` rely: channels-last if either operand is."""
    pads_a_stride = any(more >= step for more, step in zip(settings.output_padding, settings.stride, strict=True))
    if device.type == "cuda" and (
        input.dtype is torch.float64 or pads_a_stride
    ):  # PyTorch's kernels for these are NCHW
        return torch.contiguous_format
    of_input = suggest_memory_format(input)
    return suggest_memory_format(weight) if of_input is torch.contiguous_format else of_input


def output_channels(weight: Tensor, settings: Settings) -> int:
    return weight.shape[1] * settings.groups if settings.transposed else weight.shape[0]


def empty_output(input: Tensor, weight: Tensor, settings: Settings, layout: torch.memory_format) -> Tensor:
    stride, padding, dilation, transposed, output_padding, _ = settings
    shape = [input.shape[0], output_channels(weight, settings)]
    for axis, (size, kernel) in enumerate(zip(input.shape[2:], weight.shape[2:], strict=True)):
        lost = dilation[axis] * (kernel - 1) + 1 - 2 * padding[axis]
        if transposed:
            shape.append((size - 1) * stride[axis] + lost + output_padding[axis])
        else:
            shape.append((size - lost) // stride[axis] + 1)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


def empty_gradients(
    input: Tensor, weight: Tensor, settings: Settings, layout: torch.memory_format, wanted: Sequence[bool]
) -> list[Tensor]:
    """The wanted ones, of input, weight and bias. The weight's has its strides, so that `.grad` needs no copy."""
    gradients = (
        torch.empty_like(input, memory_format=layout),
        torch.empty_like(weight),
        weight.new_empty(output_channels(weight, settings)),
    )
    return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]
