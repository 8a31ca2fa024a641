"""More than 2^31 elements. The data repeats every three samples, so a small reference judges every cell."""

import numpy as np
import pytest

from minidl.core.dtypes import float16
from minidl_cupy.tuning.problem import PASSES
from tests.minidl_cupy.kernels.conv.harness import make_operands, make_problem, plans_of, reference

PERIOD = 3  # no power of two, so an address that wrapped would land in another sample of the pattern
SIZE = 32
LAYERS = {"dense": (64, 64, 1), "grouped": (64, 64, 8), "depthwise": (64, 64, 64), "stem": (3, 64, 1)}


@pytest.mark.gpu
@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize("layer", LAYERS)
def test_more_than_2_to_the_31_elements(device, layer, conv_pass):
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.Device().mem_info[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    in_channels, out_channels, groups = LAYERS[layer]
    repeats = 2**31 // (PERIOD * SIZE * SIZE * 64) + 20
    small, large = (
        make_problem(
            conv_pass,
            (batch, SIZE, SIZE, in_channels),
            (out_channels, 3, 3, in_channels // groups),
            float16,
            padding=1,
            groups=groups,
        )
        for batch in (PERIOD, PERIOD * repeats)
    )
    assert large.nbytes // 2 > 2**31
    operands = make_operands(small)
    arrays = {
        name: cupy.tile(cupy.asarray(array), (1 if name == "weight" else repeats, 1, 1, 1))
        for name, array in operands.items()
    }
    if conv_pass == "weight_grad":  # the first period and the last count, the last being past 2^31; the sum stays exact
        arrays["output"][PERIOD:-PERIOD] = 0
    expected = cupy.asarray((reference(small, operands) * (2 if conv_pass == "weight_grad" else 1)).astype(np.float16))
    result = arrays[large.result.buffer] = cupy.empty(large.shape_of(large.result), np.float16)
    for plan in {plan.family: plan for plan in reversed(plans_of(large, device.properties))}.values():
        if plan.family in ("mma", "fma") and layer != "dense":
            continue
        result.fill(np.nan)
        arrays["workspace"] = cupy.empty(plan.workspace_bytes, np.uint8)
        for launch in plan.launches:
            device.launch(launch, {name: array.data.ptr for name, array in arrays.items()})
        assert int(cupy.count_nonzero(result.reshape(-1, *expected.shape) != expected)) == 0, plan.algorithm
    del arrays, result
    cupy.get_default_memory_pool().free_all_blocks()
