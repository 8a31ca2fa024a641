"""Where a tile overhangs the result, a generated epilogue still runs. Those rows must leave no trace."""

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl.core.dtypes import float32
from minidl.core.registry import use_backend
from minidl.testing.tolerances import epsilon
from tests.minidl_cupy.kernels.conv.fused import choosing_fused_plans, on_host

CHANNELS, OFFSET = 64, 1024
FAMILIES = [
    pytest.param("wgmma", marks=pytest.mark.needs("wgmma")),
    pytest.param("narrow", marks=pytest.mark.needs("cp_async")),
    "mma",
]


def upsampled(x, weight, bias=None):
    """Its phases overhang the image, so a thread's first row may be missing where later ones exist."""
    return F.conv_transpose2d(x, weight, bias, stride=2, padding=1)


def fused_and_expected(function, family, *arrays):
    chosen = []

    def choose(plans):
        chosen.extend(plan for plan in plans if plan.family == family)
        return chosen

    with choosing_fused_plans(choose):
        found = [on_host(each) for each in minidl.compile(function)(*map(minidl.tensor, arrays))]
    assert chosen
    with use_backend("numpy"):
        return found, [on_host(each) for each in function(*(minidl.tensor(array).double() for array in arrays))]


def operands():
    """Small whole numbers, whose sums float16 holds exactly."""
    draw = np.random.default_rng(0).integers
    return [draw(-1, 2, shape).astype(np.float16) for shape in ((3, CHANNELS, 5, 7), (CHANNELS, CHANNELS, 3, 3))]


@pytest.mark.parametrize("family", FAMILIES)
def test_moments_keep_their_precision_about_a_large_mean(kernel_backend, family):
    def moments(*arguments):
        y = upsampled(*arguments).float()
        return y, *minidl.var_mean(y, (0, 2, 3), correction=0)

    bias = np.full(CHANNELS, OFFSET, np.float16)
    (y, variance, mean), expected = fused_and_expected(moments, family, *operands(), bias)
    np.testing.assert_array_equal(y, expected[0])
    # Means are merged in a few steps, each of which rounds one. Sums about 0 would lose OFFSET times as much.
    mean_error = 4 * OFFSET * epsilon(float32)
    np.testing.assert_allclose(mean, expected[2], 0, mean_error)
    np.testing.assert_allclose(np.sqrt(variance), np.sqrt(expected[1]), 0, mean_error / 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_they_add_to_no_sum(kernel_backend, family):
    def summed(*arguments):
        y = upsampled(*arguments).float() + 1
        return y, y.sum((0, 2, 3))

    for found, expected in zip(*fused_and_expected(summed, family, *operands()), strict=True):
        np.testing.assert_array_equal(found, expected)
