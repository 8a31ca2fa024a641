import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

import minidl
from minidl import nn
from tests.nn.oracle import assert_close, host

pytestmark = pytest.mark.usefixtures("backend")


def assert_same_distribution(draw):
    samples = []
    for library in (minidl, torch):
        library.manual_seed(0)
        samples.append(host(draw(library)).ravel())
    assert ks_2samp(*samples).pvalue > 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -2, "b": 3}),
        ("normal_", {"mean": 1, "std": 0.5}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": -1, "a": 0.5, "b": 1}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 0.7}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("orthogonal_", {"gain": 2}),
    ],
)
def test_random_fills_have_pytorchs_distribution(name, options):
    assert_same_distribution(
        lambda library: getattr(library.nn.init, name)(library.nn.Parameter(library.empty(64, 32, 3, 3)), **options)
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda nn: nn.Conv2d(32, 128, 3, groups=2).weight,
        lambda nn: nn.Conv1d(2, 8192, 3).bias,
        lambda nn: nn.ConvTranspose2d(16, 64, 3).weight,
        lambda nn: nn.Linear(64, 256).weight,
        lambda nn: nn.Embedding(64, 256).weight,
    ],
)
def test_layers_start_with_pytorchs_distribution(draw):
    assert_same_distribution(lambda library: draw(library.nn))


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("constant_", (2,), (3,)),
        ("ones_", (), ()),
        ("zeros_", (2,), ()),
        ("eye_", (2, 3), ()),
        ("dirac_", (6, 2, 3, 4), (2,)),
    ],
)
def test_fixed_fills_match_pytorch(name, shape, arguments):
    assert_close(*[getattr(library.nn.init, name)(library.rand(shape), *arguments) for library in (minidl, torch)], 0)


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal_gives_unit_singular_values(shape):
    matrix = host(nn.init.orthogonal_(minidl.empty(shape, dtype=minidl.float64))).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svdvals(matrix), 1)


@pytest.mark.parametrize("name", ["conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"])
def test_gains_match_pytorch(name):
    assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))
