"""`scaled_dot_product_attention` beside PyTorch's, on a backend that runs the primitive and on one that does not."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import minidl
import minidl.nn.functional as F
from minidl.core.primitives import Attention, AttentionGrad
from minidl.numpy_backend import NumpyBackend
from tests.nn.oracle import assert_rounded, compare, host, normal


class WithoutAttention(NumpyBackend):
    name, runs_attention = "without-attention", False

    def run(self, primitive, *operands):
        assert not isinstance(primitive, Attention | AttentionGrad)
        return super().run(primitive, *operands)


@pytest.fixture(
    params=["numpy", WithoutAttention(), pytest.param("cupy", marks=pytest.mark.gpu)], ids=["numpy", "composed", "cupy"]
)
def any_backend(request):
    with minidl.use_backend(request.param):
        yield


HIDDEN = normal(2, 1, 4, 5) > -0.3
HIDDEN[0, 0, 1] = False
SAME = ((2, 3, 4, 6), (2, 3, 5, 6), (2, 3, 5, 6))
# The shapes of query, key and value, the mask, and the options.
CASES = {
    "plain": (SAME, None, {}),
    "two axes": (((4, 6), (5, 6), (5, 3)), normal(5), {}),
    "five axes that broadcast": (((2, 1, 3, 4, 6), (3, 1, 5, 6), (1, 5, 2)), normal(3, 1, 1, 5), {}),
    "one query head for all": (((2, 1, 4, 6), *SAME[1:]), normal(3, 4, 5), {}),
    "causal with more keys": (SAME, None, {"is_causal": True}),
    "causal with more queries": (((3, 7, 6), (3, 2, 6), (3, 2, 6)), None, {"is_causal": True, "scale": 2}),
    "a row with no key": (SAME, HIDDEN, {}),
    "a row of -inf": (SAME, np.where(HIDDEN, normal(4, 5), -np.inf), {}),
    "grouped": (((2, 6, 4, 6), (2, 2, 5, 6), (2, 2, 5, 3)), normal(6, 4, 5), {"enable_gqa": True}),
    "grouped unequally": (((6, 4, 6), (3, 5, 6), (2, 5, 3)), None, {"enable_gqa": True}),
    "no scale": (SAME, None, {"scale": 0.0}),
    "no keys": (((2, 4, 6), (2, 0, 6), (2, 0, 3)), None, {}),
    "no queries": (((2, 0, 6), (2, 5, 6), (2, 5, 3)), None, {}),
    "no samples": (((0, 3, 4, 6), (0, 3, 5, 6), (0, 3, 5, 6)), None, {}),
    "no width": (((2, 4, 0), (2, 5, 0), (2, 5, 3)), None, {}),
    "all dropped": (SAME, None, {"dropout_p": 1.0}),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_are_pytorchs(any_backend, name, order):
    shapes, mask, options = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    with sdpa_kernel(SDPBackend.MATH):  # the one that has second derivatives
        compare(lambda F, *given: F.scaled_dot_product_attention(*given, **options), *arrays, mask, order=order)


def test_a_mask_and_is_causal_both_apply(backend):
    def attend(F, query, key, value, mask):
        if F is torch.nn.functional:
            return F.scaled_dot_product_attention(query, key, value, mask + torch.ones(4, 5).tril().log())
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=True)

    compare(attend, *[normal(*shape, seed=seed) for seed, shape in enumerate(SAME)], normal(4, 5))


def dropped_weights(p=0.25):
    """Equal weights, shown by values that are the identity."""
    zeros = minidl.zeros(2, 3, 64, 8)
    return host(F.scaled_dot_product_attention(zeros, zeros, minidl.eye(64), dropout_p=p)) * 64 * (1 - p)


def test_dropout_is_fair_and_repeats_under_a_seed(any_backend):
    minidl.manual_seed(3)
    first, second = dropped_weights(), dropped_weights()
    minidl.manual_seed(3)
    np.testing.assert_array_equal(dropped_weights(), first)
    np.testing.assert_allclose(first, first.round(), atol=1e-6)
    deviations = (first - 0.75) / np.sqrt(0.75 * 0.25)
    neighbours = [np.roll(deviations, 1, axis) for axis in range(4)]
    for other in (1, (second - 0.75) / np.sqrt(0.75 * 0.25), *neighbours):
        assert abs((deviations * other).mean()) < 5 * np.sqrt(2 / first.size)


def test_backward_drops_what_forward_dropped(any_backend):
    def attend(*operands):
        minidl.manual_seed(0)
        return F.scaled_dot_product_attention(*operands, dropout_p=0.4)

    operands = [minidl.tensor(normal(2, 3, 2, seed=seed), requires_grad=True) for seed in range(3)]
    assert minidl.autograd.gradcheck(attend, operands) and minidl.autograd.gradgradcheck(attend, operands)


def test_a_compiled_step_has_the_eager_ones_results(backend):
    def step(qkv, bias):
        qkv.grad = bias.grad = None
        output = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), bias, dropout_p=0.2)
        output.square().sum().backward()
        return output.detach(), qkv.grad, bias.grad

    found = []
    for function in (step, minidl.compile(step)):
        minidl.manual_seed(0)
        operands = [minidl.tensor(normal(*shape), requires_grad=True) for shape in ((2, 5, 3, 2, 4), (2, 5, 5))]
        found.append([host(result) for _ in range(4) for result in function(*operands)])
    for eager, compiled in zip(*found, strict=True):
        np.testing.assert_allclose(compiled, eager, atol=1e-12)


def test_autocast_narrows_the_operands_and_nothing_else(backend):
    operands = [minidl.tensor(normal(2, 40, 16, seed=seed)).bfloat16().float() for seed in range(3)]
    with minidl.autocast(operands[0].device.type, minidl.bfloat16):
        output = F.scaled_dot_product_attention(*operands, minidl.zeros(40, 40))
    assert output.dtype is minidl.bfloat16
    assert_rounded(output, F.scaled_dot_product_attention(*[x.double() for x in operands]), roundings=2, terms=40)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.5}])
def test_the_result_has_pytorchs_strides(options):
    ours, theirs = (
        library.nn.functional.scaled_dot_product_attention(
            *library.ones(2, 4, 3, 5, 8).permute(2, 0, 3, 1, 4), **options
        )
        for library in (minidl, torch)
    )
    assert ours.stride() == theirs.stride()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": minidl.ones(2, 5, 7)}, r"key \[..., S, E\].*\(2, 5, 7\)"),
        ({"value": minidl.ones(3, 5, 6)}, "do not broadcast"),
        ({"value": minidl.ones(2, 5, 6).double()}, "same dtype.*value float64"),
        ({"attn_mask": minidl.ones(3, 2, 4, 5)}, r"attn_mask \(3, 2, 4, 5\) must broadcast.*\(2, 4, 5\)"),
        ({"attn_mask": minidl.ones(4, 5).long()}, "attn_mask must be bool.*got int64"),
        ({"dropout_p": 1.5}, "dropout_p must be between 0 and 1, got 1.5"),
        ({"query": minidl.ones(3, 4, 6), "enable_gqa": True}, "must divide the query's"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"query": minidl.ones(2, 4, 6), "key": minidl.ones(2, 5, 6), "value": minidl.ones(2, 5, 6)}
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        F.scaled_dot_product_attention(**(arguments | changes))
