"""The padded family: channel counts that fill no whole vector."""

import pytest

from minidl.core.dtypes import bfloat16, float16, float32
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT
from minidl_cupy.tuning.problem import PASSES
from tests.minidl_cupy.kernels.conv.harness import check_family, make_problem, plans_of

H100 = DeviceProperties("H100", 90, 132, 227 << 10)
CASES = {
    "both odd": ((3, 9, 7, 19), (37, 3, 2, 19), bfloat16, {"padding": 1}),
    "odd output": ((2, 70, 32), (1, 3, 32), float16, {"dilation": 2}),
    "even input": ((2, 3, 4, 5, 6), (8, 1, 2, 2, 6), float32, {}),
}


@pytest.fixture
def device(device):
    if not device.properties.has.cp_async:
        pytest.skip("padding serves the tensor cores")
    return device


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", CASES)
def test_geometries(device, name, conv_pass):
    input_shape, weight_shape, dtype, options = CASES[name]
    problem = make_problem(conv_pass, input_shape, weight_shape, dtype, **options)
    check_family(device, problem, "padded", limit=1, bias=conv_pass != "weight_grad")


def test_forced_splits_keep_their_partials_apart_from_the_copies(device):
    check_family(device, make_problem("weight_grad", (3, 9, 7, 19), (37, 3, 2, 19), splits=5), "padded", limit=1)


def test_a_fused_epilogue_is_served_only_where_it_sees_no_added_channel(device):
    check_family(device, make_problem("forward", (3, 9, 7, 19), (32, 1, 1, 19)), "padded", limit=1, statistics=True)
    assert not plans_of(
        make_problem("forward", (3, 9, 7, 32), (19, 1, 1, 32)), device.properties, "padded", statistics=True
    )


def test_a_detectors_head_is_padded_by_default_while_the_copy_fits_the_workspace():
    def chosen(batch):
        return plans_of(make_problem("input_grad", (batch, 40, 40, 256), (255, 3, 3, 256), padding=1), H100)[0]

    assert chosen(16).family == "padded" and chosen(16).workspace_bytes <= WORKSPACE_LIMIT
    assert chosen(200).family == "mma"


def test_a_strided_input_gradient_stays_one_launch():
    problem = make_problem("input_grad", (16, 40, 40, 256), (255, 3, 3, 256), stride=2)
    assert {len(plan.launches) for plan in plans_of(problem, H100)} == {1}
