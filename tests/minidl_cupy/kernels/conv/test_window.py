"""The window family: each width of load, ragged strips, and what it leaves to others."""

import numpy as np
import pytest

from minidl.core.dtypes import float16, float32
from tests.emulator.device import AMPERE, HOPPER
from tests.minidl_cupy.kernels.conv.harness import (
    check_family,
    make_operands,
    make_problem,
    plans_of,
    reference,
    run_plan,
)

LAYERS = {
    "whole vectors": ((5, 9, 16, 32), (32, 3, 3, 32), {"padding": 1}),
    "vectors and then words": ((3, 12, 31, 24), (40, 2, 3, 24), {"padding": ((3, 0), (1, 2)), "dtype": float16}),
    "samples share a strip": ((9, 14, 14, 6), (16, 5, 5, 6), {}),
    "half a tile of channels": ((2, 7, 40, 8), (8, 3, 3, 8), {"padding": 4}),
    "1-D": ((7, 150, 4), (32, 7, 4), {"padding": 3}),
    "rows start mid-word": ((3, 21, 64, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
    "several tiles of channels": ((2, 30, 42, 3), (136, 7, 6, 3), {"stride": (3, 4), "padding": ((8, 0), (2, 9))}),
    "windows that do not overlap": ((2, 16, 280, 2), (24, 4, 4, 2), {"stride": 4}),
}


def problem_of(name, **overrides):
    input_shape, weight_shape, options = LAYERS[name]
    return make_problem("forward", input_shape, weight_shape, **options | overrides)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.needs("wgmma")
def test_sums_of_integers_and_their_statistics_are_exact(device, name):
    check_family(device, problem_of(name), "window", limit=2, bias=True, statistics=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.needs("wgmma")
def test_at_a_batch_that_fills_the_card(device, name):
    (batch, *image), weight_shape, options = LAYERS[name]
    check_family(device, make_problem("forward", (150 * batch, *image), weight_shape, **options), "window", limit=3)


@pytest.mark.parametrize("name", ["rows start mid-word", "1-D"])
@pytest.mark.needs("wgmma")
def test_a_nan_beside_the_filter_stays_out(device, name):
    problem = problem_of(name)
    operands = make_operands(problem)
    source = operands[problem.operands[0].buffer]
    source[0, ..., 20, -1] = source[1, ..., 33, 0] = source[-1, ..., -1, -1] = np.nan
    result, _ = run_plan(device, problem, plans_of(problem, device.properties, "window")[0], operands)
    expected = reference(problem, operands).astype(problem.dtype.numpy)
    assert 0 < np.isnan(expected).sum() < expected.size
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


def test_other_layers_are_left_to_other_families():
    assert plans_of(problem_of("whole vectors"), HOPPER, "window")
    assert not plans_of(problem_of("whole vectors"), AMPERE, "window")
    for options in ({"stride": 4}, {"dilation": 2}, {"dtype": float32}):
        assert not plans_of(problem_of("whole vectors", **options), HOPPER, "window")
    assert not plans_of(problem_of("rows start mid-word", stride=1), HOPPER, "window")
