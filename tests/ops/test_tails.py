"""Functions keep their relative accuracy where a plain formula would cancel or overflow."""

import math

import ml_dtypes
import mpmath
import numpy as np
import pytest

import minidl
from minidl.core import dtypes

ULPS = 12  # a formula has two or three library functions, which may each be off by 4


def logit_loss(x):
    return minidl.nn.functional.binary_cross_entropy_with_logits(x, minidl.zeros_like(x), reduction="none")


def far(limits):
    return math.log(limits.max) + 0.5  # exp overflows, and half of it doesn't


def root_pi():
    return mpmath.sqrt(mpmath.pi)


# The exact function and slope, and the points to try for a dtype's limits.
CASES = {
    "erfc": (
        mpmath.erfc,
        lambda x: -2 / root_pi() * mpmath.exp(-x * x),
        lambda limits: [0, 1e-20, *np.linspace(-6, math.sqrt(-math.log(limits.tiny)), 300)],
    ),
    "erfinv": (
        mpmath.erfinv,
        None,
        lambda limits: [0, 1e-30, 1e-8, *np.linspace(-0.99, 0.99, 31), *(1 - np.geomspace(limits.eps, 0.1, 12))],
    ),
    "sigmoid": (mpmath.sigmoid, None, lambda limits: np.linspace(math.log(limits.tiny) + 0.1, 40, 500)),
    "sinh": (mpmath.sinh, mpmath.cosh, lambda limits: [0, 1e-30, -1e-4, 1, 7, -far(limits), far(limits)]),
    "cosh": (mpmath.cosh, mpmath.sinh, lambda limits: [0, 1e-30, -1e-4, 1, 7, -far(limits), far(limits)]),
    "acosh": (mpmath.acosh, lambda x: 1 / mpmath.sqrt(x * x - 1), lambda limits: [1 + limits.eps, 3, 6e4, limits.max]),
    "atanh": (mpmath.atanh, lambda x: 1 / (1 - x * x), lambda limits: [1e-30, -0.3, 1 - limits.eps]),
    "logit_loss": (
        lambda x: mpmath.log1p(mpmath.exp(x)),
        lambda x: 1 / (1 + mpmath.exp(-x)),
        lambda limits: [-80, -20, -8, 0, 8, 80],
    ),
}


def assert_accurate(name, dtype):
    value, slope, points = CASES[name]
    limits, wide = ml_dtypes.finfo(dtype.numpy), np.finfo(dtypes.compute_dtype(dtype).numpy)
    plain = type("Limits", (), {field: float(getattr(limits, field)) for field in ("eps", "tiny", "max")})
    x = minidl.tensor(np.array(points(plain), np.float64).astype(dtype.numpy), requires_grad=True)
    y = logit_loss(x) if name == "logit_loss" else getattr(x, name)()
    y.backward(minidl.ones_like(y))
    tolerance = ULPS * float(wide.eps) + plain.eps / 2
    for found, exact in (y, value), (x.grad, slope):
        if exact:
            with mpmath.workdps(40):
                expected = [float(exact(mpmath.mpf(point))) for point in x.tolist()]
            np.testing.assert_allclose(found.tolist(), expected, tolerance, plain.tiny * tolerance)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", CASES)
def test_value_and_slope_are_accurate_in_the_tails(backend, name, dtype):
    assert_accurate(name, dtype)


@pytest.mark.parametrize("dtype", [dtypes.float64, dtypes.float32], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", ["erfc", "sigmoid", "logit_loss"])
def test_kernels_keep_the_tails(kernel_backend, name, dtype):
    assert_accurate(name, dtype)


def test_the_ends_are_exact(backend):
    ends = minidl.tensor([-math.inf, 0, 1e30, math.inf, math.nan], requires_grad=True)
    ends.erfc().sum().backward()
    np.testing.assert_array_equal(ends.erfc().tolist(), [2, 1, 0, 0, math.nan])
    np.testing.assert_array_equal(ends.grad[[0, 2, 3, 4]].tolist(), [0, 0, 0, math.nan])
    np.testing.assert_array_equal(ends.sinh().tolist(), [-math.inf, 0, math.inf, math.inf, math.nan])
    np.testing.assert_array_equal(minidl.tensor([-1.0, 1, 2]).erfinv().tolist(), [-math.inf, math.inf, math.nan])


@pytest.mark.parametrize("name", ["erfc", "erfinv", "sinh", "cosh", "acosh", "atanh"])
def test_the_slope_can_be_differentiated_again(name):
    x = minidl.tensor([-0.7, 0.0, 0.4], dtype=minidl.float64) + 2 * (name == "acosh")
    assert minidl.autograd.gradgradcheck(getattr(minidl, name), (x.requires_grad_(),))
