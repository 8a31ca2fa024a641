"""Checks gradients against central differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.autograd.functional import grad
from minidl.autograd.modes import enable_grad
from minidl.core import dtypes
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage


class GradcheckError(RuntimeError):
    """A gradient that differs from the finite differences."""


def _like(tensor: Tensor, values: np.ndarray) -> Tensor:
    storage = tensor._storage
    buffer = storage.backend.from_host(values.astype(tensor.dtype.numpy).reshape(tensor.shape))
    return Storage(storage.backend, tensor._spec, buffer).tensor()


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor._to_host().astype(np.float64).ravel()


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _float_outputs(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    return [item for item in _as_tuple(function(*inputs)) if isinstance(item, Tensor) and item.is_floating_point()]


def _numerical(evaluate: Callable[[], np.ndarray], tensor: Tensor, eps: float) -> np.ndarray:
    """The Jacobian, with a row for each element of `tensor`. It is changed in place, so a closure may hold it."""
    original, rows = _flat(tensor), []
    try:
        for element in range(original.size):
            sides = []
            for step in (eps, -eps):
                moved = original.copy()
                moved[element] += step
                tensor.data._assign(_like(tensor, moved))
                sides.append(evaluate())
            rows.append((sides[0] - sides[1]) / (2 * eps))
    finally:
        tensor.data._assign(_like(tensor, original))
    return np.array(rows)


def _analytical(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[np.ndarray]:
    columns: list[list[np.ndarray]] = [[] for _ in tensors]
    for output in outputs:
        for element in range(output.numel()):
            seed = _like(output, np.arange(output.numel()) == element)
            found = grad(output, tensors, seed, retain_graph=True, materialize_grads=True)
            for column, gradient in zip(columns, found, strict=True):
                column.append(_flat(gradient))
    return [np.array(column).T for column in columns]


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Whether the gradients of `func` match finite differences. The whole Jacobian is checked, in any `fast_mode`."""
    inputs = _as_tuple(inputs)
    tensors = [item for item in inputs if isinstance(item, Tensor) and item.requires_grad]
    if not tensors:
        raise ValueError("gradcheck: at least one input must require grad")
    if any(tensor.dtype is not dtypes.float64 for tensor in tensors):
        warnings.warn("gradcheck: an input is not float64, so the check is likely to fail from rounding", stacklevel=3)
    outputs = _float_outputs(func, inputs)
    # Outputs with no history are left out if others have one. If none has, all must be constant.
    checked = [at for at, output in enumerate(outputs) if output.requires_grad]
    jacobians = _analytical([outputs[at] for at in checked], tensors)

    def evaluate() -> np.ndarray:
        results = _float_outputs(func, inputs)
        return np.concatenate([np.empty(0), *(_flat(results[at]) for at in checked or range(len(results)))])

    for position, (tensor, jacobian) in enumerate(zip(tensors, jacobians, strict=True)):
        numerical = _numerical(evaluate, tensor, eps)
        analytical = jacobian if jacobian.size else np.zeros_like(numerical)
        if not np.allclose(analytical, numerical, rtol=rtol, atol=atol):
            if not raise_exception:
                return False
            raise GradcheckError(
                f"Jacobian mismatch with respect to input {position},\n"
                f"numerical:\n{numerical}\nanalytical:\n{analytical}"
            )
    return True


@enable_grad()
def gradgradcheck(func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any) -> bool:
    """`gradcheck` on the gradient of `func`, as a function of the inputs and of the outputs' gradients."""
    inputs = _as_tuple(inputs)

    def differentiable_outputs(args: Sequence[Any]) -> list[Tensor]:
        return [output for output in _float_outputs(func, args) if output.requires_grad]

    if grad_outputs is None:
        random = np.random.default_rng(0)
        outputs = differentiable_outputs(inputs)
        grad_outputs = [_like(output, random.uniform(-1, 1, output.numel())).requires_grad_() for output in outputs]

    def gradient(*args: Any) -> tuple[Any, ...]:
        given, seeds = args[: len(inputs)], args[len(inputs) :]
        tensors = [item for item in given if isinstance(item, Tensor) and item.requires_grad]
        return grad(differentiable_outputs(given), tensors, seeds, create_graph=True, allow_unused=True)

    return gradcheck(gradient, (*inputs, *_as_tuple(grad_outputs)), **options)
