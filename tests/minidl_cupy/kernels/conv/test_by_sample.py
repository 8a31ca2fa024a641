"""Statistics that are kept apart for each sample: the kernels that can, and when the compiler asks them to."""

from dataclasses import replace

import pytest

import minidl.nn.functional as F
from minidl.core.dtypes import bfloat16, float16, float32
from tests.cards import H200
from tests.emulator import EmulatedDevice
from tests.minidl_cupy.kernels.conv.fused import fused_plans
from tests.minidl_cupy.kernels.conv.harness import check_plans, make_problem, plans_of

LAYERS = {
    "tiles overhang each sample": ("wgmma", (3, 19, 17, 72), (136, 3, 3, 72), bfloat16, {"padding": 1}),
    "phases and groups": ("wgmma", (2, 15, 14, 64), (96, 3, 3, 32), float16, {"stride": 2, "groups": 2}),
    "few points and a long K": ("wgmma", (2, 5, 6, 512), (64, 1, 3, 512), bfloat16, {}),
    "patches": ("wgmma", (3, 24, 32, 8), (40, 4, 4, 8), float32, {"stride": 4}),
    "depthwise": ("depthwise:sliding", (5, 19, 13, 72), (72, 3, 3, 1), bfloat16, {"padding": 1, "groups": 72}),
    "strided depthwise": ("depthwise:sliding", (3, 30, 9, 20), (20, 5, 5, 1), float32, {"stride": 2, "groups": 20}),
}


def check_by_sample(device, name, conv_pass, sm_count, limit):
    kind, input_shape, weight_shape, dtype, options = LAYERS[name]
    problem = make_problem(conv_pass, input_shape, weight_shape, dtype, **options)
    extras = {"bias": True, "statistics": True, "samples": input_shape[0]}
    plans = plans_of(problem, replace(device.properties, sm_count=sm_count), kind, **extras)[:limit]
    assert plans
    device.prepare(plan.launches[0].kernel for plan in plans)
    check_plans(device, problem, plans, **extras)


@pytest.mark.parametrize(("conv_pass", "sm_count"), [("forward", 2), ("forward", 40), ("input_grad", 12)])
@pytest.mark.parametrize("name", LAYERS)
def test_each_slot_counts_the_pixels_of_one_sample(device, name, conv_pass, sm_count):
    if LAYERS[name][0] == "wgmma" and not device.properties.has.wgmma:
        pytest.skip("these kernels need wgmma")
    check_by_sample(device, name, conv_pass, sm_count, limit=1 if isinstance(device, EmulatedDevice) else 6)


def test_no_other_kernel_is_offered():
    problem = make_problem("forward", (4, 28, 28, 24), (24, 3, 3, 24))
    assert {plan.family for plan in plans_of(problem, H200, statistics=True, samples=4)} == {"wgmma"}
    signals = make_problem("forward", (4, 300, 24), (24, 3, 1), groups=24)  # they are the rows of one image
    assert not plans_of(signals, H200, statistics=True, samples=4)


def group_norm(x, weight):
    return F.group_norm(F.conv2d(x, weight, padding=1), 8)


def excite(x, weight):
    y = F.conv2d(x, weight, stride=2, padding=1, groups=x.shape[1]).relu()
    return y * y.mean((2, 3), keepdim=True).sigmoid()


@pytest.mark.parametrize(
    ("function", "shapes", "is_fused"),
    [
        (group_norm, ((64, 128, 64, 64), (128, 128, 3, 3)), True),
        (group_norm, ((67, 512, 32, 32), (128, 512, 3, 3)), False),  # it would leave half of the SMs idle
        (group_norm, ((64, 3, 64, 64), (128, 3, 3, 3)), False),
        (excite, ((64, 96, 112, 112), (96, 1, 3, 3)), True),
    ],
)
def test_an_epilogue_takes_them_where_that_is_estimated_to_pay(function, shapes, is_fused):
    plans = fused_plans(function, shapes, bfloat16)
    assert any(plan.statistics_slots >= shapes[0][0] for plan in plans) == is_fused
