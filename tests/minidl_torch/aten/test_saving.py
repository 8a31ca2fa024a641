"""What forward graphs save, and that backward is right with it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import minidl_torch

SHAPE = (3, 8, 6, 6)


def saved_and_checked(net, call=None, shape=SHAPE, dynamic=False):
    """The dtype and shape of each activation that the compiled net saves. It agrees with eager PyTorch in float64."""
    torch.compiler.reset()
    torch.manual_seed(0)
    call, twin = call or (lambda net, x: net(x)), copy.deepcopy(net.double())
    x, saved = torch.randn(shape, dtype=torch.float64).mul(4).requires_grad_(), []
    compiled = torch.compile(call, backend="minidl", dynamic=dynamic)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        found = compiled(net, x)
    expected = call(twin, x)
    slopes = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, [x, *m.parameters()], slopes) for y, m in ((found, net), (expected, twin))]
    torch.testing.assert_close((found, gradients[0], net.state_dict()), (expected, gradients[1], twin.state_dict()))
    assert not minidl_torch.fallbacks()
    given = {tensor.data_ptr() for tensor in (x, *net.parameters())}
    activations = {tensor.data_ptr(): tensor for tensor in saved if tensor.ndim > 2 and tensor.data_ptr() not in given}
    return sorted((tensor.element_size(), tuple(tensor.shape)) for tensor in activations.values())


def norm():
    layer = nn.BatchNorm2d(8)
    nn.init.uniform_(layer.weight, -5, 5)
    nn.init.normal_(layer.bias)
    return layer


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(inplace=True)], ids=str)
def test_a_rectifier_before_a_convolution_saves_a_bit_for_each_element(activation):
    net = nn.Sequential(norm(), activation, nn.Conv2d(8, 2, 1))
    assert saved_and_checked(net) == [(1, (3, 6, 6, 1)), (8, SHAPE)]


def test_a_max_pool_saves_its_taps_and_nothing_that_lies_behind_it():
    net = nn.Sequential(norm(), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    assert saved_and_checked(net, shape=(3, 8, 7, 7), dynamic=True) == [(1, (3, 8, 4, 4))]


def test_batch_norms_output_is_computed_again_for_a_smooth_activation():
    assert saved_and_checked(nn.Sequential(norm(), nn.SiLU(), nn.Conv2d(8, 2, 1))) == [(8, SHAPE)]


@pytest.mark.parametrize("layer", [nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)], ids=["group", "instance"])
def test_a_group_or_instance_norms_output_is_computed_again_too(layer):
    nn.init.uniform_(layer.weight, -5, 5)
    nn.init.normal_(layer.bias)
    assert saved_and_checked(nn.Sequential(layer, nn.SiLU(), nn.Conv2d(8, 2, 1)), dynamic=True) == [(8, SHAPE)]


def test_a_tensor_that_is_converted_twice_is_saved_once():
    def call(net, x):
        return net[0](x.float().double()) + net[1](x.float().double())

    assert saved_and_checked(nn.ModuleList([nn.Conv2d(8, 2, 1), nn.Conv2d(8, 2, 1)]), call) == [(8, SHAPE)]


def test_a_checkpointed_block_saves_nothing():
    net = nn.Sequential(norm(), nn.ReLU(), nn.Conv2d(8, 2, 1), nn.MaxPool2d(2))
    net[0].track_running_stats = False
    assert saved_and_checked(net, lambda net, x: checkpoint(net, x, use_reentrant=False)) == []


def test_a_pool_whose_positions_are_used_keeps_them():
    def call(net, x):
        values, positions = net(x)
        return values * positions

    saved_and_checked(nn.MaxPool2d(2, return_indices=True), call)


def test_a_global_pool_of_channels_last_images_stays_with_minidl():
    saved_and_checked(nn.AdaptiveAvgPool2d(1), lambda net, x: net(x.contiguous(memory_format=torch.channels_last)))


def test_a_16_bit_norm_saves_its_statistics_unrounded():
    """Far from 0, a rounded mean would leave the gradient with a sum, which a normalized output cannot have."""
    torch.compiler.reset()
    torch.manual_seed(0)
    x = (torch.randn(4, 64) + 100).bfloat16().requires_grad_()
    torch.compile(nn.BatchNorm1d(64), backend="minidl")(x).backward(torch.randn_like(x))
    gradient = x.grad.float()
    assert (gradient.sum(0).abs() <= gradient.abs().sum(0) * torch.finfo(torch.bfloat16).eps).all()


def test_a_product_with_a_reductions_result_is_computed_again():
    """As in ConvNeXt-V2's global response normalization."""

    def call(net, x):
        x = nn.functional.gelu(net[0](x))
        norms, weight = x.norm(2, (2, 3), keepdim=True), net[0].bias.view(8, 1, 1)
        return net[1](x + torch.addcmul(weight, weight, x * (norms / norms.mean(1, keepdim=True))))

    saved = saved_and_checked(nn.ModuleList([nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)]), call)
    assert saved.count((8, SHAPE)) == 2  # the first convolution's result and the second's input
