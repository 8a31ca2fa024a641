"""A NaN or infinity in an activation reaches the results that depend on it and no others, in every family."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from minidl.core.dtypes import bfloat16, float16, float32
from minidl_cupy.tuning.problem import PASSES
from tests.emulator import AMPERE, EmulatedDevice
from tests.minidl_cupy.kernels.conv.drawn import draw_cases
from tests.minidl_cupy.kernels.conv.harness import make_operands, make_problem, plans_of, reference, run_plan

SPECIALS = (np.nan, np.inf, -np.inf)
# The kernels that multiply by zeros of their own, at sizes that no tile divides.
LAYERS = {
    "merged groups": (("narrow",), (3, 9, 13, 64), (64, 3, 3, 4), bfloat16, {"padding": 1, "groups": 16}),
    "merged odd groups": (("narrow",), (2, 9, 11, 24), (24, 3, 3, 3), float16, {"stride": 2, "groups": 8}),
    "merged in TF32": (("narrow",), (2, 3, 5, 7, 16), (32, 2, 1, 3, 2), float32, {"padding": 1, "groups": 8}),
    "narrow": (("narrow",), (3, 13, 19, 24), (24, 3, 3, 24), bfloat16, {"padding": 1}),
    "sliding": (("depthwise:sliding",), (5, 19, 13, 72), (72, 3, 3, 1), bfloat16, {"padding": 1, "groups": 72}),
    "direct": (("depthwise:direct-4x4",), (2, 4, 7, 23, 12), (12, 3, 5, 3, 1), bfloat16, {"padding": 1, "groups": 12}),
    "rolling": (("rolling",), (3, 6, 19, 24), (24, 3, 3, 24), bfloat16, {"padding": 1}),
    "rolling merged": (("rolling",), (3, 6, 23, 40), (40, 3, 3, 4), float16, {"padding": 1, "groups": 10}),
    "banded": (("depthwise:banded",), (9, 6, 19, 12), (12, 5, 7, 1), bfloat16, {"padding": (2, 3), "groups": 12}),
    "banded 3-D": (("depthwise:banded",), (3, 4, 5, 13, 8), (8, 3, 2, 3, 1), float16, {"padding": 1, "groups": 8}),
    "wide Toeplitz": (
        ("depthwise:toeplitz", "depthwise:hankel"),
        *((2, 37, 41, 24), (24, 7, 7, 1), bfloat16, {"padding": 3, "groups": 24}),
    ),
    "small Toeplitz": (
        ("depthwise:toeplitz", "depthwise:hankel"),
        *((3, 11, 14, 8), (8, 5, 12, 1), float16, {"padding": ((1, 2), (9, 3)), "groups": 8}),
    ),
}


def spoil(array, generator):
    """The first and the last pixel, which a tile's overhang meets, and two cells anywhere."""
    for pixel, special in zip((0, -1), generator.choice(SPECIALS, 2), strict=True):
        array.reshape(-1, array.shape[-1])[pixel, generator.integers(array.shape[-1])] = special
    array.flat[generator.integers(array.size, size=2)] = generator.choice(SPECIALS, 2)


def check_reach(device, problem, plan, seed=0, bias=False, spoil=spoil):
    operands = make_operands(problem, seed, bias)
    spoil(operands[problem.operands[0].buffer], np.random.default_rng(seed))
    result, _ = run_plan(device, problem, plan, operands)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = reference(problem, operands).astype(result.dtype).astype(np.float32)
    np.testing.assert_array_equal(result.astype(np.float32), expected, f"{plan.algorithm}: {problem}")


def tried(device, plans):
    """All on a card, and the best on the emulator."""
    assert plans
    plans = plans[:1] if isinstance(device, EmulatedDevice) else plans
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    return plans


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_cells_and_whole_samples_stay_within_their_reach(device, name, conv_pass):
    def spoil_a_sample(array, _):
        array[1] = np.nan

    prefixes, input_shape, weight_shape, dtype, options = LAYERS[name]
    if (
        prefixes[0] in ("narrow", "rolling", "depthwise:banded", "depthwise:toeplitz")
        and not device.properties.has.cp_async
    ):
        pytest.skip("needs a card with cp_async")
    problem, bias = make_problem(conv_pass, input_shape, weight_shape, dtype, **options), conv_pass == "forward"
    for plan in tried(device, plans_of(problem, device.properties, prefixes, bias)):
        for seed in range(2):
            check_reach(device, problem, plan, seed, bias)
        check_reach(device, problem, plan, 0, bias, spoil_a_sample)


@pytest.mark.parametrize(("columns", "ending"), [(192, "-halo"), (192, "-halo-split4"), (288, "-halo")])
@pytest.mark.parametrize("batch", [3, 12], ids=["one launch", "split-K"])
def test_a_halo_keeps_an_edge_from_the_taps_that_never_read_it(device, batch, columns, ending):
    if not device.properties.has.wgmma:
        pytest.skip("these kernels need wgmma")
    width = 40 if columns == 192 else 24
    problem = make_problem("weight_grad", (batch, 12, 10, 2 * width), (144, 3, 3, width), padding=1, groups=2)
    plans = plans_of(problem, replace(device.properties, sm_count=132), "wgmma")
    (plan,) = (plan for plan in plans if plan.algorithm == f"wgmma:64x{columns}x128{ending}")
    assert len(plan.launches) == 1 + (batch == 12 and ending == "-halo")
    check_reach(device, problem, plan)


@pytest.mark.needs("wgmma")
def test_shifted_operands_keep_an_edge_from_the_taps_that_never_read_it(device):
    problem = make_problem("weight_grad", (3, 13, 19, 24), (40, 3, 3, 24), padding=1)
    for plan, seed in itertools.product(tried(device, plans_of(problem, device.properties, "wgmma:shifted")), range(2)):
        check_reach(device, problem, plan, seed)


@pytest.mark.needs("cp_async")
def test_merged_groups_keep_the_bits_of_what_a_nan_does_not_reach(device):
    _, input_shape, weight_shape, dtype, options = LAYERS["merged groups"]
    problem = make_problem("forward", input_shape, weight_shape, dtype, **options)
    plan, operands = plans_of(problem, device.properties, "narrow")[0], make_operands(problem, integers=False)
    clean, _ = run_plan(device, problem, plan, operands)
    operands["input"][..., 5] = np.nan
    result, _ = run_plan(device, problem, plan, operands)
    assert np.isnan(result[..., 4:8]).all()
    np.testing.assert_array_equal(*(np.delete(array, np.s_[4:8], -1).view(np.uint16) for array in (result, clean)))


def check_drawn(device, gpu, seed, count, max_flops):
    cases = list(draw_cases(seed, count, max_flops, lambda problem, bias: plans_of(problem, gpu, bias=bias)))
    device.prepare(launch.kernel for _, plan, _ in cases for launch in plan.launches)
    for number, (problem, plan, bias) in enumerate(cases):
        check_reach(device, problem, plan, number, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_drawn_problems_on_the_card(device, seed):
    """The last seed takes an older card's plans."""
    older = seed == 7 and device.properties.architecture > AMPERE.architecture
    check_drawn(device, AMPERE if older else device.properties, seed, count=15, max_flops=5e7)


def test_drawn_problems(device):
    """`test_drawn_problems.py` draws the same, so their kernels are compiled once."""
    check_drawn(device, device.properties, 0, count=12, max_flops=4e6)
