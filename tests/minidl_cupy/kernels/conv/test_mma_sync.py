"""The `mma` family as it is planned for cards without wgmma. Any card with their instructions can run those plans.

MINIDL_COMPILE_ALL=1 runs and compiles every tile of every pass, for each size of shared memory.
"""

import re
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from minidl.core.dtypes import bfloat16, float16, float32
from minidl.core.registry import use_backend
from minidl_cupy.executor.backend import CupyBackend
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.kernels.conv.implicit_gemm.trim import trimmed_share
from minidl_cupy.kernels.conv.walk import walk_of
from minidl_cupy.kernels.matmul.block_mma import blocks_together, has_tensor_cores, takes_wide_layers
from minidl_cupy.tuning.problem import PASSES
from tests.cards import A100, B200, BY_ARCHITECTURE, H200, RTX_4090, RTX_5090, T4
from tests.emulator import AMPERE, EmulatedDevice, emulated_device
from tests.minidl_cupy.kernels.conv.drawn import draw_problem
from tests.minidl_cupy.kernels.conv.fused import choosing_fused_plans, on_host
from tests.minidl_cupy.kernels.conv.harness import check_plan, check_plans, make_problem, plans_of
from tests.minidl_cupy.kernels.conv.test_non_finite import check_reach
from tests.minidl_cupy.kernels.conv.test_nvrtc import EVERY_VARIANT, check_reports
from tests.minidl_cupy.kernels.matmul import harness as matmul


def runnable(device, dtype, plans):
    """Skips where the card cannot stand in for the one that was planned for."""
    gpu = device.properties
    for launch in (plan.launches[0] for plan in plans):
        is_stacked = launch.kernel.name.endswith("stacked")
        mma = SimpleNamespace(CP_ASYNC=True, TMA=False) if is_stacked else launch.kernel.operation["BlockMma"]
        if (
            launch.shared_bytes > gpu.shared_bytes
            or not has_tensor_cores(gpu, dtype)
            or (mma.CP_ASYNC and not gpu.has.cp_async)
            or (mma.TMA and not gpu.has.tma)
        ):
            pytest.skip("this card cannot run the other one's plans")
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    return plans


def matching(plans, pattern):
    found = [plan for plan in plans if re.fullmatch(pattern, plan.algorithm)]
    assert found, [plan.algorithm for plan in plans]
    return found


def check_layer(device, gpu, problem, pattern, **options):
    plans = runnable(device, problem.dtype, matching(plans_of(problem, gpu, **options), pattern))
    check_plans(device, problem, plans, **options)


def check_product(device, gpu, problem, pattern, kind):
    plans = runnable(device, problem.dtype, matching(matmul.plans_of(problem, gpu, kind), pattern))
    matmul.check_plans(device, problem, plans, kind)


# Tiles overhang on every side, and K tiles straddle the taps.
WIDE = (2, 13, 11, 136), (136, 3, 2, 136), {"padding": (1, 2), "dilation": (1, 2)}
STRIDED = (2, 23, 13, 72), (136, 3, 3, 72), {"padding": 1, "stride": 2}
GROUPED_3D = (1, 5, 6, 7, 48), (80, 2, 3, 3, 24), {"padding": 1, "groups": 2, "stride": (1, 2, 1)}
FEW_PIXELS = (1, 5, 4, 272), (48, 3, 3, 136), {"padding": 1, "groups": 2}
# Tiles begin within rows, and the second's taps reach past a whole row.
SAME = (3, 13, 11, 96), (160, 3, 3, 96), {"padding": 1}
SAME_1D = (40, 5, 32), (64, 5, 32), {"padding": 12, "dilation": 6}
SAME_3D = (1, 5, 6, 7, 256), (64, 3, 2, 3, 128), {"padding": (1, 0, 2), "dilation": (1, 1, 2), "groups": 2}
DEAD_PHASES = (3, 13, 11, 128), (192, 2, 3, 128), {"padding": 1, "stride": (3, 2)}
LAYERS = [
    (A100, "forward", bfloat16, SAME, "mma:256x128-halo", {"bias": True, "statistics": True}),
    (RTX_4090, "input_grad", float16, SAME, "mma:384x64-halo", {"statistics": True}),
    (A100, "input_grad", bfloat16, SAME_1D, "mma:256x32-halo", {}),
    (RTX_4090, "forward", bfloat16, SAME_3D, r"mma:256x32-halo-split\d+", {"bias": True}),
    (RTX_5090, "forward", bfloat16, SAME, "mma:256x128-tma", {"bias": True, "statistics": True}),
    (RTX_5090, "input_grad", float16, DEAD_PHASES, "mma:128x192-tma", {"statistics": True}),
    (B200, "weight_grad", bfloat16, DEAD_PHASES, "mma:192x128-tma", {}),
    (A100, "forward", bfloat16, WIDE, "mma:128x256", {"bias": True, "statistics": True}),
    (RTX_4090, "input_grad", float32, STRIDED, "mma:128x128", {}),
    (RTX_4090, "weight_grad", bfloat16, WIDE, "mma:256x128", {}),
    (A100, "input_grad", bfloat16, WIDE, "mma:128x192", {"statistics": True}),
    (A100, "weight_grad", float16, WIDE, "mma:192x128", {}),
    (RTX_4090, "input_grad", bfloat16, STRIDED, "mma:128x128-lone", {"statistics": True}),
    (RTX_4090, "forward", float16, STRIDED, "mma:320x64", {"bias": True}),
    (RTX_5090, "forward", bfloat16, FEW_PIXELS, r"mma:128x16-split\d+", {"bias": True}),
    (T4, "input_grad", float16, STRIDED, "mma:256x128", {"statistics": True}),
    (T4, "weight_grad", float16, GROUPED_3D, "mma:64x128", {}),
]
PRODUCTS = [
    (RTX_5090, (264, 280, 200), "kt", bfloat16, "mma:128x256-tma", "sums"),
    (B200, (264, 136, 200), "tk", float16, "mma:192x128-tma", "bias"),
    (RTX_4090, (264, 136, 200), "tk", bfloat16, "mma:256x128", "sums"),
    (T4, (67, 70, 131), "kt", float16, "mma:64x64", "bias"),
]


def small(gpu):
    """Few SMs, so that small problems need not split K."""
    return replace(gpu, sm_count=2)


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: f"{case[0].name}-{case[1]}-{case[4]}")
def test_each_kind_of_convolution_is_exact(device, case):
    gpu, conv_pass, dtype, (*shapes, window), pattern, options = case
    problem = make_problem(conv_pass, *shapes, dtype, **window)
    check_layer(device, gpu if "split" in pattern else small(gpu), problem, pattern, **options)


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize(
    ("gpu", "input_shape", "channels", "dilation", "pattern"),
    [
        (A100, (2, 16, 24), 40, (7, 2), "mma:128x64"),  # samples take turns, and K tiles straddle the taps
        (RTX_4090, (2, 19, 23), 64, (12, 3), "mma:128x64-halo"),  # tiles straddle the samples
        (RTX_5090, (2, 3, 12, 16), 128, (1, 1, 1), "mma:192x128-tma"),
    ],
)
def test_tiles_leave_out_the_filter_rows_in_the_padding(
    device, conv_pass, gpu, input_shape, channels, dilation, pattern
):
    shapes = (*input_shape, channels), (channels, *[3] * len(dilation), channels)
    problem = make_problem(conv_pass, *shapes, padding=dilation, dilation=dilation)
    (plan,) = runnable(device, bfloat16, matching(plans_of(problem, small(gpu), statistics=True), pattern))
    operation = plan.launches[0].kernel.operation
    assert (operation["Product"] if "tma" in pattern else operation)["TRIMS"]
    check_plan(device, problem, plan, statistics=True)


@pytest.mark.parametrize("stride", [(1, 2), (2, 2), (3, 1)])
def test_phases_that_rotate_are_each_taken_once(device, stride):
    problem = make_problem("input_grad", (12, 18, 18, 32), (16, 3, 3, 32), float16, padding=1, stride=stride)
    gpu = replace(A100, sm_count=stride[0] * stride[1])
    (plan,) = runnable(device, float16, matching(plans_of(problem, gpu), "mma:64x64"))
    launch = plan.launches[0]
    assert launch.params["scheduler"]["work_tiles"] > 2 * launch.grid[0]
    check_plan(device, problem, plan)


def test_the_busiest_sm_decides_what_trimming_saves():
    def share(dilation, sm_count):
        problem = make_problem("forward", (8, 64, 64, 64), (64, 3, 3, 64), padding=dilation, dilation=dilation)
        mma = SimpleNamespace(TILE_M=256)
        return trimmed_share(problem, replace(A100, sm_count=sm_count), mma, walk_of(problem), 128)

    # Of an image's 16 tiles, 6 lack a row at dilation 12, and all at 36.
    assert [share(12, 8), share(12, 128), share(36, 128), share(1, 8)] == pytest.approx([7 / 8, 1, 2 / 3, 1])


@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: f"{case[0].name}-{case[4]}")
def test_each_kind_of_product_is_exact(device, case):
    gpu, sizes, majors, dtype, pattern, kind = case
    check_product(device, small(gpu), matmul.make_problem(*sizes, majors, dtype), pattern, kind)


def test_a_generated_epilogue_runs_after_a_split_of_k(device):
    def block(x, weight, bias):
        return (F.conv2d(x, weight, bias, padding=1) + x).relu()

    device = emulated_device(replace(AMPERE, sm_count=82)) if isinstance(device, EmulatedDevice) else device
    if not takes_wide_layers(device.properties):
        pytest.skip("this card splits K in other kernels")
    draw = np.random.default_rng(0).integers
    arrays = [draw(-1, 2, shape).astype(np.float16) for shape in ((1, 128, 3, 4), (128, 128, 3, 3), (128,))]
    chosen = []

    def choose(plans):
        chosen.extend(matching(plans, r"mma:64x64-split\d+"))
        return chosen

    with use_backend(CupyBackend(device)), choosing_fused_plans(choose):
        found = on_host(minidl.compile(block)(*map(minidl.tensor, arrays)))
    assert chosen
    with use_backend("numpy"):
        np.testing.assert_array_equal(found, on_host(block(*map(minidl.tensor, arrays))))


EVERY = [(A100, bfloat16), (A100, float32), (RTX_4090, float16), (RTX_4090, float32), (T4, float16)]


@pytest.mark.skipif(not EVERY_VARIANT, reason="needs MINIDL_COMPILE_ALL=1")
@pytest.mark.parametrize(("gpu", "dtype"), EVERY, ids=lambda value: value.name)
def test_every_tile_is_exact(device, gpu, dtype):
    for conv_pass, (*shapes, window) in product(PASSES, (WIDE, STRIDED, FEW_PIXELS)):
        problem = make_problem(conv_pass, *shapes, dtype, **window)
        check_layer(device, gpu, problem, "mma:.*", bias=conv_pass == "forward")
    for majors in ("kt", "tk"):
        check_product(device, small(gpu), matmul.make_problem(264, 280, 200, majors, dtype), r"mma:\w+", "sums")
    check_product(device, small(gpu), matmul.make_problem(264, 281, 72, "kk", dtype), r"mma:\w+", "sums")


@pytest.mark.skipif(not EVERY_VARIANT, reason="needs MINIDL_COMPILE_ALL=1")
@pytest.mark.parametrize(("gpu", "dtype"), EVERY, ids=lambda value: value.name)
def test_drawn_problems_are_exact_on_drawn_plans(device, gpu, dtype):
    generator = np.random.default_rng(gpu.architecture + dtype.itemsize)
    for _ in range(60):
        problem = replace(draw_problem(generator, 3e7), dtype=dtype, precision="high")
        options = {"bias": problem.conv_pass != "weight_grad"}
        plans = plans_of(problem, gpu, "mma", **options)
        check_layer(device, gpu, problem, plans[generator.integers(len(plans))].algorithm, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("gpu", "dtype"), EVERY, ids=lambda value: value.name)
def test_every_tile_is_exact_at_sizes_that_fill_the_card(device, gpu, dtype):
    for conv_pass, stride in product(PASSES, (1, 2)):
        problem = make_problem(conv_pass, (48, 29, 27, 136), (264, 3, 3, 136), dtype, padding=1, stride=stride)
        check_layer(device, gpu, problem, "mma:.*")
    for majors in ("kk", "kt", "tk", "tt"):
        check_product(device, gpu, matmul.make_problem(4104, 2312, 840, majors, dtype), r"mma:\w+", "bias")


@pytest.mark.gpu
@pytest.mark.parametrize(("gpu", "loop"), [(A100, "halo"), (RTX_4090, "halo"), (RTX_5090, "tma"), (B200, "tma")])
def test_halo_and_tma_tiles_are_exact_at_sizes_that_fill_the_card(device, gpu, loop):
    for conv_pass in PASSES if loop == "tma" else PASSES[:2]:
        problem = make_problem(conv_pass, (48, 29, 27, 192), (320, 3, 3, 192), padding=1)
        options = {"bias": True, "statistics": True} if conv_pass == "forward" else {}
        check_layer(device, gpu, problem, f"mma:.*-{loop}", **options)


@st.composite
def padded_layers(draw):
    """Any outer axes, and an innermost one that keeps its width."""
    taps, dilation, groups = draw(st.sampled_from([3, 5])), draw(st.integers(1, 4)), draw(st.integers(1, 2))
    height, width, rows, down = (draw(st.integers(1, most)) for most in (9, 19, 3, 2))
    conv_pass = draw(st.sampled_from(PASSES))
    window = {"padding": (1, taps // 2 * dilation), "dilation": (1, dilation), "groups": groups}
    window["stride"] = (1 if conv_pass == "input_grad" else down, 1)
    return make_problem(
        conv_pass, (70 // (height * width) + 3, height, width, 128 * groups), (96 * groups, rows, taps, 128), **window
    )


@settings(max_examples=12)
@given(problem=padded_layers())
def test_a_halo_and_tma_serve_drawn_layers_and_keep_a_nan_within_its_reach(device, problem):
    plans = plans_of(problem, small(B200), "mma:")
    plans = [plan for plan in plans if re.fullmatch("mma:128x(64-halo|128-tma)", plan.algorithm)]
    assume(plans)
    for plan in runnable(device, bfloat16, plans):
        check_plan(device, problem, plan)
        check_reach(device, problem, plan)


@pytest.mark.parametrize(
    ("window", "has_halo"),
    [
        ({"padding": 12, "dilation": 12}, True),
        ({"padding": 13, "dilation": 13}, False),
        ({"padding": (1, 0)}, False),
        ({"padding": 1, "stride": 2}, False),
    ],
    ids=str,
)
def test_a_halo_needs_rows_that_keep_their_width_and_fit_its_margin(window, has_halo):
    for conv_pass in PASSES[:2]:
        plans = plans_of(make_problem(conv_pass, (8, 30, 30, 64), (64, 3, 3, 64), **window), A100)
        assert any("halo" in plan.algorithm for plan in plans) == has_halo


def test_without_wgmma_a_1x1_convolution_is_offered_the_products_loop_with_any_epilogue(device):
    problem = make_problem("forward", (3, 7, 15, 72), (40, 1, 1, 72), float16)
    check_layer(device, small(T4), problem, "matmul:mma:.*", bias=True, statistics=True)


def is_interleaved(plan):
    return plan.launches[0].kernel.operation["BlockMma"].INTERLEAVED


@pytest.mark.parametrize(
    ("kernel", "stride", "has_table"),
    [((1, 30), 1, True), ((1, 31), 1, False), ((12, 13), 1, True), ((13, 13), 1, False), (2, 8, True), (2, 9, False)],
)
def test_a_filter_has_a_table_of_taps_while_they_fit_one(device, kernel, stride, has_table):
    kernel = np.broadcast_to(kernel, 2).tolist()
    padding = [size - 1 for size in kernel]
    problem = make_problem("input_grad", (1, 9, 10, 8), (8, *kernel, 8), padding=padding, stride=stride)
    (plan,) = runnable(device, bfloat16, matching(plans_of(problem, H200), "mma:64x64"))
    assert is_interleaved(plan) == has_table
    check_plan(device, problem, plan)


def test_rows_that_lie_2_gib_apart_take_the_plain_loop():
    for k, expected in ((1 << 30) - 8, True), (1 << 30, False):
        plans = matching(matmul.plans_of(matmul.make_problem(8, 8, k), A100), "mma:.*")
        assert set(map(is_interleaved, plans)) == {expected}


def test_a_filter_of_2_gib_takes_the_plain_loop():
    for outputs, expected in ((1 << 14) - 8, True), (1 << 14, False):
        layer = make_problem("forward", (1, 3, 3, 1 << 14), (outputs, 2, 2, 1 << 14))
        assert set(map(is_interleaved, matching(plans_of(layer, A100), "mma:.*"))) == {expected}


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("channels", [8, 72], ids=["one K tile", "several"])
def test_the_pipeline_runs_on_from_tile_to_tile(device, conv_pass, channels):
    """The loaders are several tiles ahead, or within the next; a stride of 3 leaves dead phases between them."""
    problem = make_problem(conv_pass, (5, 31, 29, 2 * channels), (2 * channels, 2, 2, channels), stride=3, groups=2)
    options = {"bias": True, "statistics": True} if conv_pass != "weight_grad" else {}
    problem = replace(problem, splits=7) if conv_pass == "weight_grad" else problem
    plans = matching(plans_of(problem, replace(A100, sm_count=1), **options), "mma:64x64")
    (launch, *_) = plans[0].launches
    assert launch.params["scheduler"]["work_tiles"] >= 4 * launch.grid[0]
    check_plan(device, problem, runnable(device, bfloat16, plans)[0], **options)


@pytest.mark.parametrize("gpu", [A100, RTX_4090, RTX_5090, T4], ids=lambda gpu: gpu.name)
def test_the_choice_of_tile_follows_the_problem(gpu):
    def chosen(plans):
        plan = next(plan for plan in plans if re.match(r"mma:\d", plan.algorithm))
        return plan, plan.launches[0].kernel.operation["BlockMma"]

    large = [plans_of(make_problem(p, (256, 28, 28, 256), (256, 3, 3, 256), float16, padding=1), gpu) for p in PASSES]
    for plans in (*large, matmul.plans_of(matmul.make_problem(8192, 8192, 8192, "kt", float16), gpu)):
        plan, mma = chosen(plans)
        loaded_rows = (mma.TILE_M / mma.TAPS + mma.TILE_N) / (mma.TILE_M * mma.TILE_N)  # for each result and tap
        assert loaded_rows <= 2 / 128 and blocks_together(gpu, mma) * mma.THREADS >= 256, plan.algorithm
        for filling in (plan, next(each for each in plans if each.family == "mma")):  # the second may have no such tile
            assert filling.launches[0].grid[0] >= 0.8 * gpu.sm_count, filling.algorithm
    plans = plans_of(make_problem("forward", (1, 7, 7, 512), (512, 3, 3, 512), float16, padding=1), gpu)
    plan, mma = chosen(plans)
    assert "mma:64x64" in [each.algorithm for each in plans]  # a tile's plain name can always be forced
    assert "split" in plan.algorithm and mma.TILE_M * mma.TILE_N <= 64 * 64
    assert plan.launches[0].grid[0] >= 0.5 * gpu.sm_count


def test_beside_wgmma_the_family_offers_only_the_plans_that_were_timed_against_it():
    for conv_pass in PASSES:
        problem = make_problem(conv_pass, (1, 14, 14, 512), (512, 3, 3, 512), float32, padding=1)
        beside, alone = ({plan.algorithm for plan in plans_of(problem, gpu, "mma")} for gpu in (H200, A100))
        assert not any(re.search("256|split", name) for name in beside) and any("256" in name for name in alone)
        on_blackwell = any("256" in plan.algorithm for plan in plans_of(problem, B200, "mma"))
        assert on_blackwell == (conv_pass != "weight_grad")  # which would spill there in TF32


def test_the_tightest_kernels_do_not_spill():
    """With three axes and 64 x 64 warp tiles, a kernel has few registers to spare."""
    targets = product(BY_ARCHITECTURE.values(), (float16, float32)) if EVERY_VARIANT else [(RTX_4090, float32)]
    for gpu, dtype in targets:
        shapes = [((8, *[16] * rank, 256), (256, *[3] * rank, 256)) for rank in ((2, 3) if EVERY_VARIANT else (3,))]
        problems = [make_problem(p, *each, dtype, padding=1) for p in PASSES for each in shapes]
        plans = [plan for problem in problems for plan in candidate_plans(problem, gpu)]
        if EVERY_VARIANT:
            products = [matmul.make_problem(4096, 4096, 512, majors, dtype) for majors in ("kk", "kt", "tk", "tt")]
            plans += [plan for problem in products for plan in matmul.plans_of(problem, gpu)]
        wanted = "mma:" if EVERY_VARIANT else "mma:128x128"
        kernels = {plan.launches[0].kernel for plan in plans if plan.algorithm.startswith(wanted)}
        assert kernels or not has_tensor_cores(gpu, dtype)
        check_reports(list(kernels), gpu.architecture)
