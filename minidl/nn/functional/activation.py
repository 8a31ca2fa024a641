"""Activations. Each is a formula and its slope, so that backward keeps one tensor and makes one pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minidl import ops
from minidl.autograd import Function
from minidl.core.dtypes import DType
from minidl.core.errors import ShapeError
from minidl.nn.functional.arguments import require_float
from minidl.ops.calling import checks_tensors, require_tensor
from minidl.ops.elementary import along, row_major, widened
from minidl.tensor import Tensor
from minidl.tensor.autocast import autocast_operands
from minidl.tracing import composite

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
GELU_CUBIC, GELU_GAIN = 0.044715, 2 * math.sqrt(2 / math.pi)


class Formula(NamedTuple):
    value: Callable[..., Tensor]  # (x, *constants)
    pullback: Callable[..., Tensor]  # (gradient, x, *constants)
    # The pullback is right when given the output for x. The next layer keeps that anyway.
    from_output: bool = False

    def gradient(self, gradient: Tensor, kept: Tensor, *constants: float) -> Tensor:
        """The pullback, rounded once."""
        return self.pullback(widened(gradient), widened(kept), *constants).to(kept.dtype)


class _Activate(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, formula: Formula, constants: tuple[float, ...]) -> Tensor:
        output = formula.value(widened(input), *constants).to(input.dtype)
        ctx.save_for_backward(output if formula.from_output else input)
        ctx.formula, ctx.constants = formula, constants
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = ctx.saved_tensors
        return ctx.formula.gradient(gradient, kept, *ctx.constants), None, None


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _tanh_cdf(x: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2 u)."""
    return (x * (x * x * (GELU_GAIN * GELU_CUBIC) + GELU_GAIN)).sigmoid()


def _tanh_gelu_pullback(gradient: Tensor, x: Tensor) -> Tensor:
    gate = _tanh_cdf(x)
    return gradient * gate * (1 + x * (1 - gate) * (x * x * (3 * GELU_GAIN * GELU_CUBIC) + GELU_GAIN))


def _silu_pullback(gradient: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return gradient * gate * (1 + x * (1 - gate))


def _log1p_exp(x: Tensor) -> Tensor:
    positive = x > 0
    return ops.where(positive, x, 0) + ops.where(positive, -x, x).exp().log1p()


def _mish_pullback(gradient: Tensor, x: Tensor) -> Tensor:
    gate = _log1p_exp(x).tanh()
    return gradient * (gate + x * x.sigmoid() * (1 - gate * gate))


def _leak(values: Tensor, x: Tensor, slope: Any) -> Tensor:
    return ops.where(x > 0, values, values * slope)


FORMULAS = {
    "hardtanh": Formula(
        lambda x, low, high: x.clamp(low, high), lambda g, x, low, high: ops.where((x <= low) | (x >= high), 0, g)
    ),
    "relu6": Formula(lambda x: x.clamp(0, 6), lambda g, y: ops.where((y <= 0) | (y >= 6), 0, g), from_output=True),
    "leaky_relu": Formula(lambda x, slope: _leak(x, x, slope), _leak, from_output=True),
    "folding_relu": Formula(lambda x, slope: _leak(x, x, slope), _leak),
    "threshold": Formula(
        lambda x, limit, value: ops.where(x <= limit, value, x), lambda g, x, limit, _: ops.where(x <= limit, 0, g)
    ),
    "elu": Formula(
        lambda x, alpha, scale, rate: ops.where(x > 0, x * scale, (x * rate).expm1() * (alpha * scale)),
        lambda g, x, alpha, scale, rate: (
            g * ops.where(x > 0, scale, (x.clamp(max=0) * rate).exp() * (alpha * scale * rate))
        ),
    ),
    "gelu": Formula(
        lambda x: x * _normal_cdf(x),
        lambda g, x: g * (_normal_cdf(x) + x * (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))),
    ),
    "tanh_gelu": Formula(lambda x: x * _tanh_cdf(x), _tanh_gelu_pullback),
    "silu": Formula(lambda x: x * x.sigmoid(), _silu_pullback),
    "mish": Formula(lambda x: x * _log1p_exp(x).tanh(), _mish_pullback),
    "hardsigmoid": Formula(lambda x: (x + 3).clamp(0, 6) / 6, lambda g, x: ops.where(x.abs() < 3, g / 6, 0)),
    "hardswish": Formula(
        lambda x: x * (x + 3).clamp(0, 6) / 6,
        lambda g, x: ops.where(x <= -3, 0, ops.where(x < 3, g * (x / 3 + 0.5), g)),
    ),
    "softplus": Formula(
        lambda x, beta, limit: ops.where(x * beta > limit, x, _log1p_exp(x * beta) / beta),
        lambda g, x, beta, limit: ops.where(x * beta > limit, g, g * (x * beta).sigmoid()),
    ),
    "logsigmoid": Formula(lambda x: -_log1p_exp(-x), lambda g, x: g * (-x).sigmoid()),
    "softsign": Formula(lambda x: x / (x.abs() + 1), lambda g, x: g / (x.abs() + 1).square()),
}
ALSO_FOR_INTEGERS = ("hardtanh", "relu6", "threshold")


@composite
def _evaluate(name: str, input: Tensor, *constants: float) -> Tensor:
    if name not in ALSO_FOR_INTEGERS:
        require_float(name, input)
    return _Activate.apply(input, FORMULAS[name], constants)


def _activate(name: str, input: Tensor, *constants: float, inplace: bool = False) -> Tensor:
    require_tensor(name, "input", input)
    output = _evaluate(name, input, *constants)
    if not inplace:
        return output
    input._assign(output)
    return input


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return ops.relu_(input) if inplace else ops.relu(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x, clamped to [0, 6]."""
    return _activate("relu6", input, inplace=inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x, clamped to [min_val, max_val]."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val={min_val} must not exceed max_val={max_val}")
    return _activate("hardtanh", input, min_val, max_val, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, else negative_slope * x."""
    return _activate("leaky_relu" if negative_slope >= 0 else "folding_relu", input, negative_slope, inplace=inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it exceeds `threshold`, else `value`."""
    return _activate("threshold", input, threshold, value, inplace=inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return _activate("elu", input, alpha, 1.0, 1.0, inplace=inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, else alpha * (exp(x / alpha) - 1)."""
    return _activate("elu", input, alpha, 1.0, 1 / alpha, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The ELU that keeps a mean of 0 and a variance of 1."""
    return _activate("elu", input, SELU_ALPHA, SELU_SCALE, 1.0, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, exact or by its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return _activate("gelu" if approximate == "none" else "tanh_gelu", input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _activate("silu", input, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _activate("mish", input, inplace=inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return _activate("hardsigmoid", input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return _activate("hardswish", input, inplace=inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x itself where beta * x exceeds `threshold`."""
    return _activate("softplus", input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), without underflow."""
    return row_major(_activate("logsigmoid", input))


def softsign(input: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return _activate("softsign", input)


@composite
def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim > 1 or weight.numel() not in (1, input.shape[1] if input.ndim > 1 else 1):
        raise ShapeError(
            f"prelu: weight needs one value, or one a channel of input {tuple(input.shape)}, got {tuple(weight.shape)}"
        )
    return _leak(input, input, along(weight, 1, input.ndim) if input.ndim > 1 else weight.reshape(()))


@checks_tensors
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """x where it is positive, else weight * x."""
    return _prelu(*autocast_operands(input, weight))


@checks_tensors
@composite
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim`, times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ShapeError(f"glu: axis {dim} of input {tuple(input.shape)} must have an even size")
    values, gate = widened(input).chunk(2, dim)
    return (values * gate.sigmoid()).to(input.dtype)


def _class_axis(input: Tensor, dim: int | None) -> int:
    """PyTorch's guess where no axis is given."""
    return dim if dim is not None else 0 if input.ndim in (0, 1, 3) else 1


@checks_tensors
def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """exp(x), scaled to sum to 1 along `dim`."""
    return input.softmax(_class_axis(input, dim), dtype=dtype)


@checks_tensors
def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """log(softmax(x)), without underflow."""
    return input.log_softmax(_class_axis(input, dim), dtype=dtype)
