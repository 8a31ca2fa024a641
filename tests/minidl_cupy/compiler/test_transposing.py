"""Copies between NCHW and NHWC, through shared memory."""

import numpy as np
import pytest

from minidl.core import dtypes
from minidl.core.spec import Spec
from minidl_cupy.compiler.codegen.launches import launch_together
from minidl_cupy.compiler.codegen.transposing import transposing_sweep
from minidl_cupy.compiler.layout import Array, dense_strides, make_layout
from minidl_cupy.device.kernel import Pointer
from minidl_cupy.executor.buffer import Memory

NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


def array(slot, shape, order, dtype=dtypes.bfloat16, offset=0):
    return Array(Pointer(slot, offset), make_layout(Spec(shape, dtype), dense_strides(shape, order), offset))


@pytest.mark.parametrize(
    ("shape", "dtype", "skipped", "copies"),
    [
        ((3, 72, 20, 18), dtypes.bfloat16, 0, 1),
        ((9, 152, 7, 7), dtypes.bfloat16, 0, 3),
        ((1, 132, 25, 20), dtypes.float32, 1, 1),
        ((2, 17, 50, 40), dtypes.float64, 0, 1),
        ((2, 80, 32, 16), dtypes.uint8, 0, 1),
    ],
)
@pytest.mark.parametrize("orders", [(NCHW, NHWC), (NHWC, NCHW)])
def test_every_element_reaches_its_place_alone_or_in_a_batch(device, shape, dtype, skipped, copies, orders):
    values = np.random.default_rng(0).integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8)
    offset, memory = skipped * dtype.itemsize, Memory(device)
    blocks = [memory.allocate(offset + values.nbytes) for _ in range(1 + copies)]
    device.upload(blocks[0].address + offset, np.ascontiguousarray(values.transpose(*orders[0], 4)))
    source, *targets = (array(slot, shape, orders[slot > 0], dtype, offset) for slot in range(1 + copies))
    ((launch, _),) = launch_together([transposing_sweep(source, target) for target in targets])
    device.launcher(launch)([block.address for block in blocks])
    expected = values.transpose(*orders[1], 4)
    for block in blocks[1:]:
        device.download(got := np.empty(expected.shape, np.uint8), block.address + offset)
        assert np.array_equal(got, expected)


@pytest.mark.parametrize(
    ("shape", "orders"),
    [
        ((32, 32, 32, 32), (NCHW, NCHW)),
        ((32, 32, 32, 32), (NCHW, (1, 0, 2, 3))),
        ((32, 32, 32, 32), (NCHW, (3, 2, 1, 0))),
        ((32, 32, 32, 32), (NCHW, (0, 3, 2, 1))),
        ((32, 3, 32, 32), (NCHW, NHWC)),
    ],
)
def test_other_copies_are_left_to_generated_kernels(shape, orders):
    assert transposing_sweep(array(0, shape, orders[0]), array(1, shape, orders[1])) is None
