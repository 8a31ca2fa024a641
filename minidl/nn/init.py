"""Fills parameters in place, outside autograd."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from minidl import ops
from minidl.autograd import no_grad
from minidl.core import dtypes
from minidl.namespaces import missing_names
from minidl.nn.functional.arguments import require_choice
from minidl.ops.arguments import require_rank
from minidl.ops.calling import checks_tensors
from minidl.tensor import Tensor, from_host

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
_drawing = ContextVar("minidl_drawing_weights", default=True)


@contextmanager
def without_draws() -> Iterator[None]:
    """Uniform and normal fills do nothing. For layers whose weights are about to be loaded, since drawing is slow."""
    token = _drawing.set(False)
    try:
        yield
    finally:
        _drawing.reset(token)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    require_choice("calculate_gain", "nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    require_rank("fan in and fan out", tensor, 2)
    taps = math.prod(tensor.shape[2:])
    return tensor.shape[1] * taps, tensor.shape[0] * taps


def _fill_from_host(tensor: Tensor, values: np.ndarray) -> Tensor:
    with no_grad():
        return tensor.copy_(from_host(np.ascontiguousarray(values).reshape(tensor.shape), tensor._backend))


@checks_tensors
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    with no_grad():
        return tensor.uniform_(a, b, generator=generator) if _drawing.get() else tensor


@checks_tensors
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    with no_grad():
        return tensor.normal_(mean, std, generator=generator) if _drawing.get() else tensor


@checks_tensors
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Any = None
) -> Tensor:
    """A normal distribution cut to [a, b], drawn by inverting its distribution function."""
    from scipy.special import ndtr, ndtri

    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: needs a < b and std > 0, got a={a}, b={b} and std={std}")
    if not _drawing.get():
        return tensor
    uniform = ops.rand(tensor.shape, dtype=dtypes.float64, device=tensor.device, generator=generator)._to_host()
    side = -1 if a > mean else 1  # the lower tail is the one that floats resolve well
    low, high = ndtr(side * (a - mean) / std), ndtr(side * (b - mean) / std)
    return _fill_from_host(tensor, np.clip(mean + side * std * ndtri(low + uniform * (high - low)), a, b))


@checks_tensors
def constant_(tensor: Tensor, val: float) -> Tensor:
    with no_grad():
        return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


@checks_tensors
def eye_(tensor: Tensor) -> Tensor:
    require_rank("eye_", tensor, 2, 2)
    return _fill_from_host(tensor, np.eye(tensor.shape[0], tensor.shape[1]))


@checks_tensors
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution weight that passes as many channels as it can through unchanged."""
    require_rank("dirac_", tensor, 3, 5)
    outputs, inputs, *kernel = tensor.shape
    if outputs % groups:
        raise ValueError(f"dirac_: groups={groups} must divide the first axis of {tuple(tensor.shape)}")
    values = np.zeros(tensor.shape)
    centre: list[Any] = [size // 2 for size in kernel]
    values[:, :, *centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _fill_from_host(tensor, values)


@checks_tensors
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """Orthonormal rows, or columns if they are fewer, once the trailing axes are flattened."""
    require_rank("orthogonal_", tensor, 2)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = (max(rows, columns), min(rows, columns))
    draws = ops.randn(tall, dtype=dtypes.float64, device=tensor.device, generator=generator)
    basis, triangle = np.linalg.qr(draws._to_host())
    basis *= gain * np.sign(np.diag(triangle))  # QR's own choice of signs would bias the distribution
    return _fill_from_host(tensor, basis.T if rows < columns else basis)


def _uniform_with_deviation(tensor: Tensor, deviation: float, generator: Any) -> Tensor:
    bound = math.sqrt(3) * deviation
    return uniform_(tensor, -bound, bound, generator)


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(1, sum(_calculate_fan_in_and_fan_out(tensor))))


@checks_tensors
def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    return _uniform_with_deviation(tensor, _xavier_deviation(tensor, gain), generator)


@checks_tensors
def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def _kaiming_deviation(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    require_choice("kaiming", "mode", mode.lower(), ("fan_in", "fan_out"))
    fan = _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(1, fan))


@checks_tensors
def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    return _uniform_with_deviation(tensor, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


@checks_tensors
def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


def default_uniform_(weight: Tensor, bias: Tensor | None) -> None:
    """How linear and convolution layers start: uniform within 1 / sqrt(fan in)."""
    fan_in, _ = _calculate_fan_in_and_fan_out(weight)
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    uniform_(weight, -bound, bound)
    if bias is not None:
        uniform_(bias, -bound, bound)


__getattr__ = missing_names(globals())
