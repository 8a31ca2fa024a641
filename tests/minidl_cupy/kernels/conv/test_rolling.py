import pytest

from minidl.core.dtypes import float16
from minidl_cupy.tuning.problem import PASSES
from tests.minidl_cupy.kernels.conv.harness import check_family, make_problem

pytestmark = pytest.mark.needs("cp_async")

LAYERS = {
    "dense": ((5, 7, 37, 32), (32, 3, 3, 32), {"padding": 1}),
    "odd octets": ((3, 6, 31, 24), (40, 3, 3, 24), {"padding": 1, "dtype": float16}),
    "groups of 16": ((6, 5, 14, 64), (64, 3, 3, 16), {"padding": 1, "groups": 4}),
    "groups of 24": ((2, 5, 28, 72), (72, 3, 3, 24), {"padding": 1, "groups": 3}),
    "groups of 4": ((3, 5, 23, 88), (88, 3, 3, 4), {"padding": 1, "groups": 22}),
    "groups of 2": ((3, 5, 23, 16), (16, 2, 4, 2), {"padding": ((1, 3), (0, 2)), "groups": 8}),
    "depthwise": ((3, 5, 23, 32), (32, 3, 3, 1), {"padding": 1, "groups": 32}),
    "5x5 with no padding": ((2, 9, 150, 8), (16, 5, 5, 8), {}),
    "3-D": ((2, 4, 5, 21, 16), (16, 3, 3, 3, 16), {"padding": 1}),
}


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_plans_are_exact(device, name, conv_pass):
    input_shape, weight_shape, options = LAYERS[name]
    problem = make_problem(conv_pass, input_shape, weight_shape, **options)
    check_family(device, problem, "rolling", 4, conv_pass == "forward", statistics=conv_pass != "weight_grad")
