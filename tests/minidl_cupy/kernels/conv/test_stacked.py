"""The forward pass and the input gradient that stack eight images, and leave the padding out."""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from minidl.core.dtypes import bfloat16, float16, float32
from minidl_cupy.kernels.conv.implicit_gemm import stacked
from minidl_cupy.kernels.conv.walk import walk_of
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from tests.cards import A100, BY_ARCHITECTURE, H200, RTX_4090, RTX_5090, T4
from tests.minidl_cupy.kernels.conv.harness import check_plan, make_problem, plans_of, summing_epilogue
from tests.minidl_cupy.kernels.conv.test_non_finite import check_reach
from tests.minidl_cupy.kernels.conv.test_nvrtc import check_reports

NAME, PASSES = "mma:stacked", ("forward", "input_grad")
SAME = {"padding": 1}
# With the tiles of the two passes.
LAYERS = {
    "a whole image": ((11, 7, 7, 72), (88, 3, 3, 72), SAME, "8x7x7", "8x7x7"),
    "mirrored panes of an odd size": ((8, 13, 5, 64), (64, 3, 3, 64), SAME, "8x7x5", "8x7x5"),
    "several stacks, in groups": ((27, 3, 3, 128), (128, 3, 3, 64), {**SAME, "groups": 2}, "32x3x3", "32x3x3"),
    "panes with a halo": ((8, 3, 19, 64), (64, 3, 3, 64), SAME, "8x3x7", "8x3x7"),
    "an even filter's stride": ((8, 8, 8, 64), (64, 4, 4, 64), {**SAME, "stride": 2}, "8x4x4", "8x4x4"),
    "a stride that overhangs": ((9, 7, 10, 64), (64, 3, 3, 64), {**SAME, "stride": 2}, "8x4x5", "8x4x6"),
    "dilation": ((8, 6, 5, 64), (64, 3, 2, 64), {"padding": (2, (1, 2)), "dilation": (2, 3)}, "8x3x5", "8x3x5"),
    "one dimension": ((16, 9, 64), (64, 5, 64), {"padding": 2}, "16x1x9", "16x1x9"),
    "planes": (
        (3, 5, 4, 4, 64),
        (64, 2, 3, 3, 64),
        {"padding": ((2, 0), 1, 1), "dilation": (2, 1, 1)},
        "8x4x4",
        "8x4x4",
    ),
}


def all_plans(problem, gpu, epilogue):
    """Whatever they cost."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacked, "_OFFERED", None)
        return {plan.algorithm: plan for plan in stacked.plans(problem, gpu, epilogue, walk_of(problem))}


@pytest.mark.needs("cp_async")
@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_it_is_exact_and_keeps_a_nan_within_its_reach(device, name, conv_pass):
    input_shape, weight_shape, options, *tiles = LAYERS[name]
    problem, bias = make_problem(conv_pass, input_shape, weight_shape, **options), conv_pass == "forward"
    plans = all_plans(problem, replace(RTX_4090, sm_count=1), summing_epilogue(problem, bias))
    plan = plans[f"{NAME}-{tiles[PASSES.index(conv_pass)]}"]
    check_plan(device, problem, plan, bias=bias, statistics=True)
    check_reach(device, problem, plan, bias=bias)


@st.composite
def layers(draw):
    def pair(low, high):
        return draw(st.integers(low, high)), draw(st.integers(low, high))

    kernel, dilation, padding = pair(1, 4), pair(1, 2), (pair(0, 2), pair(0, 2))
    padding = tuple((before, before) for before, _ in padding) if draw(st.booleans()) else padding
    sizes = [
        max((k - 1) * d + 1 - sum(p), 1) + draw(st.integers(0, 11))
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    shapes = (draw(st.sampled_from([5, 8, 19])), *sizes, 64), (64, *kernel, 64)
    return make_problem(draw(st.sampled_from(PASSES)), *shapes, stride=pair(1, 2), padding=padding, dilation=dilation)


@pytest.mark.needs("cp_async")
@settings(max_examples=10)
@given(problem=layers(), data=st.data())
def test_drawn_layers(device, problem, data):
    plans = all_plans(problem, replace(RTX_4090, sm_count=2), store_epilogue(problem))
    assume(plans)
    check_plan(device, problem, plans[data.draw(st.sampled_from(list(plans)))])


@pytest.mark.gpu
@pytest.mark.needs("cp_async")
@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize(
    ("batch", "size", "dtype"), [(700, (7, 7), bfloat16), (110, (14, 14), float16), (45, (5, 8, 8), bfloat16)]
)
def test_at_sizes_that_fill_the_card(device, conv_pass, batch, size, dtype):
    problem = make_problem(conv_pass, (batch, *size, 136), (200, *[3] * len(size), 136), dtype, padding=1)
    plan = plans_of(problem, RTX_4090, NAME, statistics=True)[0]
    check_plan(device, problem, plan, statistics=True)
    assert plan.launches[0].grid[0] >= 100


@pytest.mark.parametrize(
    ("gpu", "input_shape", "options"),
    [
        (H200, (16, 7, 7, 64), SAME),
        (T4, (16, 7, 7, 64), {**SAME, "dtype": float16}),
        (A100, (16, 7, 7, 56), SAME),
        (A100, (16, 7, 7, 68), SAME),
        (A100, (16, 7, 7, 64), {**SAME, "dtype": float32}),
        (A100, (4, 7, 7, 64), SAME),
        (A100, (16, 7, 7, 64), {}),
        (A100, (16, 7, 7, 64), {"padding": 3}),
        (A100, (16, 56, 56, 64), SAME),
    ],
)
def test_other_layers_and_cards_are_not_offered_it(gpu, input_shape, options):
    assert not plans_of(make_problem("forward", input_shape, (64, 3, 3, input_shape[-1]), **options), gpu, NAME)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("gpu", [A100, RTX_4090, RTX_5090], ids=lambda gpu: gpu.name)
def test_it_is_chosen_where_much_is_padding(gpu, conv_pass):
    problem = make_problem(conv_pass, (2048, 4, 4, 512), (512, 3, 3, 512), padding=1)
    assert plans_of(problem, gpu)[0].algorithm.startswith(NAME)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("architecture", [80, 89, 120])
def test_the_largest_panes_do_not_spill(architecture, conv_pass):
    problem = make_problem(conv_pass, (16, 16, 16, 64), (64, 3, 3, 64), padding=1)
    plans = all_plans(problem, BY_ARCHITECTURE[architecture], store_epilogue(problem))
    check_reports([plans[f"{NAME}-8x8x8"].launches[0].kernel], architecture)
