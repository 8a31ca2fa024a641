"""Group and instance norms on channels-last images: what they launch, and that our kernels get them right."""

import pytest
import torch
from torch import nn

from benchmarks.estimate import estimate
from tests.minidl_torch.twins import assert_agree, assert_same_step, gradients, strictly, twins

NORMS = {"group": lambda: nn.GroupNorm(4, 24), "instance": lambda: nn.InstanceNorm2d(24, affine=True)}


def block(name):
    norm = NORMS[name]()
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    return nn.Sequential(norm, nn.SiLU())


@pytest.mark.parametrize("size", [(3, 5, 7), pytest.param((9, 120, 130), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_its_activation_agree_with_pytorch(card, name, size):
    ours, theirs = twins(block(name), card)
    x = torch.randn(*size, 24, device=card).add(3).permute(0, 3, 1, 2)
    x, twin = x.clone().requires_grad_(), x.contiguous().requires_grad_()
    result, expected, slopes = strictly(ours)(x), theirs(twin), torch.randn_like(twin)
    result.backward(slopes)
    expected.backward(slopes)
    assert_agree([result, x.grad], [expected, twin.grad])
    assert_agree(gradients(ours), gradients(theirs))


def test_an_instance_norm_of_16_bit_images_keeps_its_parameters_gradients_wide(place):
    ours, theirs = twins(block("instance")[0], place)
    x, slopes = torch.randn(2, 3, 24, 5, 7, device=place).bfloat16()
    result = strictly(ours)(x)
    result.backward(slopes)
    theirs(x.float()).backward(slopes.float())
    assert result.dtype is torch.bfloat16
    assert_agree(gradients(ours), gradients(theirs))


def test_an_instance_norm_with_running_statistics_still_updates_them(place):
    ours, theirs = twins(nn.InstanceNorm1d(4, affine=True, track_running_stats=True), place)
    assert_same_step(strictly(ours), ours, theirs, torch.randn(3, 4, 9, device=place))


@pytest.mark.parametrize(("name", "passes"), [("group", 8), ("instance", 9)])
def test_between_convolutions_a_norm_and_its_activation_make_few_passes_over_an_activation(name, passes):
    x = torch.empty(4, 24, 64, 64)
    short, long = (
        estimate(nn.Sequential(nn.Conv2d(24, 24, 1), *middle, *(nn.Conv2d(24, 24, 1) for _ in range(2))), [x])
        for middle in ((), block(name))
    )
    extra = sum(kernel.nbytes for kernel in long.kernels) - sum(kernel.nbytes for kernel in short.kernels)
    # The statistics 1 and normalizing 2. Backward: the sums 2 and the input's gradient 3. The instance norm's
    # output has 16 bits, so the activation's gradient is stored and not computed twice.
    assert round(extra / (2 * x.numel())) == passes
