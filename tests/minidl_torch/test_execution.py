"""Programs on PyTorch's tensors."""

import pytest
import torch

from minidl.core import dtypes
from minidl.core.primitives import Pointwise
from minidl.core.program import Program, Value, make_node
from minidl.core.spec import Spec
from minidl_torch.execution import executable


@pytest.mark.parametrize("strides", [None, (12, 4, 1), (1, 2, 6), (40, 1, 5)])
def test_an_output_has_the_strides_that_were_asked_for(strides):
    value = Value(Spec((2, 3, 4), dtypes.bfloat16))
    node = make_node(Pointwise("add", dtypes.bfloat16), value, 1.0)
    x = torch.randn(4, 3, 2, dtype=torch.bfloat16).permute(2, 1, 0)
    (y,) = executable(Program((value,), (node,), node.results), x.device, [strides])([x])
    assert torch.equal(y, x + 1) and strides in (None, y.stride())
