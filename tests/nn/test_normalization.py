import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from minidl import nn
from tests.nn.oracle import assert_close, assert_rounded, compare, compare_modules, host, leaves, normal

pytestmark = pytest.mark.usefixtures("backend")

NORMS = {
    "batch": lambda F, x, w, b: F.batch_norm(x, None, None, w, b, True, eps=1e-3),
    "instance": lambda F, x, w, b: F.instance_norm(x, weight=w, bias=b, eps=1e-3),
    "group": lambda F, x, w, b: F.group_norm(x, 2, w, b, 1e-3),
    "layer": lambda F, x, w, b: F.layer_norm(x.movedim(1, -1), x.shape[1:2], w, b, 1e-3),
}


@pytest.mark.parametrize("norm", NORMS)
@given(spatial=st.sampled_from([(3,), (2, 3), (2, 1, 3)]), affine=st.sampled_from([2, 1, 0]), order=st.integers(1, 2))
def test_values_and_two_derivatives_match_pytorch(norm, spatial, affine, order):
    weight, bias = (normal(4, seed=seed) if seed <= affine else None for seed in (1, 2))
    compare(lambda F, *tensors: NORMS[norm](F, *tensors).sin(), normal(3, 4, *spatial), weight, bias, order=order)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda nn: nn.BatchNorm1d(3), (4, 3)),
        (lambda nn: nn.BatchNorm1d(3, affine=False, momentum=0.3), (4, 3, 5)),
        (lambda nn: nn.BatchNorm2d(3, momentum=None), (4, 3, 2, 5)),
        (lambda nn: nn.BatchNorm2d(3), (0, 3, 2, 5)),
        (lambda nn: nn.BatchNorm3d(3, track_running_stats=False), (2, 3, 2, 2, 2)),
        (lambda nn: nn.InstanceNorm1d(3), (3, 5)),
        (lambda nn: nn.InstanceNorm2d(3, affine=True, track_running_stats=True), (4, 3, 2, 5)),
        (lambda nn: nn.InstanceNorm3d(3, affine=True), (2, 3, 2, 2, 2)),
        (lambda nn: nn.GroupNorm(2, 6), (4, 6)),
        (lambda nn: nn.LayerNorm((2, 5)), (4, 3, 2, 5)),
        (lambda nn: nn.LayerNorm(5, bias=False), (5,)),
        (lambda nn: nn.LocalResponseNorm(4, alpha=0.5), (2, 6, 2, 3)),
    ],
)
def test_layers_and_running_statistics_match_pytorch(build, shape):
    compare_modules(build, 3 + 2 * normal(*shape))


def test_batch_norm_is_accurate_far_from_zero():
    input = (1000 + 0.1 * normal(16, 3, 16, 16)).astype(np.float32)
    layer = nn.BatchNorm2d(3, momentum=1.0)
    output = host(layer(minidl.tensor(input)))
    exact = input.astype(np.float64)
    # Partial means are rounded at 1000, which costs (mean / deviation) roundings. E[x²] - E[x]² costs that squared.
    np.testing.assert_allclose(host(layer.running_var), exact.var((0, 2, 3), ddof=1), rtol=1e4 * 2.0**-24)
    expected = (exact - exact.mean((0, 2, 3), keepdims=True)) / np.sqrt(exact.var((0, 2, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(output, expected, atol=3 * 1e4 * 2.0**-24)  # three roundings at mean / deviation


@pytest.mark.parametrize("dtype", [minidl.float16, minidl.bfloat16])
def test_16_bit_batch_norm_sums_in_float32_and_rounds_once(dtype):
    input = minidl.tensor(5 + normal(16, 8, 24, 24)).to(dtype).requires_grad_()
    gradient = minidl.tensor(1 + normal(16, 8, 24, 24, seed=1)).to(dtype)
    ours, theirs, (exact,) = nn.BatchNorm2d(8), torch.nn.BatchNorm2d(8).double(), leaves(torch, [host(input)])
    output, expected = ours(input), theirs(exact)
    output.backward(gradient)
    expected.backward(torch.tensor(host(gradient)))
    assert output.dtype is dtype and ours.weight.grad.dtype is minidl.float32
    for got, wanted in ((output, expected), (input.grad, exact.grad), (ours.bias.grad, theirs.bias.grad)):
        assert_rounded(got, wanted, terms=16 * 24 * 24)


def test_a_nan_stays_in_its_channel():
    input = normal(3, 4, 2, 3)
    input[0, 1, 0, 0] = np.nan
    compare(NORMS["batch"], input, normal(4), normal(4, seed=1))


def test_one_value_per_channel_raises_in_training_and_changes_nothing():
    layer, input = nn.BatchNorm2d(3), minidl.ones(1, 3, 1, 1)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(input)
    assert layer.num_batches_tracked.item() == 0
    assert layer.eval()(input).shape == input.shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.BatchNorm2d(3)(x), RuntimeError, r"needs a weight of shape \(4,\)"),
        (lambda x: nn.BatchNorm1d(4)(x), ValueError, "expected 2D or 3D"),
        (lambda x: nn.BatchNorm2d(4)(x.double()), RuntimeError, "but the input is float64"),
        (lambda x: F.batch_norm(x, None, None), RuntimeError, "running_mean and running_var"),
        (lambda x: F.group_norm(x, 3), RuntimeError, "must divide"),
        (lambda x: F.layer_norm(x, (4,)), RuntimeError, "must end in"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(minidl.zeros(2, 4, 3, 3))


@pytest.mark.parametrize("options", [{}, {"eps": 0.1, "elementwise_affine": False}])
def test_rms_norm_matches_pytorch(backend, options):
    compare_modules(lambda nn: nn.RMSNorm((3, 4), **options), normal(2, 3, 4))
    compare(lambda F, x, weight: F.rms_norm(x, [4], weight), normal(3, 4), normal(4), order=2)


def test_rms_norm_of_half_precision_neither_overflows_nor_takes_a_large_eps(backend):
    values = [[300.0, -400.0], [3e-3, 4e-3]]
    ours, theirs = (each.nn.functional.rms_norm(each.tensor(values).half(), [2]) for each in (minidl, torch))
    assert_close(ours, theirs, 2**-10)
