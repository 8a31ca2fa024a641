import numpy as np
import pytest

from minidl.core import dtypes
from minidl_cupy.kernels.conv import stem
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import PASSES
from tests.emulator.device import AMPERE, HOPPER, TURING
from tests.minidl_cupy.kernels.conv.harness import (
    check_family,
    check_plans,
    make_operands,
    make_problem,
    plans_of,
    reference,
    run_plan,
)

LAYERS = {
    "one channel": ((9, 12, 20, 1), (32, 3, 3, 1), {"padding": 1}),
    "filter rows start mid-word": ((3, 21, 40, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
    "rows and pixels of odd length": ((2, 9, 11, 3), (7, 2, 3, 3), {"padding": ((4, 0), (1, 2))}),
    "stride beyond the filter": ((2, 14, 17, 6), (20, 2, 2, 6), {"stride": (3, 4), "dtype": dtypes.float16}),
    "long 1-D rows": ((3, 1500, 2), (72, 10, 2), {"stride": 5, "padding": 2}),
    "tf32": ((2, 13, 18, 3), (24, 3, 3, 3), {"stride": 2, "padding": 1, "dtype": dtypes.float32}),
}


def problem_of(conv_pass, name, **overrides):
    input_shape, weight_shape, options = LAYERS[name]
    return make_problem(conv_pass, input_shape, weight_shape, **{**options, **overrides})


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.needs("cp_async")
def test_sums_of_integers_are_exact(device, name, conv_pass):
    check_family(device, problem_of(conv_pass, name), "stem", limit=1, bias=conv_pass == "forward")


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.needs("cp_async")
def test_tf32_stays_within_its_rounding(device, conv_pass):
    check_family(device, problem_of(conv_pass, "tf32"), "stem", limit=1, integers=False)


@pytest.mark.parametrize("conv_pass", ["forward", "weight_grad"])
@pytest.mark.needs("cp_async")
def test_dilated_filters_are_gathered(device, conv_pass):
    check_family(device, problem_of(conv_pass, "one channel", dilation=(2, 3)), "stem", limit=1)


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize("name", ["filter rows start mid-word", "stride beyond the filter"])
@pytest.mark.needs("cp_async")
def test_statistics_count_every_pixel_once(device, name, conv_pass):
    check_family(device, problem_of(conv_pass, name), "stem", limit=1, bias=conv_pass == "forward", statistics=True)


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "options"),
    [
        ((3, 21, 64, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
        ((2, 13, 19, 5), (24, 5, 5, 5), {"padding": 2, "dtype": dtypes.float16}),
        ((2, 30, 41, 3), (136, 7, 7, 3), {"stride": 4}),
        pytest.param((64, 224, 224, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}, marks=pytest.mark.gpu),
    ],
    ids=["whole fragments", "odd entries", "several tiles of channels", "large"],
)
@pytest.mark.needs("wgmma")
def test_weight_gradients_by_wgmma_are_exact(device, monkeypatch, input_shape, weight_shape, options):
    problem = make_problem("weight_grad", input_shape, weight_shape, **options)
    monkeypatch.setattr(stem, "_OFFERED", None)
    epilogue = store_epilogue(problem)
    offered = [plan for plan in stem.plans(problem, device.properties, epilogue) if plan.algorithm.endswith("wgmma")]
    plans = list({plan.algorithm.split("-", 1)[1]: plan for plan in reversed(offered)}.values())[-3:]
    assert len(plans) == 3
    check_plans(device, problem, plans)


@pytest.mark.parametrize("splits", [1, 500])
@pytest.mark.needs("cp_async")
def test_a_forced_split_count_is_honoured(device, splits):
    problem = problem_of("weight_grad", "one channel", splits=splits)
    assert {plan.launches[0].grid[0] for plan in plans_of(problem, device.properties, "stem")} == {splits}
    check_family(device, problem, "stem", limit=1)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", ["filter rows start mid-word", "rows and pixels of odd length"])
@pytest.mark.needs("cp_async")
def test_a_nan_reaches_only_the_results_that_depend_on_it(device, name, conv_pass):
    problem = problem_of(conv_pass, name)
    operands = make_operands(problem)
    poisoned = operands[problem.operands[0].buffer]
    poisoned[0, 4, 5, -1] = poisoned[1, 3, 6, 0] = poisoned[-1, -1, -1, -1] = np.nan
    if conv_pass == "weight_grad":  # only a corner is missed by some taps
        poisoned[:, :-1] = 1
    result, _ = run_plan(device, problem, plans_of(problem, device.properties, "stem")[0], operands)
    expected = reference(problem, operands).astype(problem.dtype.numpy)
    assert 0 < np.isnan(expected).sum() < expected.size
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("gpu", [HOPPER, AMPERE], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("channels", "kernel", "stride"), [(32, 3, 2), (64, 7, 2), (96, 4, 4), (64, 11, 4)])
def test_common_first_layers_fit_the_card(gpu, conv_pass, channels, kernel, stride):
    problem = make_problem(conv_pass, (32, 224, 224, 3), (channels, kernel, kernel, 3), stride=stride, padding=1)
    plans = plans_of(problem, gpu, "stem")
    assert plans and all(plan.launches[0].shared_bytes <= gpu.shared_bytes for plan in plans)


def test_other_layers_are_left_to_other_families():
    assert not plans_of(problem_of("forward", "one channel"), TURING, "stem")
    assert not plans_of(problem_of("forward", "tf32", precision="highest"), HOPPER, "stem")
    assert not plans_of(problem_of("input_grad", "one channel", dilation=2), HOPPER, "stem")
    assert not plans_of(make_problem("forward", (2, 8, 8, 9), (16, 3, 3, 9)), HOPPER, "stem")
    assert not plans_of(make_problem("forward", (2, 8, 8, 4), (16, 3, 3, 2), groups=2), HOPPER, "stem")
