"""Channels-last for models that mix images, videos and other tensors, which `Module.to` refuses."""

import torch


def in_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats[tensor.ndim]) if tensor.ndim in formats else tensor


def make_channels_last(module: torch.nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = in_channels_last(parameter.data)
