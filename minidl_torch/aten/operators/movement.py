"""Views and copies. In a program each is a new value, and the backend decides what moves."""

from collections.abc import Sequence

import torch

from minidl import ops
from minidl.core.dtypes import DType
from minidl.nn import functional as F
from minidl.ops.elementary import broadcast, cast, placed
from minidl.tensor import Tensor
from minidl_torch.aten import padding
from minidl_torch.aten.gradients import transposed
from minidl_torch.aten.table import Call, same_as, translates

same_as(lambda input: input, "alias detach clone lift_fresh lift_fresh_copy")
same_as(ops.reshape, "view _unsafe_view")
same_as(ops.permute, "permute")
same_as(ops.t, "t")
same_as(ops.transpose, "transpose.int")
same_as(ops.squeeze, "squeeze squeeze.dim squeeze.dims")
same_as(ops.unsqueeze, "unsqueeze")
same_as(lambda input, size, implicit=False: input.expand(size), "expand")
same_as(ops.select, "select.int")
same_as(ops.unbind, "unbind.int")
same_as(ops.split, "split.Tensor unsafe_split.Tensor")
same_as(ops.split_with_sizes, "split_with_sizes unsafe_split_with_sizes")
same_as(ops.cat, "cat")
same_as(ops.stack, "stack")
same_as(ops.flip, "flip")
same_as(lambda input, shifts, dims=(): ops.roll(input, shifts, dims or None), "roll")
same_as(Tensor.repeat, "repeat")
same_as(Tensor.unfold, "unfold")
same_as(ops.diagonal, "diagonal")
same_as(ops.tril, "tril")
same_as(ops.triu, "triu")
same_as(F.pixel_shuffle, "pixel_shuffle")
same_as(F.pixel_unshuffle, "pixel_unshuffle")
same_as(lambda input, groups: input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2), "channel_shuffle")
same_as(lambda input, pad, value=0: F.pad(input, pad, value=value), "constant_pad_nd")


@translates("_to_copy", torch.ops.prims.convert_element_type.default)
def _converted(call: Call, input: Tensor, dtype: DType | None = None) -> Tensor:
    return cast(input, call.dtype())


@translates("copy copy_")
def _copy(call: Call, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return broadcast(cast(source, target.dtype), target.shape)


def _key(rank: int, dim: int, item: int | slice) -> tuple[int | slice, ...]:
    return *(slice(None),) * (dim % rank), item


@translates("slice.Tensor")
def _slice(
    call: Call, input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return input[_key(input.ndim, dim, slice(start, end, step))]


@translates("slice_backward")
def _slice_backward(
    call: Call, gradient: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    start = slice(start, end, step).indices(shape[dim])[0]
    return placed(gradient, dim % len(shape), start, shape[dim], step=step)


@translates("select_backward")
def _select_backward(call: Call, gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    axis = dim % len(shape)
    return placed(gradient.unsqueeze(axis), axis, index % shape[axis], shape[axis])


@translates("slice_scatter")
def _slice_scatter(
    call: Call,
    base: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    size, part = base.shape[dim], cast(part, base.dtype)
    if step != 1:
        result = base.clone()
        result[_key(base.ndim, dim, slice(start, end, step))] = part
        return result
    start = slice(start, end).indices(size)[0]
    end = start + part.shape[dim]
    parts = [base.narrow(dim, 0, start), part, base.narrow(dim, end, size - end)]
    return part if end - start == size else ops.cat([each for each in parts if each.shape[dim]], dim)


@translates("select_scatter")
def _select_scatter(call: Call, base: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    return _slice_scatter(call, base, part.unsqueeze(dim), dim, index % base.shape[dim])


@translates("unfold_backward")
def _unfold_backward(call: Call, gradient: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    return transposed(lambda input: input.unfold(dim, size, step), gradient, shape)


@translates("diagonal_backward")
def _diagonal_backward(call: Call, gradient: Tensor, shape: Sequence[int], *settings: int) -> Tensor:
    return transposed(lambda input: input.diagonal(*settings), gradient, shape)


@translates(padding.wrap)
def _wrap(call: Call, input: Tensor, pad: Sequence[int]) -> Tensor:
    return F.pad(input, pad, "circular")


@translates(padding.wrap_backward)
def _wrap_backward(call: Call, gradient: Tensor, shape: Sequence[int], pad: Sequence[int]) -> Tensor:
    return transposed(lambda input: F.pad(input, pad, "circular"), gradient, shape)


def _enter_padding(name: str, mode: str) -> None:
    def backward(gradient: Tensor, input: Tensor, pad: Sequence[int]) -> Tensor:
        return transposed(lambda input: F.pad(input, pad, mode), gradient, input.shape)

    for rank in (1, 2, 3):
        same_as(lambda input, pad: F.pad(input, pad, mode), f"{name}_pad{rank}d")
        same_as(backward, f"{name}_pad{rank}d_backward")


_enter_padding("reflection", "reflect")
_enter_padding("replication", "replicate")
