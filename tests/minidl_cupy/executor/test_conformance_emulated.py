"""The conformance suite on the CPU emulator. With a card, tests/testing runs all of it there instead."""

import re

import pytest

from minidl.testing import suite
from tests.emulator import EmulatedDevice

# Convolution kernels have tests of their own. The rest are left to the card because they compile very many kernels.
LEFT_OUT = re.compile(
    "conv_|convolution_cancel|long_weight|one_nan_reaches|every_precision|pointwise_op_is_right_on|cast_converts_to_and"
)

globals().update(
    {name: getattr(suite, name) for name in dir(suite) if name.startswith("test_") and not LEFT_OUT.search(name)}
)


@pytest.fixture
def backend(request, device, kernel_backend):
    if not isinstance(device, EmulatedDevice):
        pytest.skip("the whole suite runs on the card")
    if request.node.name.startswith("test_matmul_takes_any_shape[(70001,)"):
        pytest.skip("so many blocks take the emulator a minute")
    return kernel_backend
