"""The distributions that augmentation code samples from. They draw from the default stream."""

import math
from collections.abc import Sequence

from minidl import ops
from minidl.core import dtypes
from minidl.namespaces import missing_names
from minidl.ops.arguments import Operand
from minidl.ops.promotion import floating
from minidl.tensor import Tensor, get_default_dtype
from minidl.tracing import is_tracing

__all__ = ["Beta", "Normal", "Uniform"]

_GAMMA_TRIES = 12  # each succeeds 95 times in 100 or more, so all fail less often than once in 10**15


def _parameters(*values: Operand) -> tuple[Tensor, ...]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    like = min(tensors, key=lambda tensor: tensor.is_cpu, default=None)  # one on the card, if any is
    dtype, device = (get_default_dtype(), None) if like is None else (floating(like.dtype), like.device)
    return ops.broadcast_tensors(*[ops.as_tensor(value, dtype, device) for value in values])


def _validate(name: str, rule: str, holds: Tensor, validate_args: bool | None) -> None:
    if validate_args is not False and not is_tracing() and not holds.all():
        raise ValueError(f"{name}: {rule}")


def _expanded(parameter: Tensor, sample_shape: Sequence[int]) -> Tensor:
    return parameter.expand((*sample_shape, *parameter.shape))


def _log_gamma_sample(shape: Tensor) -> Tensor:
    """The logarithm of a Gamma(shape) sample: Marsaglia and Tsang's method for shape + 1, scaled back down."""
    offset = shape + 2 / 3
    normal = ops.randn_like(_expanded(shape, (_GAMMA_TRIES,)))
    log_cube = 3 * (normal / (9 * offset).sqrt()).log1p()
    accepted = ops.rand_like(normal).log() < normal * normal / 2 + offset * (1 - log_cube.exp() + log_cube)
    chosen = log_cube.gather(0, accepted.byte().argmax(0, keepdim=True))[0]
    return offset.log() + chosen + (-ops.rand_like(shape)).log1p() / shape


class Beta:
    def __init__(self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = first, second = _parameters(concentration1, concentration0)
        _validate("Beta", "both concentrations must be positive", (first > 0) & (second > 0), validate_args)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        first, second = (
            _log_gamma_sample(_expanded(concentration.detach().to(dtypes.float64), sample_shape))
            for concentration in (self.concentration1, self.concentration0)
        )
        return (first - second).sigmoid().to(self.concentration1.dtype)


class Normal:
    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale = _parameters(loc, scale)
        _validate("Normal", "scale must be positive", self.scale > 0, validate_args)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + self.scale * ops.randn_like(_expanded(self.loc, sample_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return ((value - self.loc) / self.scale).square() / -2 - self.scale.log() - math.log(2 * math.pi) / 2


class Uniform:
    def __init__(self, low: Operand, high: Operand, validate_args: bool | None = None) -> None:
        self.low, self.high = _parameters(low, high)
        _validate("Uniform", "low must be less than high", self.low < self.high, validate_args)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.low + (self.high - self.low) * ops.rand_like(_expanded(self.low, sample_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()


__getattr__ = missing_names(globals())
