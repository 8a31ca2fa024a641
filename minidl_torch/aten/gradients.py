"""Backward operators, from minidl's own gradient of the forward function. What they don't need of it is dead code."""

from collections.abc import Callable, Sequence

from minidl import autograd
from minidl.ops.elementary import filled
from minidl.tensor import Tensor


def pulled_back(function: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The inputs' gradients, given that of `function(*inputs)`."""
    with autograd.enable_grad():
        leaves = [input.detach().clone().requires_grad_() for input in inputs]
        gradients = autograd.grad(function(*leaves), leaves, gradient)
    return tuple(found for found in gradients if found is not None)


def transposed(linear: Callable[[Tensor], Tensor], gradient: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of a linear function's input, which has that shape."""
    return pulled_back(linear, gradient, filled(tuple(shape), 0, gradient.dtype, gradient._backend))[0]
