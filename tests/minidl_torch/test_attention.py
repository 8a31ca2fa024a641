"""Each of ATen's fused attentions, compiled to our kernels. They never run, so the CPU can trace those of CUDA too."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import minidl_torch
from minidl_cupy.device.capabilities import capabilities_of
from minidl_torch.aten import attention
from tests.minidl_torch.twins import compiled, need_fused_attention, strictly

aten = torch.ops.aten
ROUNDINGS = 3 * 2.0**-9  # the output, the weights and the result itself


@pytest.fixture
def fusing(card, monkeypatch):
    need_fused_attention(card, monkeypatch)
    return card


def leaves(device, *shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def parts(qkv):
    return qkv.permute(2, 0, 3, 1, 4).unbind()


def assert_agrees(function, expected_function, operands):
    output, wide = function(*operands), [x.detach().float().requires_grad_() for x in operands]
    with sdpa_kernel(SDPBackend.MATH):
        expected = expected_function(*wide)
    grad = torch.randn_like(output)
    found = output, *torch.autograd.grad(output, operands, grad)
    for ours, exact in zip(found, (expected, *torch.autograd.grad(expected, wide, grad.float())), strict=True):
        assert (ours - exact).norm() < ROUNDINGS * exact.norm()


def causal(qkv):
    return F.scaled_dot_product_attention(*parts(qkv), is_causal=True, scale=0.3)


def biased(qkv, bias):
    return F.scaled_dot_product_attention(*parts(qkv), bias)


def flash(qkv):
    return aten._scaled_dot_product_flash_attention(*parts(qkv), 0.0, True, scale=0.3)[0]


def cudnn(qkv):
    return aten._scaled_dot_product_cudnn_attention(*parts(qkv), None, True, 0.0, True, scale=0.3)[0]


def efficient(qkv, bias, p=0.0):
    return aten._scaled_dot_product_efficient_attention(*parts(qkv), bias.expand(len(qkv), -1, -1, -1), True, p)[0]


SHAPES = (3, 24, 3, 2, 16), (1, 2, 24, 24)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [causal, flash, cudnn, efficient], ids=lambda function: function.__name__)
def test_every_fused_attention_is_ours(fusing, function, dynamic):
    operands = leaves(fusing, *SHAPES[: 1 + (function is efficient)])
    run = compiled(function, dynamic=dynamic, options={"strict": True})
    assert_agrees(run, biased if function is efficient else causal, operands)


def test_a_fixed_mask_is_ours(fusing):
    mask = torch.rand(24, 24, device=fusing) < 0.7
    assert_agrees(strictly(lambda qkv: biased(qkv, mask)), lambda qkv: biased(qkv, mask), leaves(fusing, SHAPES[0]))


@pytest.mark.parametrize("saving", [lambda f: f, lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False)])
def test_backward_drops_what_forward_dropped(fusing, saving):
    """The output is linear in the values, so their gradient times them gives it back."""
    qkv, bias = leaves(fusing, *SHAPES)
    run = compiled(saving(lambda qkv, bias: efficient(qkv, bias, 0.5)))
    output, other = run(qkv, bias), run(qkv, bias)
    (grad,) = torch.autograd.grad(output, qkv, output.detach())
    energy = output.float().square().sum()
    assert abs((grad.float() * qkv)[:, :, 2].sum() - energy) < 2 * ROUNDINGS * energy
    assert (output - other).norm() > 0.5 * output.norm()


def test_inference_is_ours_and_has_pytorchs_strides(fusing):
    (qkv,) = leaves(fusing, SHAPES[0])
    with torch.no_grad():
        output, expected = strictly(causal)(qkv), causal(qkv)
    assert output.stride() == expected.stride() and (output - expected).norm() < 2 * ROUNDINGS * expected.norm()


@pytest.mark.parametrize(("width", "dtype"), [(16, torch.float32), (136, torch.bfloat16)])
def test_what_our_kernels_do_not_take_stays_in_pytorch(fusing, width, dtype):
    assert_agrees(compiled(causal), causal, leaves(fusing, (2, 24, 3, 2, width), dtype=dtype))
    assert {fallback.graph for fallback in minidl_torch.fallbacks()} == {"forward", "backward"}


@pytest.mark.parametrize(("keys", "width", "stays"), [(24, 64, False), (24, 96, True), (776, 16, True)])
def test_without_wgmma_wide_heads_and_long_sequences_stay_in_pytorch(fusing, monkeypatch, keys, width, stays):
    monkeypatch.setattr(attention, "_capabilities", lambda device: capabilities_of(80))
    assert_agrees(compiled(causal), causal, leaves(fusing, (1, keys, 3, 2, width)))
    assert {fallback.graph for fallback in minidl_torch.fallbacks()} == ({"forward", "backward"} if stays else set())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
)
def test_whichever_kernel_pytorch_chooses_is_replaced(cuda, backend):
    if not attention.has_kernels(cuda):
        pytest.skip("needs sm_80 or later")
    function = biased if backend == SDPBackend.EFFICIENT_ATTENTION else causal
    operands = leaves(cuda, *[(40, 49, 3, 4, 32), (1, 4, 49, 49)][: 1 + (function is biased)])
    with sdpa_kernel(backend):
        assert_agrees(strictly(function), function, operands)
