"""Constants and ranges. What PyTorch leaves uninitialized is zero."""

from collections.abc import Sequence
from typing import Any

from minidl import ops
from minidl.core.dtypes import Number
from minidl.ops.elementary import filled
from minidl.ops.promotion import stored
from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, translates


@translates("full")
def _full(call: Call, size: Sequence[int], value: Number, dtype: Any = None) -> Tensor:
    return filled(tuple(size), stored("full", value, call.dtype()), call.dtype(), call.backend)


def _enter(name: str, value: int, *also: str) -> None:
    translates(*also)(lambda call, size, *strides, dtype=None: _full(call, size, value))
    translates(f"{name}_like")(lambda call, input, dtype=None: _full(call, input.shape, value))
    translates(f"new_{name}")(lambda call, input, size, dtype=None: _full(call, size, value))


_enter("zeros", 0, "zeros")
_enter("ones", 1, "ones")
_enter("empty", 0, "empty.memory_format", "empty_strided", "empty_permuted")

translates("new_empty_strided")(lambda call, input, size, strides, dtype=None: _full(call, size, 0))
translates("zero")(lambda call, input: _full(call, input.shape, 0))
translates("full_like fill.Scalar")(lambda call, input, value, dtype=None: _full(call, input.shape, value))
translates("new_full")(lambda call, input, size, value, dtype=None: _full(call, size, value))
translates("scalar_tensor")(lambda call, value, dtype=None: _full(call, (), value))


def _enter_range(function: Any, names: str) -> None:
    translates(names)(lambda call, *args, dtype=None: function(*args, dtype=call.dtype(), device=call.backend))


_enter_range(ops.arange, "arange arange.start arange.start_step")
_enter_range(ops.linspace, "linspace")
_enter_range(ops.eye, "eye eye.m")
