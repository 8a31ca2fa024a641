"""Blocks that concatenate, enlarge and pad, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.minidl_torch.twins import assert_agree, assert_same_step, strictly, twins


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in (8, 16, 24, 32))

    def forward(self, x):
        features = [x.sin()]
        for norm in self.norms:
            features.append(norm(torch.cat(features, 1))[:, -8:].sin())
        return features[-1]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(8, 1, 1))

    def forward(self, x):
        skip = x * self.scale
        first, second = skip[:, :, ::2, ::2].sin().chunk(2, 1)
        joined = torch.cat([F.interpolate(first, scale_factor=2), F.interpolate(second, 4, mode="bilinear"), skip], 1)
        return F.pixel_shuffle(F.pad(joined, (1, 2, 1, 0), "reflect"), 2)


def images(device, count=2, side=4):
    return torch.randn(count, 8, side, side, device=device).to(memory_format=torch.channels_last).requires_grad_()


def assert_same_input_gradient(run, theirs, x):
    weights = torch.randn_like(theirs(x))
    assert_agree(*(torch.autograd.grad(model(x), x, weights) for model in (run, theirs)))


def needs_true_padding_strides(device):
    if device.type == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch promises compilers other strides than its padding has on the CPU")


@pytest.mark.parametrize("block", [DenseBlock, Decoder])
def test_a_block_trains_as_in_eager_mode(card, block):
    if block is Decoder:
        needs_true_padding_strides(card)
    ours, theirs = twins(block(), card)
    run, x = strictly(ours), images(card)
    assert_same_step(run, ours, theirs, x)
    assert_same_input_gradient(run, theirs, x)


def test_a_dense_block_saves_one_concatenation(place):
    x, saved = images(place, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        strictly(DenseBlock().to(place))(x)
    assert 4 * x.nbytes < sum(saved) < (1 + 2 + 3 + 4) * x.nbytes


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_and_its_gradient_agree_at_every_size(place, mode):
    needs_true_padding_strides(place)

    def padded(x):
        return F.pad(F.pad(x.sin(), (2, 1, 0, 3), mode), (1, -1, 1, 1), mode=mode)

    run = torch.compile(padded, backend="minidl", dynamic=True)
    for x in (images(place, side=side) for side in (4, 5)):
        assert_agree(run(x), padded(x))
        assert run(x).stride() == padded(x).stride()
        assert_same_input_gradient(run, padded, x)
