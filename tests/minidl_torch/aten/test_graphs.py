"""What takes a whole graph: interpolation, symbolic sizes, outputs that are views, and random numbers."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import minidl_torch


def compiled(function, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.compile(function, backend="minidl", **options)


def assert_agree(ours, function, x):
    found, expected = ours(x), function(x)
    slopes = list(map(torch.randn_like, expected))
    torch.testing.assert_close(found, expected, check_stride=True)
    torch.testing.assert_close(torch.autograd.grad(found, x, slopes), torch.autograd.grad(expected, x, slopes))
    assert not minidl_torch.fallbacks()


def images(*shape):
    return torch.randn(shape, dtype=torch.float64).contiguous(memory_format=torch.channels_last).requires_grad_()


def test_interpolation_agrees_in_each_mode():
    def resized(x):
        return [
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (7, 4), mode="nearest-exact"),
            F.interpolate(x, scale_factor=(1.7, 3), mode="bilinear"),
            F.interpolate(x, 23, mode="bicubic", align_corners=True),
            F.interpolate(x, 2, mode="bilinear", antialias=True),
            F.interpolate(x[:, :, 0], scale_factor=1.5, mode="linear", recompute_scale_factor=True),
        ]

    assert_agree(compiled(resized), resized, images(2, 4, 5, 6))


def test_sizes_may_change_and_be_computed_with():
    def function(x):
        pooled = F.avg_pool2d(x, 2) * x.shape[0] ** -0.5
        return [F.interpolate(pooled, x.shape[2:], mode="bilinear"), x.reshape(-1, x.shape[3])[1:] + x.numel() // 3]

    ours = compiled(function, dynamic=True)
    for shape in (2, 4, 6, 8), (3, 4, 10, 7):
        assert_agree(ours, function, images(*shape))


def test_outputs_share_memory_where_eager_ones_do():
    def views(x):
        y = x + 1
        return y, y[1], x.t(), y.clone(), (x * 2)[:, :1].expand(3, 5)

    x = torch.zeros(3, 4)
    whole, row, turned, copy, repeated = found = compiled(views)(x)
    torch.testing.assert_close(found, views(x), check_stride=True)
    whole.fill_(5)
    x.fill_(7)
    assert [tensor.unique().item() for tensor in (row, turned, copy, repeated)] == [5, 7, 1, 0]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_dropout_has_a_mask_of_its_own_which_backward_repeats(checkpointed):
    def block(x):
        return (F.dropout(x, 0.5) * F.dropout(x.detach(), 0.5)).sin()

    x = torch.ones(4000, requires_grad=True)
    y = compiled((lambda x: checkpoint(block, x, use_reentrant=False)) if checkpointed else block)(x)
    y.sum().backward()
    assert torch.equal(x.grad != 0, y != 0)
    assert abs((y != 0).float().mean() - 0.25) < 5 * (0.25 * 0.75 / 4000) ** 0.5


def test_norms_that_pytorch_spells_out_stay_with_minidl():
    def function(x):
        return [F.rms_norm(x, (6,), x[0, 0, 0]), F.instance_norm(x), F.logsigmoid(x), F.local_response_norm(x, 3)]

    assert_agree(compiled(function), function, torch.randn(2, 4, 5, 6, dtype=torch.float64, requires_grad=True))
