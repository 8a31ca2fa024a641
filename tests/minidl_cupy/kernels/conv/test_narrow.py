from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.core import dtypes
from minidl_cupy.kernels.conv import narrow
from minidl_cupy.kernels.conv.narrow.schedule import best_schedules
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import PASSES
from tests.emulator.device import AMPERE, BLACKWELL, HOPPER, TURING
from tests.minidl_cupy.kernels.conv.harness import (
    check_family,
    check_plan,
    make_problem,
    plans_of,
)

LAYERS = {
    "dense": ((5, 13, 19, 32), (32, 3, 3, 32), {"padding": 1}),
    "half a K step": ((3, 9, 9, 24), (40, 3, 3, 24), {"padding": ((0, 2), (1, 0))}),
    "merged groups": ((3, 14, 14, 64), (64, 3, 3, 4), {"padding": 1, "groups": 16}),
    "groups of 24": ((2, 8, 11, 120), (120, 3, 3, 24), {"padding": 1, "groups": 5}),
    "strided groups": ((3, 15, 16, 32), (32, 3, 3, 8), {"padding": 1, "stride": 2, "groups": 4}),
    "dead phases": ((2, 14, 13, 16), (16, 2, 3, 16), {"stride": (3, 2), "dilation": 2}),
    "1-D": ((5, 150, 16), (16, 5, 16), {"padding": 4, "dilation": 2}),
    "3-D": ((2, 5, 6, 7, 16), (16, 3, 3, 3, 16), {"padding": 1}),
}


def layer(name, conv_pass, **options):
    input_shape, weight_shape, window = LAYERS[name]
    return make_problem(conv_pass, input_shape, weight_shape, **window, **options)


def best_plan(problem, gpu):
    return plans_of(problem, gpu, "narrow")[0]


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.needs("cp_async")
def test_integer_sums_are_exact(device, name, conv_pass):
    check_family(device, layer(name, conv_pass), "narrow", limit=1)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.float32], ids=str)
@pytest.mark.needs("cp_async")
def test_other_dtypes_stay_within_their_error(device, dtype, conv_pass):
    check_family(device, layer("dense", conv_pass, dtype=dtype), "narrow", limit=1, integers=False)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize(("name", "dtype"), [("groups of 24", dtypes.bfloat16), ("3-D", dtypes.float32)], ids=str)
@pytest.mark.needs("cp_async")
def test_tiles_load_by_cp_async_before_hopper(device, name, dtype, conv_pass):
    problem = layer(name, conv_pass, dtype=dtype)
    plan = best_plan(problem, AMPERE)
    assert "CpAsyncLoader" in plan.launches[0].kernel.operation.name
    check_plan(device, problem, plan, integers=False)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.needs("tma")
def test_blackwell_loads_by_tma_into_its_smaller_shared_memory(device, conv_pass):
    problem = layer("dense", conv_pass)
    plan = best_plan(problem, BLACKWELL)
    assert "TmaLoader" in plan.launches[0].kernel.operation.name
    check_plan(device, problem, plan)


@pytest.mark.parametrize("name", ["half a K step", "groups of 24"])
@pytest.mark.needs("cp_async")
def test_bias_and_statistics_reach_every_channel(device, name):
    check_family(device, layer(name, "forward"), "narrow", limit=1, bias=True, statistics=True)


@pytest.mark.needs("cp_async")
def test_a_block_reuses_its_stages(device):
    problem = make_problem("forward", (40, 16, 16, 16), (16, 3, 3, 16), padding=1)
    check_plan(device, problem, best_plan(problem, replace(device.properties, sm_count=1, shared_bytes=32 << 10)))


@pytest.mark.needs("cp_async")
@pytest.mark.parametrize("conv_pass", PASSES)
def test_two_blocks_that_load_by_cp_async_share_an_sm(device, conv_pass):
    problem, gpu = layer("dense", conv_pass), replace(AMPERE, sm_count=1)
    plan = next(plan for plan in plans_of(problem, gpu, "narrow") if "-pair" in plan.algorithm)
    launch = plan.launches[0]
    assert gpu.blocks_that_fit(launch.shared_bytes) >= 2 and 2 * launch.threads <= launch.kernel.operation.THREADS
    assert launch.grid[0] * launch.grid[1] >= 2
    check_plan(device, problem, plan)


def with_small_tiles(stages):
    def schedules(*arguments):
        for each in best_schedules(*arguments):
            yield each._replace(tile=(8, each.work.stack.rows, 1, 1), stages=stages)

    return schedules


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.needs("cp_async")
def test_cp_async_runs_ahead_by_any_count_of_stages(device, stages):
    problem, gpu = layer("dense", "forward"), replace(AMPERE, sm_count=1)
    with patch("minidl_cupy.kernels.conv.narrow.best_schedules", with_small_tiles(stages)):
        plan = next(narrow.plans(problem, gpu, store_epilogue(problem)))
    assert plan.launches[0].params["pipeline"]["stages"] == stages
    check_plan(device, problem, plan)


@pytest.mark.parametrize("splits", [1, 3, 200])
@pytest.mark.needs("cp_async")
def test_forced_splits_are_honoured(device, splits):
    problem = layer("dense", "weight_grad", splits=splits)
    plan = best_plan(problem, device.properties)
    assert plan.launches[0].grid[1] == splits
    check_plan(device, problem, plan)


def test_declines_what_it_cannot_serve():
    assert not plans_of(layer("dense", "forward"), TURING, "narrow")
    assert not plans_of(layer("dense", "forward", dtype=dtypes.float32, precision="highest"), HOPPER, "narrow")
    assert not plans_of(make_problem("forward", (1, 8, 8, 19), (16, 3, 3, 19)), HOPPER, "narrow")
    assert not plans_of(make_problem("forward", (1, 1 << 28, 24), (24, 3, 24)), HOPPER, "narrow")
    assert not plans_of(make_problem("forward", (1, 8, 8, 16), (16, 3, 3, 16), stride=(1, 1 << 30)), HOPPER, "narrow")


@given(
    conv_pass=st.sampled_from(PASSES),
    gpu=st.sampled_from([HOPPER, AMPERE, BLACKWELL]),
    sizes=st.tuples(st.integers(1, 4096), st.integers(5, 600), st.integers(5, 600)),
    channels=st.sampled_from([8, 16, 24, 32]),
    groups=st.integers(1, 40),
    stride=st.integers(1, 2),
)
def test_plans_fit_the_card_at_any_size(conv_pass, gpu, sizes, channels, groups, stride):
    width = channels * groups
    problem = make_problem(conv_pass, (*sizes, width), (width, 3, 3, channels), stride=stride, groups=groups)
    launches = [plan.launches[0] for plan in plans_of(problem, gpu, "narrow")]
    assert launches
    assert all(launch.shared_bytes <= gpu.shared_bytes and launch.threads <= 512 for launch in launches)
