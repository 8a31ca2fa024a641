"""The losses that ATen has operators for. The others arrive as plain arithmetic."""

from typing import Any

from minidl import ops
from minidl.nn import functional as F
from minidl.ops.elementary import along, cast, gathered, reshaped, widened
from minidl.tensor import Tensor
from minidl_torch.aten.gradients import pulled_back
from minidl_torch.aten.table import Call, same_as, translates

_REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


def _shares(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """How much each target counts. `F.nll_loss` is what refuses a class out of range."""
    counted = widened(cast(target != ignore_index, input.dtype))
    if weight is None:
        return counted
    classes = target.long().clamp(0, len(weight) - 1).flatten()
    return ops.where(counted != 0, reshaped(widened(gathered(weight, 0, classes, in_range=True)), target.shape), 0)


@translates("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    call: Call, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    loss = F.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])
    if not reduction and input.ndim > 1:
        return loss, input.new_zeros(())
    return loss, cast(_shares(input, target, weight, ignore_index).sum(), input.dtype)


@translates("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    call: Call,
    gradient: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    axis = min(1, input.ndim - 1)
    shape = *input.shape[:axis], 1, *input.shape[axis + 1 :]
    slopes = -widened(gradient) / total if _REDUCTIONS[reduction] == "mean" else -widened(gradient)
    slopes = reshaped(slopes * _shares(input, target, weight, ignore_index), shape)
    target = reshaped(target.long(), shape)
    classes = along(ops.arange(input.shape[axis], device=call.backend), axis, input.ndim)
    return cast(ops.where((classes == target) & (target != ignore_index), slopes, 0), input.dtype)


def _enter_distance(name: str, setting: str | None = None) -> None:
    def forward(input: Tensor, target: Tensor, reduction: int = 1, *given: Any) -> Tensor:
        options = {setting: given[0]} if setting and given else {}
        return getattr(F, name)(input, target, reduction=_REDUCTIONS[reduction], **options)

    def backward(gradient: Tensor, input: Tensor, *settings: Any) -> Tensor:
        return pulled_back(lambda input: forward(input, *settings), gradient, input)[0]

    same_as(forward, name)
    same_as(backward, f"{name}_backward")


_enter_distance("mse_loss")
_enter_distance("smooth_l1_loss", "beta")
_enter_distance("huber_loss", "delta")


@translates("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    call: Call, input: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    loss = F.binary_cross_entropy_with_logits(
        input, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )
    return cast(loss, call.dtype())
