"""Attention that models spell out. Told that the CPU has kernels, the backend finds it there too."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from minidl_torch.aten import handwritten_attention
from tests.minidl_torch.twins import compiled, need_fused_attention

ROUNDINGS = 5 * 2.0**-9  # the operands, the mask, the weights, the output and the result itself
WINDOWS, HEADS, TOKENS, WIDTH = 2, 3, 10, 8


@pytest.fixture
def fused(place, monkeypatch):
    """The calls that were put in place of a model's own."""
    need_fused_attention(place, monkeypatch)
    calls, attend = [], handwritten_attention.attend

    def counted(*arguments):
        calls.append(arguments)
        return attend(*arguments)

    monkeypatch.setattr(handwritten_attention, "attend", counted)
    return calls


def hidden(bias):
    return torch.ones_like(bias[0], dtype=torch.bool).triu(1)


def plain(q, k, v, bias):
    return F.dropout((q @ k.transpose(-2, -1) * 0.3).softmax(dim=-1), 0.5, False) @ v


def windows(q, k, v, bias):
    scores = (q * 0.3) @ k.transpose(-2, -1) + bias
    scores = scores.view(-1, WINDOWS, HEADS, TOKENS, TOKENS) + (bias[:WINDOWS, None].detach() > 1) * -100.0
    return F.softmax(scores.view(-1, HEADS, TOKENS, TOKENS), -1).matmul(v)


def scaled_after_its_bias(q, k, v, bias):
    scores = torch.matmul(q, k.mT)
    scores += bias.to(scores.dtype)
    return torch.softmax((scores / 3).float(), 3).type_as(v) @ v


def causal_and_far_from_zero(q, k, v, bias):
    """bfloat16 has steps of 8 at 1,000, and the largest entries are hidden."""
    far = bias + 1000 + 1000 * hidden(bias)
    return (0.3 * (q @ k.mT) + far).masked_fill(hidden(bias), -math.inf).softmax(-1) @ v


def with_a_learned_gain(q, k, v, bias):
    scores, mask = q @ k.mT * (bias[:, :, :1] / 8), torch.zeros_like(bias)
    mask[:, :, 2] = -100
    return (scores + mask.clone()).softmax(-1) @ v


def one_head(q, k, v, bias):
    return torch.bmm((torch.bmm(q[:, 0], k[:, 0].mT) * 0.3 + bias[0]).softmax(2), v[:, 0, :, :4]).view(-1)


def checkpointed(*operands):
    return checkpoint(windows, *operands, use_reentrant=False)


def with_its_weights(q, k, v, bias):
    weights = (q @ k.mT * 0.3).softmax(-1)
    return weights @ v + weights[..., :1]


def over_the_queries(q, k, v, bias):
    return (q @ k.mT * 0.3).softmax(-2) @ v


def with_a_gain_for_each_key(q, k, v, bias):
    return (q @ k.mT * (bias[:, :1] / 8)).softmax(-1) @ v


def negated(q, k, v, bias):
    return (q @ k.mT * -0.3).softmax(-1) @ v


def with_shared_keys(q, k, v, bias):
    return (q @ k[:, :1].mT * 0.3).softmax(-1) @ v


def with_scores_that_broadcast(q, k, v, bias):
    return (q[:, :, :1] @ k.mT * 0.3 + bias).softmax(-1) @ v


def with_scores_added_to_themselves(q, k, v, bias):
    scores = q @ k.mT * 0.1
    return (scores + scores).softmax(-1) @ v


def with_mixed_rows(q, k, v, bias):
    scores = (q @ k.mT * 0.3).view(-1, TOKENS, HEADS, TOKENS) + bias[:, 0]
    return scores.view(-1, HEADS, TOKENS, TOKENS).softmax(-1) @ v


def with_a_query_that_changes(q, k, v, bias):
    q = q.detach() + 1
    scores = q @ k.detach().mT * 0.3
    q[:, 0].neg_()
    return scores.softmax(-1) @ v


def with_weights_that_have_no_gradient(q, k, v, bias):
    with torch.no_grad():
        weights = (q @ k.mT * 0.3).softmax(-1)
    return weights @ v


def assert_agrees(function, place, batch=2 * WINDOWS, run=None):
    shapes = *[(batch, HEADS, TOKENS, WIDTH)] * 3, (HEADS, TOKENS, TOKENS)
    operands = [torch.randn(shape, device=place).bfloat16().float().requires_grad_() for shape in shapes]
    with torch.autocast(place.type, torch.bfloat16):
        output = (run or compiled(function))(*operands)
    expected, grad = function(*operands), torch.randn_like(output)
    found, exact = (
        [result, *torch.autograd.grad(result, operands, grad.to(result), materialize_grads=True)]
        for result in (output, expected)
    )
    assert output.stride() == expected.stride()
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours - theirs).norm() <= ROUNDINGS * theirs.norm()


@pytest.mark.parametrize(
    "function",
    [plain, windows, scaled_after_its_bias, causal_and_far_from_zero, with_a_learned_gain, one_head, checkpointed],
)
def test_it_is_fused_and_agrees_with_float32(fused, place, function):
    assert_agrees(function, place)
    assert fused


def test_it_is_fused_for_a_batch_that_changes(fused, place):
    for batch in (2 * WINDOWS, 3 * WINDOWS):
        fused.clear()
        assert_agrees(windows, place, batch, run := torch.compile(windows, backend="minidl"))
        assert fused
    assert_agrees(windows, place, 5 * WINDOWS, run)


@pytest.mark.parametrize(
    "function",
    [
        with_its_weights,
        over_the_queries,
        with_a_gain_for_each_key,
        negated,
        with_shared_keys,
        with_scores_that_broadcast,
        with_scores_added_to_themselves,
        with_mixed_rows,
        with_a_query_that_changes,
        with_weights_that_have_no_gradient,
    ],
)
def test_what_only_looks_like_it_is_left(fused, place, function):
    assert_agrees(function, place)
    assert not fused


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_is_fused_in_inference_on_tensors_that_were_written_before(fused, place, mode):
    with mode():
        operands = [torch.empty(2, HEADS, TOKENS, size, device=place).normal_().half() for size in (8, 8, 8, TOKENS)]
        output = compiled(scaled_after_its_bias)(*[x.mul_(1) for x in operands])
    expected = scaled_after_its_bias(*[x.float() for x in operands])
    assert fused and (output - expected).norm() <= ROUNDINGS / 8 * expected.norm()  # float16 has three more bits


def test_float32_is_left(fused, place):
    operands = [torch.randn(2, HEADS, TOKENS, WIDTH, device=place) for _ in range(4)]
    torch.testing.assert_close(compiled(plain)(*operands), plain(*operands))
    assert not fused


def test_dropout_drops_weights_and_keeps_their_mean(fused, place):
    q, v = torch.zeros(8, 4, 64, 8, device=place).bfloat16(), torch.ones(8, 4, 64, 8, device=place).bfloat16()
    output = compiled(lambda q, v: F.dropout((q @ q.mT).softmax(-1), 0.5) @ v)(q, v).float()
    deviation = 64**-0.5  # of a mean of 64 weights that are 0 or 2
    assert fused and abs(output.mean() - 1) < 5 * deviation / 2048**0.5 and 0.9 < output.std() / deviation < 1.1
