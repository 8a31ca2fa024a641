"""The activations that are also tensor methods. Each keeps only its output for backward."""

from typing import Any

from minidl.autograd.function import Function
from minidl.core import dtypes
from minidl.core.dtypes import DType, compute_dtype
from minidl.ops.arguments import as_dtype, axis_of, require_float
from minidl.ops.calling import in_place, operation
from minidl.ops.elementary import autocast_widens, cast, copied, pointwise, reduced, reshaped, row_major, widened
from minidl.tensor.declaration import Tensor
from minidl.tracing.composites.composite import composite

__all__ = ["log_softmax", "relu", "relu_", "softmax"]


class Relu(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        output = pointwise("maximum", input.dtype, input, 0)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (output,) = ctx.saved_tensors
        return pointwise("where", gradient.dtype, pointwise("le", output.dtype, output, 0), 0, gradient)


@composite
def _relu(input: Tensor) -> Tensor:
    return Relu.apply(input)


@operation
def relu(input: Tensor) -> Tensor:
    return _relu(input) if input.requires_grad else pointwise("maximum", input.dtype, input, 0)


relu_ = in_place(relu)


def _shifted(input: Tensor, axis: int, dtype: DType) -> Tensor:
    return pointwise("sub", compute_dtype(dtype), input, reduced("max", input, (axis,)))


def softmax_gradient(gradient: Tensor, output: Tensor, axis: int, dtype: DType) -> Tensor:
    gradient = widened(gradient)
    return cast((gradient - reduced("sum", gradient * output, (axis,))) * output, dtype)


def log_softmax_gradient(gradient: Tensor, output: Tensor, axis: int, dtype: DType) -> Tensor:
    total = reduced("sum", gradient, (axis,), compute_dtype(gradient.dtype))
    return cast(gradient - widened(output).exp() * total, dtype)


class Softmax(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, axis: int, dtype: DType) -> Tensor:
        weights = _shifted(input, axis, dtype).exp()
        output = pointwise("div", dtype, weights, reduced("sum", weights, (axis,)))
        ctx.save_for_backward(output)
        ctx.axis, ctx.dtype = axis, input.dtype
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (output,) = ctx.saved_tensors
        return softmax_gradient(gradient, output, ctx.axis, ctx.dtype), None, None


class LogSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, axis: int, dtype: DType) -> Tensor:
        shifted = _shifted(input, axis, dtype)
        output = pointwise("sub", dtype, shifted, reduced("sum", shifted.exp(), (axis,)).log())
        ctx.save_for_backward(output)
        ctx.axis, ctx.dtype = axis, input.dtype
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (output,) = ctx.saved_tensors
        return log_softmax_gradient(gradient, output, ctx.axis, ctx.dtype), None, None


@composite
def _normalized(function: type[Function], input: Tensor, axis: int, dtype: DType) -> Tensor:
    return row_major(function.apply(input, axis, dtype))


def _along(name: str, function: type[Function], input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    axis = axis_of(name, dim, input.ndim)
    if dtype is None:
        dtype = dtypes.float32 if autocast_widens(input) else input.dtype
    dtype = as_dtype(name, dtype)
    require_float(name, dtype)
    if dtypes.promote_types(input.dtype, dtype) is not dtype or input.dtype.kind != "float":
        input = cast(input, dtype)
    if not input.numel():
        return copied(input, dtype)
    return reshaped(_normalized(function, reshaped(input, input.shape or (1,)), axis, dtype), input.shape)


@operation
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _along("softmax", Softmax, input, dim, dtype)


@operation
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _along("log_softmax", LogSoftmax, input, dim, dtype)
