"""A compiled model beside an eager copy of it."""

import copy

import pytest
import torch
from torch import nn

from minidl_torch.aten import attention

LONGEST_SUM = 1024  # in these tests' models


def compiled(model, **options):
    return torch.compile(model, backend="minidl", **options)


def strictly(model, **options):
    return compiled(model, options={"strict": True, **options})


def need_fused_attention(device, monkeypatch):
    """The CPU is told that it has our attention. A card that has none skips the test."""
    if device.type == "cpu":
        monkeypatch.setattr(attention, "has_kernels", lambda device: True)
    elif not attention.has_kernels(device):
        pytest.skip("needs sm_80 or later")


def assert_agree(ours, theirs, eps=None):
    """Within the worst rounding of a long float32 sum, at the scale of the largest element; or within `eps` of that."""
    ours, theirs = ([each] if isinstance(each, torch.Tensor) else list(each) for each in (ours, theirs))
    scale = max(float(tensor.detach().abs().max()) for tensor in theirs if tensor is not None and tensor.numel())
    tolerance = scale * (eps or LONGEST_SUM * torch.finfo(torch.float32).eps)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_same_state(ours, theirs):
    assert_agree(gradients(ours), gradients(theirs))
    for pair in zip(ours.buffers(), theirs.buffers(), strict=True):
        assert_agree(*pair)


class Network(nn.Module):
    """For images of 3 x 8 x 8. It is no `Sequential`, whose loop Dynamo would leave whole at a graph break."""

    def __init__(self, middle=lambda x: x, head=None):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.middle, self.second = middle, nn.Conv2d(8, 8, 3, 2)
        self.head = head or nn.Sequential(nn.Flatten(), nn.Linear(72, 5))

    def forward(self, x):
        return self.head(self.second(self.middle(self.norm(self.first(x)).relu())))


def twins(model, device):
    return model.to(device), copy.deepcopy(model)


def images(device, count=4):
    return torch.randn(count, 3, 8, 8, device=device)


def assert_same_step(run, ours, theirs, *inputs):
    """One forward and backward pass of `run`, which is `ours` compiled. Gradients add to those that there are."""
    result, expected = run(*inputs), theirs(*inputs)
    assert_agree(result, expected)
    assert result.stride() == expected.stride() and "Compiled" in result.grad_fn.name()
    weights = torch.randn_like(expected)
    for output in (result, expected):
        output.backward(weights)
    assert_same_state(ours, theirs)
