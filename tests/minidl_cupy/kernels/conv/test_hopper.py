"""The wgmma family: every tile shape, every depth of halo, clusters, and TMA's limits."""

from dataclasses import replace

import pytest

from minidl.core.dtypes import bfloat16, float16, float32
from minidl_cupy.device.kernel import TensorMap
from minidl_cupy.tuning.problem import PASSES
from tests.emulator import HOPPER, EmulatedDevice
from tests.minidl_cupy.kernels.conv.harness import check_family, check_plan, make_problem, plans_of

CASES = {
    "strided": ((5, 19, 18, 24), (136, 3, 3, 24), bfloat16, {"stride": 2, "padding": 1}),
    "3-D grouped": ((2, 5, 9, 6, 32), (96, 2, 3, 4, 16), float16, {"stride": (1, 2, 3), "padding": 1, "groups": 2}),
    "1-D dilated": ((2, 531, 64), (72, 5, 64), bfloat16, {"dilation": 140, "padding": 150}),
    "patches": ((2, 32, 48, 3), (80, 16, 16, 3), bfloat16, {"stride": 16}),
    "strided TF32": ((3, 11, 12, 36), (132, 3, 3, 36), float32, {"stride": (2, 3), "padding": 1}),
    "3-D grouped TF32": ((2, 3, 5, 6, 48), (64, 2, 1, 3, 24), float32, {"stride": (1, 2, 2), "groups": 2}),
    "one pixel": ((1, 1, 1, 8), (8, 3, 3, 8), bfloat16, {"padding": 1}),
}


@pytest.fixture(autouse=True)
def _needs_hopper(device):
    if not device.properties.has.wgmma:
        pytest.skip("these kernels need wgmma")


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", CASES)
def test_geometries(device, name, conv_pass):
    input_shape, weight_shape, dtype, options = CASES[name]
    check_family(device, make_problem(conv_pass, input_shape, weight_shape, dtype, **options), "wgmma", limit=1)


@pytest.mark.parametrize(
    ("conv_pass", "dtype"), [*((conv_pass, bfloat16) for conv_pass in PASSES), ("weight_grad", float32)], ids=str
)
def test_every_tile_shape_with_each_depth_of_halo_in_turn(device, conv_pass, dtype):
    problem = make_problem(conv_pass, (4, 13, 12, 136), (136, 3, 3, 136), dtype, padding=1)
    by_tile = {}
    for plan in plans_of(problem, device.properties, "wgmma"):
        by_tile.setdefault(plan.launches[0].kernel, []).append(plan)
    assert len(by_tile) > 4
    device.prepare(by_tile)
    for index, plans in enumerate(by_tile.values()):
        check_plan(device, problem, plans[index % len(plans)])


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize("channels", [16, 96, 112, 128])
def test_a_last_chunk_of_each_length_leaves_the_next_group_out(device, conv_pass, channels):
    problem = make_problem(conv_pass, (3, 20, 2 * channels), (2 * channels, 2, channels), bfloat16, stride=3, groups=2)
    check_family(device, problem, "wgmma:64x64-turns", limit=1)


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_bias_and_statistics(device, conv_pass, dtype):
    problem = make_problem(conv_pass, (9, 13, 12, 72), (136, 3, 2, 72), dtype, padding=1)
    for shape in ("wgmma:64x", "wgmma:128x"):
        check_family(device, problem, shape, limit=1, bias=True, statistics=True)


def test_groups_that_begin_inside_a_line_are_estimated_to_load_slower():
    def estimate(channels):
        problem = make_problem(
            "weight_grad", (32, 14, 14, 42 * channels), (42 * 16, 3, 3, channels), bfloat16, groups=42
        )
        return plans_of(problem, replace(HOPPER, sm_count=132), "wgmma:64x192x64")[0].estimate_us

    assert estimate(24) > estimate(32)


@pytest.mark.parametrize("conv_pass", PASSES)
def test_no_box_overhangs_the_channels(conv_pass):
    """TMA would write zeros there, at a third of its speed."""
    problem = make_problem(conv_pass, (8, 20, 20, 96), (80, 3, 3, 96), padding=1)
    for plan in plans_of(problem, HOPPER, "wgmma:128x"):
        maps = [hole for _, hole in plan.launches[0].packed.holes if isinstance(hole, TensorMap)]
        for buffer in problem.operands:
            widths = {each.box[0] for each in maps if each.pointer == buffer}
            channels = problem.shape_of(buffer)[-1]
            assert sum(widths) == channels or "split" in plan.algorithm, (plan.algorithm, buffer, widths)


@pytest.mark.parametrize(("channels", "columns"), [(24, 96), (24, 288), (96, 288), (72, 576)])
def test_warpgroups_side_by_side_share_the_gradient_of_a_halo(device, channels, columns):
    """The last warpgroup has no box, and the last box of a row only two taps."""
    problem = make_problem("weight_grad", (9, 11, 12, channels), (72, 2, 5, channels), padding=(1, 4), dilation=(1, 2))
    check_family(device, problem, f"wgmma:64x{columns}x128-halo", limit=2)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_a_cluster_adds_its_blocks_splits_in_one_launch(device, conv_pass, dtype):
    """The chunks and steps are no multiple of any cluster, the last are partial, and one phase has no tap."""
    channels = {"forward": (24, 552), "input_grad": (552, 24), "weight_grad": (72, 136)}[conv_pass]
    batch, extras = (3, {"bias": True, "statistics": True}) if conv_pass != "weight_grad" else (47, {})
    problem = make_problem(
        conv_pass, (batch, 7, 5, channels[1]), (channels[0], 1, 2, channels[1]), dtype, stride=(2, 1)
    )
    plans = plans_of(problem, replace(device.properties, sm_count=132), "wgmma", **extras)
    for cluster in (2, 4, 8):
        split = [plan for plan in plans if plan.launches[0].kernel.cluster == cluster]
        assert split and all(len(plan.launches) == 1 and not plan.workspace_bytes for plan in split)
        split = [split[cluster % len(split)]] if isinstance(device, EmulatedDevice) else split
        device.prepare(plan.launches[0].kernel for plan in split)
        for plan in split:
            check_plan(device, problem, plan, **extras)


@pytest.mark.parametrize("options", [{"stride": 9}, {"padding": 129}, {"dilation": 128, "padding": 10}])
def test_problems_past_tmas_limits_go_to_other_families(options):
    problem = make_problem("forward", (1, 300, 300, 64), (64, 3, 3, 64), **options)
    families = {plan.family for plan in plans_of(problem, HOPPER)}
    assert "mma" in families and "wgmma" not in families


SHIFTED = {
    "16 channels": ((3, 21, 35, 16), (16, 3, 3, 16), bfloat16, {"padding": 1}),
    "short chunks": ((4, 9, 17, 24), (56, 3, 3, 24), float16, {"padding": (2, 0)}),
    "several chunks": ((2, 7, 12, 72), (104, 2, 3, 72), bfloat16, {"padding": (0, 4)}),
    "5x4 in groups": ((3, 11, 19, 24), (72, 5, 4, 8), bfloat16, {"padding": 2, "groups": 3}),
    "3-D in groups": ((2, 4, 6, 18, 64), (48, 3, 3, 2, 32), float16, {"padding": 1, "groups": 2}),
    "one pixel": ((1, 1, 1, 8), (8, 3, 3, 8), bfloat16, {"padding": 1}),
}


@pytest.mark.parametrize("name", SHIFTED)
def test_weight_gradient_with_both_operands_shifted(device, name):
    input_shape, weight_shape, dtype, options = SHIFTED[name]
    problem = make_problem("weight_grad", input_shape, weight_shape, dtype, **options)
    check_family(device, problem, "wgmma:shifted", limit=2)
