"""The general kernels, and what every family must keep: phases, splits, bias and the locality of NaN."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from minidl.core.dtypes import bfloat16, float16, float32, float64
from minidl_cupy.device.headers import declarations
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer
from minidl_cupy.kernels.conv.dispatch import plan_conv
from minidl_cupy.kernels.conv.walk import walk_of
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT
from minidl_cupy.tuning.problem import PARTIAL_ORDERS, PASSES
from tests.emulator import EmulatedDevice
from tests.minidl_cupy.kernels.conv.harness import (
    check_family,
    check_plan,
    make_operands,
    make_problem,
    plans_of,
    reference,
    run_plan,
)


def leaders(device, problem, **options):
    """Every plan on a card, and each family's best on the emulator."""
    plans = plans_of(problem, device.properties, **options)
    if isinstance(device, EmulatedDevice):
        plans = list({plan.family: plan for plan in reversed(plans)}.values())
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    return plans


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "stride", "live", "phases"),
    [((3, 3), (2, 2), 4, 4), ((3, 3), (6, 6), 9, 36), ((6, 6), (6, 6), 36, 36), ((4, 8), (4, 8), 32, 32)],
)
def test_strided_input_grad_is_one_launch_that_also_zeroes_dead_phases(device, kernel, stride, live, phases, groups):
    problem = make_problem(
        "input_grad", (2, 28, 28, 16 * groups), (16 * groups, *kernel, 16), stride=stride, padding=1, groups=groups
    )
    walk = walk_of(problem)
    assert walk.phase_count == phases
    assert math.prod(sum(bool(axis.phase(i).taps) for i in range(axis.phases)) for axis in walk.axes) == live
    for dtype in (bfloat16, float32, float64):
        assert {len(plan.launches) for plan in plans_of(replace(problem, dtype=dtype), device.properties)} == {1}
    for plan in leaders(device, problem):
        check_plan(device, problem, plan)


def test_the_phase_count_has_no_cap(device):
    problem = make_problem("input_grad", (1, 30, 30, 8), (8, 3, 2, 8), stride=(13, 11), dilation=(5, 2), padding=1)
    plan = plan_conv(problem, device.properties)
    assert walk_of(problem).phase_count == 143 and len(plan.launches) == 1
    check_plan(device, problem, plan)


@pytest.mark.needs("bfloat16")
def test_a_stride_far_beyond_the_image_costs_no_more_than_the_image(device):
    problem = make_problem("input_grad", (1, 3, 2, 8), (8, 1, 1, 8), stride=1_000_000)
    assert walk_of(problem).phase_count == 6
    check_family(device, problem, "mma", limit=1)


@pytest.mark.parametrize("out_channels", [1, 7, 20, 72])
@pytest.mark.parametrize("family", ["mma", "fma"])
@pytest.mark.needs("bfloat16")
def test_bias_is_added_for_any_channel_count(device, family, out_channels):
    check_family(device, make_problem("forward", (2, 5, 5, 8), (out_channels, 3, 3, 8)), family, limit=1, bias=True)


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.needs("bfloat16")
def test_statistics_see_each_pixel_once(device, conv_pass):
    problem = make_problem(conv_pass, (3, 11, 9, 48), (48, 3, 3, 24), stride=2, padding=1, groups=2)
    check_family(device, problem, "mma", limit=1, statistics=True)
    check_family(device, problem, "fma", statistics=True)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.needs("bfloat16")
def test_unchecked_loads_stay_in_bounds(device, conv_pass):
    problem = make_problem(conv_pass, (6, 14, 10, 144), (288, 2, 2, 72), stride=2, groups=2)
    assert walk_of(problem).in_bounds
    check_family(device, problem, "mma:128x128")


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize(
    ("input_shape", "weight_shape"), [((0, 5, 8), (8, 3, 8)), ((2, 5, 0), (8, 3, 0)), ((2, 5, 8), (0, 3, 8))]
)
def test_an_empty_sum_is_zero(device, conv_pass, input_shape, weight_shape):
    problem = make_problem(conv_pass, input_shape, weight_shape)
    result, _ = run_plan(device, problem, plan_conv(problem, device.properties), make_operands(problem))
    assert (result == 0).all()


SPLIT_SHAPES = {
    "length 1031": ((2, 1031, 3), (7, 3, 3), {"stride": 2, "dilation": 2}),
    "3-D": ((2, 5, 6, 7, 8), (16, 2, 3, 3, 4), {"padding": 1, "groups": 2}),
    "19 and 20 channels": ((3, 9, 9, 19), (20, 3, 3, 19), {"padding": 1}),
}


@pytest.mark.parametrize("order", PARTIAL_ORDERS)
@pytest.mark.parametrize("name", SPLIT_SHAPES)
@pytest.mark.needs("bfloat16")
def test_any_split_count_gives_the_weight_grad(device, name, order):
    input_shape, weight_shape, options = SPLIT_SHAPES[name]
    for splits in (None, 1, 3, 40):
        problem = make_problem("weight_grad", input_shape, weight_shape, splits=splits, partial_order=order, **options)
        check_family(device, problem, "mma:64x64")


def test_there_may_be_more_splits_than_rows_to_sum(device):
    problem = make_problem("weight_grad", (1, 3, 3, 16), (16, 2, 2, 16), splits=9)
    for plan in leaders(device, problem):
        check_plan(device, problem, plan)


@pytest.mark.parametrize("order", PARTIAL_ORDERS)
@pytest.mark.needs("bfloat16")
def test_the_partials_have_the_order_that_was_named(device, order):
    problem = make_problem("weight_grad", (1, 6, 8), (8, 3, 8), float32, splits=1, partial_order=order)
    plan, operands = plan_conv(problem, device.properties, algorithm="mma"), make_operands(problem)
    memory = {name: device.allocate(array.nbytes) for name, array in operands.items()}
    for name, array in operands.items():
        device.upload(memory[name].ptr, array)
    memory["weight"], memory["workspace"] = device.allocate(plan.workspace_bytes), device.allocate(plan.workspace_bytes)
    device.launch(plan.launches[0], {name: allocation.ptr for name, allocation in memory.items()})
    expected = reference(problem, operands)
    expected = expected if order == "channels_last" else expected.swapaxes(1, 2)
    partial = np.empty(expected.shape, np.float32)
    device.download(partial, memory["workspace"].ptr)
    assert np.array_equal(partial, expected)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("splits", [None, 2, 7])
def test_halves_of_the_sum_cancel_exactly(device, dtype, splits):
    problem = make_problem("weight_grad", (2, 32, 32, 16), (16, 1, 1, 16), dtype, splits=splits)
    x = np.full((2, 32, 32, 16), 10, dtype.numpy)
    dy = (x * np.array([1, -1]).reshape(2, 1, 1, 1)).astype(dtype.numpy)  # each sample sums to 102,400, or its negative
    for plan in leaders(device, problem):
        assert (run_plan(device, problem, plan, {"input": x, "output": dy})[0] == 0).all(), plan.algorithm


def test_two_runs_give_the_same_bits(device):
    problem = make_problem("weight_grad", (6, 12, 12, 32), (32, 3, 3, 32), float32, padding=1, splits=5)
    operands = make_operands(problem, integers=False)
    for plan in leaders(device, problem):
        first, second = (run_plan(device, problem, plan, operands)[0] for _ in range(2))
        assert first.tobytes() == second.tobytes(), plan.algorithm


def test_the_workspace_cap_binds_automatic_plans_only(device):
    automatic = make_problem("weight_grad", (256, 14, 14, 1024), (1024, 3, 3, 1024), padding=1)
    assert max(plan.workspace_bytes for plan in plans_of(automatic, device.properties)) <= WORKSPACE_LIMIT
    assert (
        plan_conv(replace(automatic, splits=8), device.properties).workspace_bytes
        == 8 * 4 * 9 * 1024**2
        > WORKSPACE_LIMIT
    )


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.needs("bfloat16")
def test_new_sizes_and_split_counts_compile_nothing(device, conv_pass, monkeypatch):
    def check(batch, size, channels, splits):
        splits = splits if conv_pass == "weight_grad" else None
        problem = make_problem(
            conv_pass, (batch, size, size, channels), (channels + 8, 3, 3, channels), padding=1, splits=splits
        )
        check_plan(device, problem, plan_conv(problem, device.properties, algorithm="mma:64x64"))

    built, load = [], device.load
    monkeypatch.setattr(device, "functions", {})
    monkeypatch.setattr(device, "load", lambda kernel, compiled: built.append(kernel) or load(kernel, compiled))
    check(1, 4, 8, 2)
    assert len(built) == (2 if conv_pass == "weight_grad" else 1)
    built.clear()
    for sizes in itertools.product((2, 3), (5, 9), (16, 72), (3, 11)):
        check(*sizes)
    assert built == []


@pytest.mark.parametrize("conv_pass", PASSES)
def test_each_precision_has_its_own_error_level(device, conv_pass):
    errors = {}
    for precision in ("high", "highest"):
        problem = make_problem(conv_pass, (2, 10, 10, 64), (64, 3, 3, 64), float32, precision=precision)
        operands = make_operands(problem, integers=False)
        expected = reference(problem, operands)
        plans = [plan for plan in leaders(device, problem) if precision == "highest" or plan.family != "fma"]
        results = [run_plan(device, problem, plan, operands)[0] for plan in plans]
        errors[precision] = [np.linalg.norm(result - expected) / np.linalg.norm(expected) for result in results]
    # Rounding two operands to 11 bits gives about 2^-11.7 of the norm; truncating them would give 2^-10.3.
    assert all(2.0**-13 < error < 2.0**-11 for error in errors["high"]), errors
    assert all(error < 2.0**-20 for error in errors["highest"]), errors


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize("family", ["mma", "fma", "wgmma"])
def test_a_nan_reaches_only_the_results_that_depend_on_it(device, conv_pass, family):
    problem = make_problem(conv_pass, (2, 7, 7, 32), (32, 3, 3, 16), padding=1, groups=2)
    operands = make_operands(problem)
    operands[problem.operands[0].buffer][0, 6, 6, 16] = np.nan
    expected = np.zeros((2, 7, 7, 32), bool)
    expected[0, 5:, 5:, 16:] = True
    for plan in leaders(device, problem, prefix=family):
        assert np.array_equal(np.isnan(run_plan(device, problem, plan, operands)[0]), expected), plan.algorithm


@pytest.mark.parametrize(("channels", "vector"), [(24, 8), (22, 2)])
@pytest.mark.needs("cp_async")
def test_cp_async_fills_the_same_tiles_as_loads_through_registers(device, channels, vector):
    problem = make_problem("input_grad", (2, 9, 9, channels), (channels, 3, 3, channels), stride=2, padding=1)
    walk, operands = walk_of(problem), make_operands(problem, integers=False)
    tiles = np.empty((2, walk.phase_count, 2, 2, 64, 64), bfloat16.numpy)  # loader, phase, step, operand
    memory = {name: device.allocate(array.nbytes) for name, array in (*operands.items(), ("tiles", tiles[0]))}
    for name, array in operands.items():
        device.upload(memory[name].ptr, array)
    code = declarations(Path(__file__).with_name("loader_probe.cuh").read_text())
    params = Fields(dy=problem.operands[0], filter=problem.operands[1], tiles=Pointer("tiles"), axes=walk.axes)
    params.update(out_channels=channels, in_channels=channels, points=2 * walk.points_per_sample, taps=9)
    for cp_async in (False, True):
        probe = code.LoaderProbe(vector, cp_async)
        launch = Launch(Kernel("loader_probe", probe), (2, walk.phase_count), probe.THREADS, params, probe.BYTES)
        device.launch(launch, {name: allocation.ptr for name, allocation in memory.items()})
        device.download(tiles[int(cp_async)], memory["tiles"].ptr)
    assert tiles[0].tobytes() == tiles[1].tobytes()
    for index, array in enumerate(operands.values()):  # every element is loaded, and nothing else but zeros
        assert set(tiles[1, :, :, index].ravel().tolist()) == {0.0, *array.ravel().tolist()}
