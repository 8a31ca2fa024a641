import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.estimate import estimate

LAUNCH_US = 1.5


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.bias = nn.Linear(32, 32), nn.Parameter(torch.zeros(1, 2, 16, 16))

    def forward(self, x):
        heads = self.project(x).unflatten(2, (2, 16)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, self.bias)


def test_a_fused_layer_is_one_launch_that_moves_its_operands_once():
    layer = nn.Sequential(nn.Conv2d(64, 128, 3, padding=1, bias=False), nn.ReLU())
    found = estimate(layer, [torch.empty(16, 64, 56, 56, dtype=torch.bfloat16)], training=False)
    (kernel,) = found.kernels
    assert kernel.kind == "Conv" and kernel.nbytes == 2 * (16 * 56 * 56 * (64 + 128) + 128 * 64 * 9)
    assert kernel.us > LAUNCH_US + 2 * 16 * 56 * 56 * 128 * 64 * 9 / 1000e6  # no card has 1,000 TFLOP/s
    assert "nothing was timed" in str(found)


def test_training_counts_both_passes_with_the_attention_that_a_card_would_get():
    found = estimate(Attending(), [torch.randn(4, 16, 32)])
    kinds = [kernel.kind for kernel in found.kernels]
    assert kinds.count("Attention") == 1 and "AttentionGrad" in kinds and not found.fallbacks


def test_cudas_autocast_holds_during_an_estimate_alone():
    norm, x = nn.LayerNorm(64), torch.zeros(1000, 64, dtype=torch.bfloat16)
    assert "float32[1000, 64]" in estimate(norm, [x], training=False).listing.rpartition("store")[2]
    with torch.autocast("cpu", torch.bfloat16):
        assert norm(x).dtype is torch.bfloat16


def test_what_stays_in_pytorch_is_named():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x.exp()).abs()

    found = estimate(Spectrum(), [torch.zeros(4, 8)], training=False)
    assert "in PyTorch, and not counted: aten._fft_r2c" in str(found)
    assert [kernel.us for kernel in found.kernels] == [pytest.approx(LAUNCH_US, rel=0.01)]
