"""Fully connected products and table lookups."""

from typing import Any

from minidl import ops
from minidl.autograd import no_grad
from minidl.core import dtypes
from minidl.core.errors import DTypeError, IndexRangeError, ShapeError
from minidl.core.primitives import Gather
from minidl.ops.calling import checks_tensors
from minidl.ops.checking import checked
from minidl.tensor import Tensor, apply
from minidl.tensor.autocast import autocast_operand, lasting_copy
from minidl.tracing import composite


@composite
def _linear(input: Tensor, weight: Tensor, weight_copy: Any, bias: Any, bias_copy: Any) -> Tensor:
    if input.ndim < 1 or weight.ndim not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ShapeError(
            f"linear: input [..., in_features] and weight [out_features, in_features] must agree on in_features, "
            f"got input {tuple(input.shape)} and weight {tuple(weight.shape)}"
        )
    input, weight = autocast_operand(input, None), autocast_operand(weight, weight_copy)
    bias = None if bias is None else autocast_operand(bias, bias_copy)
    if bias is not None and bias.dtype is not weight.dtype:
        raise DTypeError(f"linear: bias must have the weight's dtype, {weight.dtype.name}, got {bias.dtype.name}")
    product = ops.matmul(input, weight.t())
    return product if bias is None else product + bias


@checks_tensors
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    if input.ndim > 2:  # folding its axes may take a copy, and then the input is free to change before backward
        input = input.contiguous()
    return _linear(input, weight, lasting_copy(weight), bias, lasting_copy(bias))


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"embedding: padding_idx must be within the {rows} rows, got {padding_idx}")
    return None if padding_idx is None else padding_idx % rows


@checks_tensors
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. Rows longer than `max_norm` are first shortened, in place."""
    if sparse or scale_grad_by_freq:
        raise NotImplementedError("embedding: minidl has neither sparse=True nor scale_grad_by_freq=True")
    if input.dtype not in (dtypes.int64, dtypes.int32):
        raise DTypeError(f"embedding: indices must be int64 or int32, got {input.dtype.name}")
    if weight.ndim != 2:
        raise ShapeError(f"embedding: weight must be [rows, width], got {tuple(weight.shape)}")
    index = input.long().reshape(input.numel(), 1)
    if max_norm is not None:
        with no_grad():
            (rows,) = apply(Gather(0), weight, index)
            lengths = rows.norm(norm_type, 1, keepdim=True)
            weight[index[:, 0]] = ops.where(lengths > max_norm, rows * (max_norm / (lengths + 1e-7)), rows)
    (rows,) = apply(Gather(0), weight, index)
    if padding_idx is not None:
        rows = ops.where(index == padding_row(padding_idx, weight.shape[0]), rows.detach(), rows)
    return rows.reshape(*input.shape, weight.shape[1])


@checks_tensors
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Class numbers as int64 rows with a single 1. With -1, the count is read from the largest class."""
    if tensor.dtype is not dtypes.int64:
        raise DTypeError(f"one_hot: takes int64 class numbers, got {tensor.dtype.name}")
    if num_classes == -1:
        num_classes = int(tensor.max()) + 1
    rule = f"one_hot: the classes in tensor must be from 0 to {num_classes - 1}"
    classes = checked(tensor, (tensor >= 0) & (tensor < num_classes), IndexRangeError, rule)
    return (classes.unsqueeze(-1) == ops.arange(num_classes, device=tensor.device)).long()
