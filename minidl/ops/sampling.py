"""Random tensors. They match PyTorch's in distribution, and are the same on every backend up to rounding."""

import math
from collections.abc import Callable
from typing import Any

from minidl.core import dtypes
from minidl.core.dtypes import DType, compute_dtype
from minidl.core.errors import ShapeError
from minidl.core.spec import Shape, broadcast_shapes, check_shape
from minidl.ops.arguments import Operand, as_integer, as_number, integers, require_float, require_rank
from minidl.ops.calling import operation
from minidl.ops.checking import checked
from minidl.ops.creation import Target, target_of
from minidl.ops.elementary import broadcast, cast, pointwise
from minidl.ops.generator import Generator, draw, random_bits
from minidl.ops.promotion import iinfo
from minidl.ops.sorting import searchsorted
from minidl.tensor.declaration import Tensor
from minidl.tracing.composites.composite import composite

__all__ = [
    "bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm",
]  # fmt: skip

_PRECISION = {dtypes.float64: 53, dtypes.float32: 24, dtypes.float16: 11, dtypes.bfloat16: 8}


def _fraction(bits: Tensor, width: int, dtype: DType) -> Tensor:
    """The lowest `width` bits, as a number in [0, 1)."""
    return pointwise("mul", dtype, bits & (2**width - 1), 2.0**-width)


@composite
def _uniform(state: Tensor, shape: Shape, dtype: DType) -> Tensor:
    return _fraction(random_bits(state, shape), _PRECISION[dtype], dtype)


@composite
def _normal(state: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Box and Muller's method. Below float64, one draw has bits enough for both the radius and the angle."""
    bits, wide = random_bits(state, shape), compute_dtype(dtype)
    more, width = (random_bits(state, shape), 53) if dtype is dtypes.float64 else (bits >> 24, 40)
    radius = ((_fraction(more, width, wide) + 2.0**-width).log() * -2).sqrt()
    return pointwise("mul", dtype, radius, (_fraction(bits, _PRECISION[wide], wide) * (2 * math.pi)).cos())


def _floats(name: str, formula: Callable[..., Tensor], shape: Any, generator: Any, target: Target) -> Tensor:
    require_float(name, target.dtype)
    return target.finish(draw(formula, generator, target.backend, check_shape(name, tuple(shape)), target.dtype))


def _sampler(name: str, formula: Callable[..., Tensor]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The function `name`, and `name_like`."""

    def sized(
        *sizes: Any, size: Any = None, generator: Any = None, dtype: Any = None, device: Any = None, **options: Any
    ) -> Tensor:
        shape = integers(name, "size", sizes, size)
        return _floats(name, formula, shape, generator, target_of(name, dtype, device, options))

    def like(input: Tensor, *, generator: Any = None, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        return _floats(name, formula, input.shape, generator, target_of(like.__name__, dtype, device, options, input))

    sized.__name__ = sized.__qualname__ = name
    like.__name__ = like.__qualname__ = f"{name}_like"
    return operation(sized), operation(like)


rand, rand_like = _sampler("rand", _uniform)
randn, randn_like = _sampler("randn", _normal)


def _integers(name: str, low: Any, high: Any, shape: Any, generator: Any, target: Target) -> Tensor:
    low, high = as_integer(name, "low", low), as_integer(name, "high", high)
    least, most = _whole_range(target.dtype)
    if not least <= low < high <= most + 1:
        raise RuntimeError(
            f"{name}: needs {least} <= low < high <= {most + 1} for {target.dtype.name}, got {low}, {high}"
        )
    bits = draw(random_bits, generator, target.backend, check_shape(name, tuple(shape)))
    if high - low < 2**63:
        values = bits % (high - low) + low
    else:  # the span itself is past int64, but is at least half of it: move what falls outside
        shift = (high - low + 2**63) % 2**64 - 2**63
        values = (bits + shift).where(bits < low, (bits - shift).where(bits > high - 1, bits))
    return target.finish(cast(values, target.dtype))


def _whole_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "float":
        return -(2 ** _PRECISION[dtype]), 2 ** _PRECISION[dtype]
    return (0, 1) if dtype is dtypes.bool_ else (iinfo(dtype).min, iinfo(dtype).max)


@operation
def randint(
    low: Any = None,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Any = None,
    **options: Any,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint: size must be a tuple of integers, got {size!r}")
    target = target_of("randint", dtype, device, options, dtypes.int64)
    return _integers("randint", 0 if low is None else low, high, integers("randint", "size", size), generator, target)


@operation
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Any = None,
    **options: Any,
) -> Tensor:
    low, high = (0, low) if high is None else (low, high)
    target = target_of("randint_like", dtype, device, options, input)
    return _integers("randint_like", low, high, input.shape, generator, target)


@operation
def randperm(
    n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: Any = None, **options: Any
) -> Tensor:
    target = target_of("randperm", dtype, device, options, dtypes.int64)
    shape = check_shape("randperm", (as_integer("randperm", "n", n),))
    if shape[0] - 1 > _whole_range(target.dtype)[1]:
        raise RuntimeError(f"randperm: {target.dtype.name} cannot hold all the numbers below {n}")
    return target.finish(cast(draw(random_bits, generator, target.backend, shape).argsort(), target.dtype))


def _wide_like(name: str, formula: Callable[..., Tensor], input: Tensor, generator: Generator | None) -> Tensor:
    return _floats(name, formula, input.shape, generator, Target(compute_dtype(input.dtype), input._backend, False))


def _coins(like: Tensor, p: Operand, generator: Generator | None) -> Tensor:
    if isinstance(p, Tensor):
        p = broadcast(p.detach(), like.shape)
        require_float("bernoulli", p.dtype)
        p = checked(p, (p >= 0) & (p <= 1), RuntimeError, "bernoulli: every probability must be in [0, 1]", wait=True)
    elif not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli: p must be in [0, 1], got {p}")
    return cast(rand(like.shape, generator=generator, dtype=dtypes.float32, device=like._backend) < p, like.dtype)


@operation
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    return _coins(input, input if p is None else p, generator)


@operation
def normal(
    mean: Operand = 0.0, std: Operand = 1.0, size: Any = None, *, generator: Generator | None = None, **options: Any
) -> Tensor:
    tensors = [operand for operand in (mean, std) if isinstance(operand, Tensor)]
    if bool(tensors) == (size is not None):
        raise TypeError("normal: give a size if, and only if, both mean and std are numbers")
    if isinstance(std, Tensor):
        std = checked(std, std >= 0, RuntimeError, "normal: every std must be at least 0", wait=True)
    elif std < 0:
        raise RuntimeError(f"normal: std must be at least 0, got {std}")
    if not tensors:
        target = target_of("normal", options.pop("dtype", None), options.pop("device", None), options)
        shape = integers("normal", "size", (size,))
        noise = _floats("normal", _normal, shape, generator, target._replace(requires_grad=False))
        return target.finish(noise * std + mean)
    shape = broadcast_shapes("normal", *[tuple(tensor.shape) for tensor in tensors])
    noise = _floats("normal", _normal, shape, generator, target_of("normal", None, None, options, tensors[0]))
    return (noise * std + mean).detach()


@operation
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    require_rank("multinomial", input, 1, 2)
    require_float("multinomial", input.dtype)
    if num_samples < 1 or (not replacement and num_samples > input.shape[-1]):
        raise ShapeError(
            f"multinomial: num_samples must be positive, and at most {input.shape[-1]} without replacement, "
            f"got {num_samples}"
        )
    weights = cast(input.detach(), dtypes.float64)
    valid = (weights >= 0) & weights.isfinite() & (weights != 0).any(-1, True)
    rule = "multinomial: the weights in input must be finite, not negative, and not all 0"
    weights = checked(weights, valid, RuntimeError, rule, wait=True)
    if not replacement:  # a race of exponential clocks, each running at its weight
        return (weights / exponential_(weights.clone(), generator=generator)).topk(num_samples).indices
    totals = weights.cumsum(-1).where(weights > 0, 0).cummax(-1).values  # rounding must not open a gap at a zero
    points = rand(*input.shape[:-1], num_samples, generator=generator, dtype=dtypes.float64, device=input._backend)
    return searchsorted(totals, points * totals[..., -1:], right=True)


def uniform_(input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Any = None, **bounds: float) -> Tensor:
    low, high = as_number("uniform_", bounds.pop("from", a)), as_number("uniform_", bounds.pop("to", b))
    if bounds:
        raise TypeError(f"uniform_: got unexpected keyword arguments {sorted(bounds)}")
    if not low <= high:
        raise RuntimeError(f"uniform_: needs from <= to, got {low} and {high}")
    values = pointwise("add", input.dtype, _wide_like("uniform_", _uniform, input, generator) * (high - low), low)
    return input.copy_(values.masked_fill(values == high, low))  # rounding can reach the open end


def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    if std < 0:
        raise RuntimeError(f"normal_: std must be at least 0, got {std}")
    return input.copy_(_wide_like("normal_", _normal, input, generator) * std + mean)


def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    if std <= 0:
        raise RuntimeError(f"log_normal_: std must be positive, got {std}")
    return input.copy_((_wide_like("log_normal_", _normal, input, generator) * std + mean).exp())


def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    if lambd <= 0:
        raise RuntimeError(f"exponential_: lambd must be positive, got {lambd}")
    fractions = _wide_like("exponential_", _uniform, input, generator)
    above_zero = fractions.clamp_min(2.0 ** -(_PRECISION[fractions.dtype] + 1))  # callers divide by the result
    return input.copy_((-above_zero).log1p() / -lambd)


def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    return input.copy_(_coins(input, p, generator))


def random_(input: Tensor, low: int | None = None, to: int | None = None, *, generator: Any = None) -> Tensor:
    """Whole numbers in [low, to), in [0, to), or from 0 to the largest that the dtype holds exactly."""
    if to is None:
        low, to = 0, _whole_range(input.dtype)[1] + 1 if low is None else low
    target = Target(input.dtype, input._backend, False)
    return input.copy_(_integers("random_", low or 0, to, input.shape, generator, target))
