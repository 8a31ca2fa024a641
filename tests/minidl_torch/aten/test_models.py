"""A few of the models of `benchmarks.models`, and that its check can fail."""

import pytest
import torch
from torch import nn

from benchmarks.model_check import check
from benchmarks.model_zoo import MODELS, Model
from minidl_torch.aten.table import RULES, aten

SMALL = Model(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2)), 10)


def verdict_of(model, dtype=torch.float32, mode="train"):
    return check(model, "cpu", dtype, mode, 4, channels_last=dtype is torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "dtype", "mode"),
    [
        ("resnet18", torch.float32, "train"),
        ("vit_tiny_patch16_224", torch.bfloat16, "frozen"),
        ("squeezenet1_1", torch.float32, "inference"),
    ],
)
def test_a_model_agrees_with_eager_pytorch(name, dtype, mode):
    verdict = verdict_of(MODELS[name], dtype, mode)
    assert verdict.tensors
    assert not verdict.failures
    assert all("fused attention" in fallback for fallback in verdict.fallbacks)


@pytest.mark.parametrize(
    ("operator", "result", "dtype", "factor", "name"),
    [
        (aten.native_batch_norm_backward.default, 1, torch.float32, 1.0001, "1.weight.grad"),
        (aten._native_batch_norm_legit_functional.default, 4, torch.float32, 1.0001, "1.running_var"),
        (aten.convolution_backward.default, 1, torch.bfloat16, 1.1, "0.weight.grad"),
    ],
)
def test_the_check_finds_a_planted_fault(monkeypatch, operator, result, dtype, factor, name):
    rule = RULES[operator]

    def faulty(*args):
        return [value * factor if at == result else value for at, value in enumerate(rule(*args))]

    monkeypatch.setitem(RULES, operator, faulty)
    assert [failure.split()[0] for failure in verdict_of(SMALL, dtype).failures] == [name]


def test_the_check_refuses_a_model_that_gives_no_bound():
    noisy = Model(lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.RReLU(0, 1)), 4, "segmentation")
    assert "more than rounding explains" in verdict_of(noisy).failures[-1]


def test_the_check_refuses_a_pool_that_falls_back(monkeypatch):
    monkeypatch.delitem(RULES, aten.avg_pool2d.default)
    (failure,) = verdict_of(SMALL).failures
    assert failure.startswith("must not fall back: aten.avg_pool2d")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.gpu)], ids=str)
def test_our_kernels_agree_on_what_the_two_graphs_pass_between_them(card, dtype):
    """Packed masks, a pool's taps and a batch norm's statistics."""

    def build():
        first = nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        return nn.Sequential(*first, nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2))

    assert not check(Model(build, 6), card.type, dtype, "train", 4).failures


def test_an_output_may_be_float32_in_eager_mode_alone():
    class Widening(nn.Conv2d):
        def forward(self, x):
            output = super().forward(x)
            return output if torch.compiler.is_compiling() else output.float()

    assert not verdict_of(Model(lambda: Widening(3, 2, 1), 4), torch.bfloat16).failures
