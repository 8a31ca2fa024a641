"""Views and copies. In a program each is a new value, and the backend decides what moves."""

from minidl import ops
from minidl.core.dtypes import DType
from minidl.ops.elementary import broadcast, cast
from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, same_as, translates

same_as(lambda input: input, "alias detach clone lift_fresh_copy")
same_as(ops.reshape, "view _unsafe_view")
same_as(ops.permute, "permute")
same_as(ops.t, "t")
same_as(lambda input, size, implicit=False: input.expand(size), "expand")


@translates("_to_copy")
def _to_copy(call: Call, input: Tensor, dtype: DType | None = None) -> Tensor:
    return cast(input, call.dtype())


@translates("copy copy_")
def _copy(call: Call, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return broadcast(cast(source, target.dtype), target.shape)
