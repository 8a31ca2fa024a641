from dataclasses import replace

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from minidl.core.dtypes import float16, float32
from minidl_cupy.kernels.conv import rolling
from minidl_cupy.kernels.conv.dispatch import plan_conv
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import PASSES
from tests.cards import BY_ARCHITECTURE, H200
from tests.emulator import EmulatedDevice
from tests.minidl_cupy.kernels.conv.harness import check_plans, make_problem, plans_of, summing_epilogue
from tests.minidl_cupy.kernels.conv.test_non_finite import check_reach

on_the_card = pytest.mark.gpu
LAYERS = {
    "dense": ((5, 7, 37, 32), (32, 3, 3, 32), {"padding": 1}),
    "odd octets": ((3, 6, 31, 24), (8, 3, 3, 24), {"padding": 1, "dtype": float16}),
    "five octets": ((3, 6, 31, 24), (40, 3, 3, 24), {"padding": 1, "dtype": float16}),
    "groups of 16": ((6, 5, 14, 64), (64, 3, 3, 16), {"padding": 1, "groups": 4}),
    "groups of 24": ((2, 5, 28, 72), (72, 3, 3, 24), {"padding": 1, "groups": 3}),
    "groups of 4": ((3, 5, 23, 88), (88, 3, 3, 4), {"padding": 1, "groups": 22}),
    "groups of 2": ((3, 5, 23, 16), (16, 2, 4, 2), {"padding": ((1, 3), (0, 2)), "groups": 8}),
    "depthwise": ((3, 5, 23, 32), (32, 3, 3, 1), {"padding": 1, "groups": 32}),
    "5x5 with no padding": ((2, 9, 150, 8), (16, 5, 5, 8), {}),
    "3-D": ((2, 4, 5, 21, 16), (16, 3, 3, 3, 16), {"padding": 1}),
    "large": ((8, 200, 200, 32), (32, 3, 3, 32), {"padding": 1}),
    "large groups": ((96, 28, 28, 216), (216, 3, 3, 24), {"padding": 1, "groups": 9}),
    "large merged groups": ((64, 56, 56, 128), (128, 3, 3, 4), {"padding": 1, "groups": 32}),
}


def unlike_plans(device, monkeypatch, problem, epilogue):
    """The best, and then those that bring a value of a block's shape that no better one has."""
    monkeypatch.setattr(rolling, "_OFFERED", None)
    seen, plans = set(), []
    for plan in rolling.plans(problem, device.properties, epilogue):
        traits = set(enumerate(plan.algorithm.partition("-")[0].split("x"))) | {"wgmma" in plan.algorithm}
        plans += [plan] * (not traits <= seen)
        seen |= traits
    plans = plans[:4] if isinstance(device, EmulatedDevice) else plans
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    return plans


def marks_of(name):
    # Without wgmma, no registers hold five octets' filter beside the statistics.
    return [on_the_card] * ("large" in name) + [pytest.mark.needs("wgmma")] * (name == "five octets")


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in LAYERS])
@pytest.mark.needs("cp_async")
def test_blocks_of_every_shape_are_exact(device, monkeypatch, name, conv_pass):
    input_shape, weight_shape, options = LAYERS[name]
    problem = make_problem(conv_pass, input_shape, weight_shape, **options)
    bias, statistics = conv_pass == "forward", conv_pass != "weight_grad"
    epilogue = summing_epilogue(problem, bias) if statistics else store_epilogue(problem)
    plans = unlike_plans(device, monkeypatch, problem, epilogue)
    assert plans
    check_plans(device, problem, plans, bias=bias, statistics=statistics)


@pytest.mark.needs("wgmma")
def test_wgmma_takes_a_filter_that_no_registers_hold(device):
    problem = make_problem("forward", (1, 3, 4, 19, 96), (8, 3, 3, 3, 96), padding=1)
    plans = [plan for plan in plans_of(problem, device.properties, "rolling") if plan.algorithm.endswith("wgmma")]
    assert plans
    check_plans(device, problem, plans[:2])


_PADDING = st.tuples(st.integers(0, 2), st.integers(0, 4))


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    conv_pass=st.sampled_from(PASSES),
    group=st.sampled_from([1, 8]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 140)),
    padding=st.tuples(_PADDING, _PADDING),
    sm_count=st.sampled_from([1, 3, 40]),
)
@pytest.mark.needs("cp_async")
def test_strips_cover_any_size_and_padding_however_they_are_shared_out(
    device, conv_pass, group, size, padding, sm_count
):
    assume(all(length + sum(pads) >= 3 for length, pads in zip(size[1:], padding, strict=True)))
    problem = make_problem(conv_pass, (*size, 8), (8, 3, 3, group), padding=padding, groups=8 // group)
    gpu = replace(device.properties, sm_count=sm_count)
    check_reach(device, problem, plans_of(problem, gpu, "depthwise:banded" if group == 1 else "rolling")[0])


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("gpu", [H200, BY_ARCHITECTURE[80], BY_ARCHITECTURE[89]], ids=lambda gpu: gpu.name)
def test_no_more_blocks_fit_an_sm_than_were_planned_for(gpu, conv_pass):
    problem = make_problem(conv_pass, (64, 28, 28, 256), (256, 3, 3, 8), padding=1, groups=32)
    launches = [plan.launches[0] for plan in plans_of(problem, gpu, "rolling")]
    assert launches
    assert all(gpu.blocks_that_fit(each.shared_bytes) == each.kernel.operation.MIN_BLOCKS for each in launches)


@pytest.mark.parametrize("conv_pass", PASSES)
def test_a_large_grouped_layer_takes_them(conv_pass):
    problem = make_problem(conv_pass, (96, 40, 40, 256), (256, 3, 3, 8), padding=1, groups=32)
    assert plan_conv(problem, H200).family == "rolling"


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("channels", [192, 264, 768])
def test_lopsided_groups_are_planned(conv_pass, channels):
    problem = make_problem(conv_pass, (2, 9, 9, 12 * channels), (12 * 8, 3, 3, channels), groups=12)
    assert all(plan.launches[0].shared_bytes <= H200.shared_bytes for plan in plans_of(problem, H200))


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"padding": 3}, {"dtype": float32}], ids=str)
def test_other_layers_are_left_to_other_families(options):
    assert not plans_of(make_problem("forward", (4, 20, 20, 16), (16, 3, 3, 16), **options), H200, "rolling")
