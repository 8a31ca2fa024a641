"""Exponentials, logarithms, trigonometry and rounding. Integer input gives the default float dtype."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from minidl.autograd.function import Function
from minidl.core import dtypes
from minidl.core.dtypes import DType, compute_dtype
from minidl.ops.arguments import Operand, as_operand, require_float
from minidl.ops.calling import operation, require_tensor
from minidl.ops.elementary import autocast_widens, cast, copied, filled, pointwise, widened
from minidl.ops.promotion import floating, promoted
from minidl.tensor.declaration import Tensor
from minidl.tracing.composites.composite import composite

__all__ = [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "ceil", "cos", "cosh", "deg2rad", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "fix", "floor",
    "frac", "hypot", "log", "log1p", "log2", "log10", "logaddexp", "logit", "rad2deg", "round", "rsqrt", "sigmoid",
    "sin", "sinc", "sinh", "sqrt", "tan", "tanh", "trunc", "xlogy",
]  # fmt: skip

Unary = Callable[[Tensor], Tensor]

_GAUSSIAN_REACH = 28  # from here on exp(-x ** 2) is 0 in float64
_ONE_SIDED = 20  # from here on exp(-x) is lost beside exp(x)


def _result_dtype(input: Tensor, sensitive: bool) -> DType:
    return dtypes.float32 if sensitive and autocast_widens(input) else floating(input.dtype)


def _named(name: str, function: Unary) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return operation(function)


def _primitive(op: str, sensitive: bool = False) -> Callable[..., Tensor]:
    """`sensitive` marks a function that autocast runs in float32."""

    def function(input: Tensor) -> Tensor:
        return pointwise(op, _result_dtype(input, sensitive), input)

    return _named(op, function)


def _rounding(op: str) -> Callable[..., Tensor]:
    def function(input: Tensor) -> Tensor:
        return copied(input) if input.dtype.kind == "integer" else pointwise(op, input.dtype, input)

    return _named(op, function)


def _rounded_once(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Runs `formula(*tensors)` as one fused program, in the compute dtype. Takes the result's dtype first."""

    @composite
    @wraps(formula)
    def run(dtype: DType, *tensors: Tensor) -> Tensor:
        return cast(formula(*[cast(tensor, compute_dtype(dtype)) for tensor in tensors]), dtype)

    return run


def _derived(sensitive: bool = False) -> Callable[[Unary], Callable[..., Tensor]]:
    """Makes a public function from a formula on tensors of the compute dtype."""

    def decorate(formula: Unary) -> Callable[..., Tensor]:
        run = _rounded_once(formula)

        def function(input: Tensor) -> Tensor:
            return run(_result_dtype(input, sensitive), input)

        function.__doc__ = formula.__doc__
        return _named(formula.__name__, function)

    return decorate


class _KnownSlope(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, formula: Unary, slope: Unary) -> Tensor:
        ctx.save_for_backward(x)
        ctx.slope = slope
        return formula(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        return gradient * cast(ctx.slope(x), x.dtype), None, None


def _with_slope(slope: Callable[[Any], Any]) -> Callable[[Unary], Unary]:
    """For a formula whose own derivative would cancel or overflow."""

    def decorate(formula: Unary) -> Unary:
        return wraps(formula)(lambda x: _KnownSlope.apply(x, formula, slope))

    return decorate


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, also where exp(x) overflows."""
    root = (x / 2).exp()
    return root * (root / 2)


def _gaussian(x: Tensor) -> Tensor:
    """exp(-x ** 2) in float64. The square's rounding error would be magnified by x ** 2, so its main part is exact."""
    x = cast(x, dtypes.float64).clamp(-_GAUSSIAN_REACH, _GAUSSIAN_REACH)
    head = (x.detach() * 2**20).trunc() / 2**20
    return (-head * head).exp() * ((head - x) * (head + x)).exp()


def _erfc_slope(x: Tensor) -> Tensor:
    return _gaussian(x) * (-2 / math.sqrt(math.pi))


def _erfinv_slope(y: Tensor) -> Tensor:
    return erfinv(y).square().exp() * (math.sqrt(math.pi) / 2)


def _upper_tail(x: Tensor) -> Tensor:
    """erfc(x) in float64 for x >= 0, to the precision of x's dtype, as a sum of positive terms.

    It is (2 x / pi) exp(-x ** 2) times the integral over t > 0 of exp(-t ** 2) / (t ** 2 + x ** 2). The midpoint rule
    with step h gives that to exp(-(pi / h) ** 2), once the pole at t = i x is allowed for (Chiarella and Reichel).
    """
    step, count = (0.5, 13) if x.dtype is dtypes.float64 else (0.7, 7)
    x = cast(x, dtypes.float64).clamp(max=_GAUSSIAN_REACH)
    square, nodes = x * x, [((number + 0.5) * step) ** 2 for number in reversed(range(count))]
    first, *others = (pointwise("div", x.dtype, math.exp(-node), square + node) for node in nodes)
    pole = ((x * (-2 * math.pi / step)).sigmoid() * 2).masked_fill(x > math.pi / step, 0)
    return sum(others, first) * x * (2 * step / math.pi) * _gaussian(x) + pole


def _cosine_of_arcsine(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt()


exp = _primitive("exp", sensitive=True)
expm1 = _primitive("expm1", sensitive=True)
log = _primitive("log", sensitive=True)
log1p = _primitive("log1p", sensitive=True)
rsqrt = _primitive("rsqrt", sensitive=True)
sqrt = _primitive("sqrt")
sin = _primitive("sin")
cos = _primitive("cos")
tanh = _primitive("tanh")
sigmoid = _primitive("sigmoid")
erf = _primitive("erf")

floor = _rounding("floor")
ceil = _rounding("ceil")
trunc = _rounding("trunc")
_round = _rounding("round")


@_derived()
def exp2(x: Tensor) -> Tensor:
    return pointwise("pow", x.dtype, 2, x)


@_derived(sensitive=True)
def log2(x: Tensor) -> Tensor:
    return pointwise("log", dtypes.float64, x) / math.log(2)  # in float64, so that a power of 2 gives a whole number


@_derived(sensitive=True)
def log10(x: Tensor) -> Tensor:
    return pointwise("log", dtypes.float64, x) / math.log(10)


@_derived(sensitive=True)
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@_derived(sensitive=True)
def asin(x: Tensor) -> Tensor:
    return pointwise("atan2", x.dtype, x, _cosine_of_arcsine(x))


@_derived(sensitive=True)
def acos(x: Tensor) -> Tensor:
    return pointwise("atan2", x.dtype, _cosine_of_arcsine(x), x)


@_derived()
def atan(x: Tensor) -> Tensor:
    return pointwise("atan2", x.dtype, x, 1)


@_derived(sensitive=True)
@_with_slope(lambda x: cosh(x))
def sinh(x: Tensor) -> Tensor:
    return ((x.expm1() - (-x).expm1()) / 2).where(x.abs() < _ONE_SIDED, _half_exp(x) - _half_exp(-x))


@_derived(sensitive=True)
@_with_slope(sinh)
def cosh(x: Tensor) -> Tensor:
    return ((x.exp() + (-x).exp()) / 2).where(x.abs() < _ONE_SIDED, _half_exp(x.abs()))


@_derived()
@_with_slope(lambda x: (x.abs() - 1).rsqrt() * (x.abs() + 1).rsqrt())
def acosh(x: Tensor) -> Tensor:
    return (x.log() + math.log(2)).where(x > 1e9, (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@_derived()
@_with_slope(lambda x: 1 / ((1 - x) * (1 + x)))
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2


@_derived()
@_with_slope(_erfc_slope)
def erfc(x: Tensor) -> Tensor:
    tail = _upper_tail(x.abs())
    return cast((2 - tail).where(x < 0, tail), x.dtype)


@_derived()
def deg2rad(x: Tensor) -> Tensor:
    return x * (math.pi / 180)


@_derived()
def rad2deg(x: Tensor) -> Tensor:
    return x * (180 / math.pi)


@_derived()
def asinh(x: Tensor) -> Tensor:
    size = x.where(x >= 0, -x)
    huge = size > 1e9  # the square would overflow, and the 1 beside it is lost in any dtype
    small, large = size.masked_fill(huge, 0), size.where(huge, 1)
    result = (large.log() + math.log(2)).where(huge, (small + small * small / (1 + (1 + small * small).sqrt())).log1p())
    return result.where(x >= 0, -result)


@_derived(sensitive=True)
@_with_slope(_erfinv_slope)
def erfinv(y: Tensor) -> Tensor:
    """Winitzki's estimate, good to 0.2%, polished by Halley's method in float64."""
    size = cast(y, dtypes.float64).abs()
    logarithm = (-size.square()).log1p()
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = ((middle * middle - logarithm / 0.147).sqrt() - middle).abs().sqrt()
    for _ in range(3):
        miss = x.erf() - size
        if y.dtype is dtypes.float64:  # near 1, erf has no digits to spare
            miss = miss.where(size < 0.5, 1 - size - _upper_tail(x))
        newton = miss * (x * x).exp() * (math.sqrt(math.pi) / 2)
        x = x - newton / (1 + x * newton)
    return cast(x.where(size != 1, math.inf), y.dtype) * y.sign()


@_derived()
def sinc(x: Tensor) -> Tensor:
    angle = x.where(x != 0, 1) * math.pi
    return (angle.sin() / angle).where(x != 0, 1)


@operation
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if not decimals:
        return _round(input)
    require_float("round with decimals", input.dtype)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return pointwise("div", input.dtype, _round(widened(input) * scale), scale)
    return pointwise("mul", input.dtype, _round(widened(input) / scale), scale)


@operation
def frac(input: Tensor) -> Tensor:
    require_float("frac", input.dtype)
    return input - trunc(input)


@operation
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    dtype = floating(input.dtype)
    x = cast(input, compute_dtype(dtype))
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return pointwise("log", dtype, x / (1 - x))


@operation
def atan2(input: Tensor, other: Tensor) -> Tensor:
    return pointwise("atan2", floating(promoted(input, other)), input, other)


@_rounded_once
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    scale = x.detach().abs().maximum(y.detach().abs())  # keeps the squares in range
    scale = scale.where((scale > 0) & (scale < math.inf), 1)
    return ((x / scale).square() + (y / scale).square()).sqrt() * scale


@operation
def hypot(input: Tensor, other: Tensor) -> Tensor:
    return _hypot(floating(promoted(input, other)), input, other)


@_rounded_once
def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    larger = x.maximum(y)
    gap = (x.minimum(y) - larger).masked_fill((x == y) & x.isinf(), 0)
    return larger + gap.exp().log1p()


@operation
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    return _logaddexp(floating(promoted(input, other)), input, other)


@_rounded_once
def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * y.where((x != 0) | (y > 0) & (y < math.inf) | y.isnan(), 1).log()


@operation
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
    operands = as_operand("xlogy", input), as_operand("xlogy", other)
    like = other if isinstance(other, Tensor) else input
    require_tensor("xlogy", "input", like)
    dtype = floating(promoted(*operands))
    tensors = [x if isinstance(x, Tensor) else filled((), x, compute_dtype(dtype), like._backend) for x in operands]  # type: ignore[union-attr]
    return _xlogy(dtype, *tensors)


arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
fix = trunc
