"""The weight gradient that walks sixteen rows abreast, and leaves the padding out."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidl.core.dtypes import bfloat16, float16, float32
from tests.cards import A100, BY_ARCHITECTURE, H200, RTX_4090, RTX_5090, T4
from tests.minidl_cupy.kernels.conv.harness import check_plan, make_problem, plans_of
from tests.minidl_cupy.kernels.conv.test_non_finite import check_reach
from tests.minidl_cupy.kernels.conv.test_nvrtc import check_reports

NAME = "mma:abreast"
LAYERS = {
    "every case of a K tile": ((16, 7, 7, 64), (64, 3, 3, 64), {"padding": 1}),
    "sets of 64 images": ((128, 3, 5, 64), (64, 3, 3, 64), {"padding": 1, "splits": 2}),
    "one row, in the padding both ways": ((32, 1, 9, 64), (64, 3, 3, 64), {"padding": 1}),
    "rows of one image, and tiles that overlap": ((3, 7, 13, 72), (88, 3, 3, 72), {"padding": 1}),
    "two rows of eight images": ((24, 7, 5, 64), (64, 3, 3, 64), {"padding": (3, 1), "dilation": (3, 1), "splits": 3}),
    "runs of two lengths": ((16, 5, 14, 128), (128, 3, 3, 64), {"padding": (2, 3), "dilation": (2, 3), "groups": 2}),
    "splits within a run": ((1, 9, 41, 64), (64, 3, 3, 64), {"padding": 1, "splits": 4}),
    "empty splits": ((1, 2, 4, 64), (64, 3, 3, 64), {"padding": 1, "splits": 3}),
    "planes": ((2, 4, 3, 6, 64), (64, 2, 3, 3, 64), {"padding": ((2, 0), (1, 1), (1, 1)), "dilation": (2, 1, 1)}),
}


def check(device, problem, gpu=RTX_4090):
    (plan,) = plans_of(problem, gpu, NAME)
    check_plan(device, problem, plan)
    check_reach(device, problem, plan)
    return plan


@pytest.mark.needs("cp_async")
@pytest.mark.parametrize("name", LAYERS)
def test_it_is_exact_and_keeps_a_nan_within_its_reach(device, name):
    *shapes, options = LAYERS[name]
    plan = check(device, make_problem("weight_grad", *shapes, **options), replace(RTX_4090, sm_count=1))
    assert len(plan.launches) == 1 + ("splits" in options)


@st.composite
def layers(draw):
    dilation, splits = (draw(st.integers(1, 3)), draw(st.integers(1, 3))), draw(st.none() | st.integers(1, 5))
    batch, height = draw(st.sampled_from([1, 5, 16, 24, 32])), draw(st.integers(1, 5))
    width = 4 * dilation[1] + draw(st.integers(0, 7))
    window = {"padding": dilation, "dilation": dilation, "splits": splits}
    return make_problem("weight_grad", (batch, height, width, 64), (64, 3, 3, 64), **window)


@pytest.mark.needs("cp_async")
@settings(max_examples=15)
@given(problem=layers())
def test_drawn_layers(device, problem):
    check(device, problem)


@pytest.mark.gpu
@pytest.mark.needs("cp_async")
@pytest.mark.parametrize(("batch", "side", "dtype"), [(128, 7, bfloat16), (48, 14, float16), (5, 45, bfloat16)])
def test_at_sizes_that_fill_the_card(device, batch, side, dtype):
    problem = make_problem("weight_grad", (batch, side, side, 200), (264, 3, 3, 200), dtype, padding=1)
    assert check(device, problem, A100).launches[0].grid[0] >= 100


@pytest.mark.parametrize(
    ("gpu", "channels", "options"),
    [
        (H200, 64, {"padding": 1}),
        (T4, 64, {"padding": 1, "dtype": float16}),
        (A100, 56, {"padding": 1}),
        (A100, 68, {"padding": 1}),
        (A100, 64, {"padding": 1, "dtype": float32}),
        (A100, 64, {"padding": 1, "stride": 2}),
        (A100, 64, {"padding": ((1, 1), (2, 0))}),
        (A100, 64, {"padding": 4, "dilation": 4}),
        (A100, 64, {"padding": 1, "splits": 256}),
        (A100, 64, {"padding": 1, "partial_order": "spatial_last"}),
    ],
)
def test_other_layers_and_cards_are_not_offered_it(gpu, channels, options):
    assert not plans_of(make_problem("weight_grad", (16, 15, 15, channels), (64, 3, 3, channels), **options), gpu, NAME)


@pytest.mark.parametrize("gpu", [A100, RTX_4090, RTX_5090], ids=lambda gpu: gpu.name)
def test_it_is_chosen_where_much_is_padding(gpu):
    problem = make_problem("weight_grad", (512, 7, 7, 512), (512, 3, 3, 512), padding=1)
    assert plans_of(problem, gpu)[0].algorithm == NAME


def test_splits_that_leave_filter_rows_out_are_longer():
    def lengths(batch):
        problem = make_problem("weight_grad", (batch, 64, 64, 64), (64, 3, 3, 64), padding=12, dilation=12, splits=4)
        return np.diff(plans_of(problem, A100, NAME)[0].launches[0].params["first_k_tiles"]).tolist()

    top, second, third, bottom = lengths(8)
    assert top == bottom > 1.2 * second and second == third and 2 * (top + second) == 8 * 64 * 64 // (16 * 4)
    assert lengths(4) == [64] * 4


@pytest.mark.parametrize("architecture", [80, 89, 120])
def test_it_does_not_spill(architecture):
    problem = make_problem("weight_grad", (16, 7, 7, 64), (64, 3, 3, 64), padding=1)
    (plan,) = plans_of(problem, BY_ARCHITECTURE[architecture], NAME)
    check_reports([plan.launches[0].kernel], architecture)
