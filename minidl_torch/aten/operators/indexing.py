"""Reading and writing at positions that a tensor gives. An index out of range is an error, and never a wild access."""

from collections.abc import Sequence
from typing import Any

from minidl import ops
from minidl.nn import functional as F
from minidl.tensor import Tensor
from minidl_torch.aten.gradients import transposed
from minidl_torch.aten.table import Call, Unsupported, same_as, translates

Indices = Sequence[Tensor | None]

same_as(lambda input, dim, index, sparse_grad=False: ops.gather(input, dim, index), "gather")
same_as(ops.index_select, "index_select")
same_as(ops.index_add, "index_add")
same_as(ops.index_copy, "index_copy")
same_as(ops.scatter, "scatter.src scatter.value")
same_as(ops.scatter_add, "scatter_add")
same_as(lambda weight, indices, *gradient_settings: F.embedding(indices, weight), "embedding")


def _key(indices: Indices) -> Any:
    return tuple(slice(None) if index is None else index for index in indices)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, input: Tensor, indices: Indices) -> Tensor:
    return input[_key(indices)]


@translates("index_put _unsafe_index_put")
def _index_put(call: Call, input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    return ops.index_put(input, _key(indices), values, accumulate)


@translates("embedding_dense_backward")
def _embedding_backward(
    call: Call, gradient: Tensor, indices: Tensor, rows: int, padding_row: int, scale_by_frequency: bool
) -> Tensor:
    if scale_by_frequency:
        raise Unsupported("minidl has no scale_grad_by_freq")
    padding = None if padding_row < 0 else padding_row
    return transposed(lambda weight: F.embedding(indices, weight, padding), gradient, (rows, gradient.shape[-1]))
