"""The thin family: 1x1 layers with few source channels."""

import pytest

from minidl.core.dtypes import bfloat16, float16
from tests.cards import H200
from tests.minidl_cupy.kernels.conv.harness import check_family, make_problem, plans_of
from tests.minidl_cupy.kernels.conv.test_non_finite import check_reach, tried

# Pixels, source channels and result channels.
CASES = {
    "a part of a chunk and of a panel": ((3, 7, 5), 8, 24),
    "a short last chunk and panel": ((2, 37), 72, 144),
    "the most chunks": ((1, 2, 3, 11), 192, 32),
    "blocks side by side": ((1, 50), 136, 488),
    "one pixel": ((1, 1, 1), 32, 32),
    "many tiles for each warp": ((5, 61, 59), 16, 40),
}


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize("name", CASES)
def test_geometries(device, name, conv_pass):
    pixels, *channels = CASES[name]
    inputs, outputs = channels if conv_pass == "forward" else channels[::-1]
    dtype = bfloat16 if device.properties.has.bfloat16 and conv_pass == "forward" else float16
    problem = make_problem(conv_pass, (*pixels, inputs), (outputs, *[1] * len(pixels[1:]), inputs), dtype)
    check_family(device, problem, "thin", limit=4, bias=True, statistics=True)


@pytest.mark.gpu
@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize(("inputs", "outputs"), [(24, 144), (96, 16)])
def test_layers_that_fill_the_card(device, conv_pass, inputs, outputs):
    problem = make_problem(conv_pass, (37, 55, 57, inputs), (outputs, 1, 1, inputs), float16)
    check_family(device, problem, "thin", bias=True, statistics=True)


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
def test_a_nan_reaches_only_its_own_pixel(device, conv_pass):
    """Lanes past the last channel or pixel keep what they loaded before."""
    problem = make_problem(conv_pass, (3, 61, 59, 40), (24, 1, 1, 40), float16)
    for plan in tried(device, plans_of(problem, device.properties, "thin")):
        check_reach(device, problem, plan)


def test_an_expansion_of_few_channels_takes_it():
    problem = make_problem("forward", (64, 56, 56, 24), (144, 1, 1, 24))
    assert plans_of(problem, H200, statistics=True)[0].family == "thin"
