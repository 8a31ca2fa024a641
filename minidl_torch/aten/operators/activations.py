"""Activations and softmax, with their gradients."""

import math

from minidl import ops
from minidl.autograd.rules import WIDENED_RULES
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import PackBits, UnpackBits
from minidl.nn import functional as F
from minidl.nn.functional.activation import FORMULAS
from minidl.ops.activations import log_softmax_gradient, softmax_gradient
from minidl.ops.elementary import cast, reshaped, widened
from minidl.tensor import Tensor, apply
from minidl_torch.aten import library
from minidl_torch.aten.gradients import pulled_back
from minidl_torch.aten.table import Call, Unsupported, same_as, translates


def _enter_gradient(name: str) -> None:
    """For a backward operator that takes the gradient, the input and the formula's constants."""
    same_as(FORMULAS[name].gradient, f"{name}_backward")


for _name in ("hardtanh", "silu", "mish", "hardsigmoid", "hardswish", "softplus"):
    same_as(getattr(F, _name), _name)
    _enter_gradient(_name)

same_as(ops.relu, "relu")
same_as(F.threshold, "threshold")
same_as(lambda gradient, input, limit: ops.where(input <= limit, 0, gradient), "threshold_backward")
same_as(F.gelu, "gelu")
same_as(F.leaky_relu, "leaky_relu")
same_as(F.celu, "celu")
same_as(F.glu, "glu")


@translates(library.relu)
def _rectified(call: Call, input: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    output = ops.relu(input) if limit is None else F.hardtanh(input, 0, limit)
    stopped = output <= 0 if limit is None else (output <= 0) | (output >= limit)
    return output, apply(PackBits(), stopped.movedim(1, -1))[0]


@translates(library.relu_backward)
def _relu_backward(call: Call, gradient: Tensor, stopped: Tensor) -> Tensor:
    return ops.where(apply(UnpackBits(), stopped)[0].movedim(-1, 1), 0, gradient)


@translates("gelu_backward")
def _gelu_backward(call: Call, gradient: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
    return FORMULAS["gelu" if approximate == "none" else "tanh_gelu"].gradient(gradient, input)


@translates("leaky_relu_backward")
def _leaky_relu_backward(call: Call, gradient: Tensor, kept: Tensor, slope: float, is_result: bool) -> Tensor:
    if is_result and slope < 0:
        raise Unsupported("with a negative slope, the output does not tell the input's sign")
    return FORMULAS["leaky_relu"].gradient(gradient, kept, slope)


@translates("elu")
def _elu(call: Call, input: Tensor, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Tensor:
    return cast(FORMULAS["elu"].value(widened(input), alpha, scale, input_scale), input.dtype)


@translates("elu_backward")
def _elu_backward(
    call: Call, gradient: Tensor, alpha: float, scale: float, rate: float, is_result: bool, kept: Tensor
) -> Tensor:
    if not is_result:
        return FORMULAS["elu"].gradient(gradient, kept, alpha, scale, rate)
    return cast(gradient * ops.where(kept > 0, scale, (widened(kept) + alpha * scale) * rate), kept.dtype)


def _enter_from_output(name: str) -> None:
    formula = WIDENED_RULES[name][0]
    assert formula is not None
    same_as(
        lambda gradient, output: cast(formula(widened(gradient), widened(output)), output.dtype), f"{name}_backward"
    )


_enter_from_output("sigmoid")
_enter_from_output("tanh")


@translates("glu_backward")
def _glu_backward(call: Call, gradient: Tensor, input: Tensor, dim: int) -> Tensor:
    return pulled_back(lambda input: F.glu(input, dim), gradient, input)[0]


@translates("_prelu_kernel")
def _prelu(call: Call, input: Tensor, weight: Tensor) -> Tensor:
    return FORMULAS["leaky_relu"].value(input, weight)


@translates("_prelu_kernel_backward")
def _prelu_backward(call: Call, gradient: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return FORMULAS["leaky_relu"].pullback(gradient, input, weight), ops.where(input > 0, 0, input * gradient)


@translates("_softmax")
def _softmax(call: Call, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.softmax(input, dim, call.dtype())


@translates("_log_softmax")
def _log_softmax(call: Call, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.log_softmax(input, dim, call.dtype())


@translates("_safe_softmax")
def _safe_softmax(call: Call, input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Attention's: a row that is masked throughout gives zeros."""
    return ops.where(input.amax(dim, keepdim=True) == -math.inf, 0, ops.softmax(input, dim, call.dtype()))


def _enter_softmax_gradient(name: str) -> None:
    formula = log_softmax_gradient if name == "log_softmax" else softmax_gradient

    def backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: DType) -> Tensor:
        shape = output.shape or (1,)
        result = formula(reshaped(gradient, shape), reshaped(output, shape), dim % len(shape), input_dtype)
        return reshaped(result, output.shape)

    same_as(backward, f"_{name}_backward_data")


_enter_softmax_gradient("softmax")
_enter_softmax_gradient("log_softmax")
