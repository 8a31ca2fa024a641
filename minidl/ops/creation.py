"""New tensors: from data, filled with a value, or counting up."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, Number
from minidl.core.errors import ShapeError
from minidl.core.spec import Shape, check_shape
from minidl.ops.arguments import Operand, as_dtype, as_integer, as_number, as_operand, integers
from minidl.ops.calling import operation
from minidl.ops.elementary import along, broadcast, cast, copied, filled, iota, pointwise
from minidl.ops.promotion import number_dtype, stored
from minidl.tensor.declaration import Tensor
from minidl.tensor.defaults import get_default_dtype
from minidl.tensor.devices import backend_for
from minidl.tensor.dispatch import from_host
from minidl.tensor.formats import preserve_format
from minidl.tensor.strides import Strides, checked_format, of_copy

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_numpy", "full", "full_like", "linspace", "logspace",
    "ones", "ones_like", "scalar_tensor", "tensor", "zeros", "zeros_like",
]  # fmt: skip


class Target(NamedTuple):
    """What the keywords that every factory takes have asked for."""

    dtype: DType
    backend: Backend
    requires_grad: bool
    memory_format: Any = None
    preserved: Strides | None = None  # those of the tensor that a `*_like` function was given
    pin_memory: bool = False

    def finish(self, result: Tensor) -> Tensor:
        if self.memory_format is not None or self.preserved is not None:
            format = checked_format("a new tensor", self.memory_format, preserve_format, result.ndim)
            result._restride(of_copy(result._spec.shape, self.preserved, format))
        if self.pin_memory:
            result = result.pin_memory()
        return result.requires_grad_() if self.requires_grad else result


def target_of(
    name: str, dtype: DType | None, device: Any, options: dict[str, Any], default: DType | Tensor | None = None
) -> Target:
    """`default` is the dtype to use if none is given, or a tensor whose dtype and backend to use."""
    for key, value in options.items():
        if key not in ("requires_grad", "layout", "memory_format", "pin_memory"):
            raise TypeError(f"{name}: got an unexpected keyword argument {key!r}")
        if key == "layout" and value is not None and not str(value).endswith("strided"):
            raise NotImplementedError(f"{name}: only dense tensors are supported, got layout={value!r}")
    preserved = None
    if isinstance(default, Tensor):
        preserved = default._strides if name.endswith("_like") else None
        device, default = default._backend if device is None else device, default.dtype
    dtype = (default or get_default_dtype()) if dtype is None else as_dtype(name, dtype)
    requires_grad, pin_memory = options.get("requires_grad", False), options.get("pin_memory", False)
    return Target(dtype, backend_for(device), requires_grad, options.get("memory_format"), preserved, pin_memory)


def _full(name: str, shape: Shape, value: Operand, target: Target) -> Tensor:
    shape = check_shape(name, tuple(shape))
    if isinstance(value, Tensor):
        return target.finish(copied(broadcast(value.detach().to(target.backend).reshape(()), shape), target.dtype))
    constant = filled(shape, stored(name, value, target.dtype), target.dtype, target.backend)
    return target.finish(copied(constant) if shape else constant)


def _filler(name: str, value: Number) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The function `name`, and `name_like`."""

    def sized(*sizes: Any, size: Any = None, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
        return _full(name, integers(name, "size", sizes, size), value, target_of(name, dtype, device, options))

    def like(input: Tensor, *, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
        return _full(name, input.shape, value, target_of(like.__name__, dtype, device, options, input))

    sized.__name__ = sized.__qualname__ = name
    like.__name__ = like.__qualname__ = f"{name}_like"
    return operation(sized), operation(like)


zeros, zeros_like = _filler("zeros", 0)
ones, ones_like = _filler("ones", 1)
empty, empty_like = _filler("empty", 0)  # no primitive gives memory that was never written


@operation
def full(size: Any, fill_value: Operand, *, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
    value = as_operand("full", fill_value)
    default = number_dtype(value.dtype.numpy.type().item() if isinstance(value, Tensor) else value)
    return _full("full", integers("full", "size", (size,)), value, target_of("full", dtype, device, options, default))


@operation
def full_like(
    input: Tensor, fill_value: Operand, *, dtype: DType | None = None, device: Any = None, **options: Any
) -> Tensor:
    target = target_of("full_like", dtype, device, options, input)
    return _full("full_like", input.shape, as_operand("full_like", fill_value), target)


@operation
def scalar_tensor(s: Number, *, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
    return _full("scalar_tensor", (), as_number("scalar_tensor", s), target_of("scalar_tensor", dtype, device, options))


def _leaves_to_host(data: Any, found: set[DType], depth: int = 0) -> Any:
    """Nested lists with tensors replaced by arrays. Notes in `found` the dtype that each leaf asks for."""
    check_shape("tensor", (0,) * depth)
    if isinstance(data, Tensor):
        found.add(data.dtype)
        array = data.detach()._to_host()
        return array.item() if depth and array.size == 1 else array
    if isinstance(data, np.ndarray | np.generic):
        found.add(dtypes.from_numpy(data.dtype.newbyteorder("=")))
        return data
    if isinstance(data, int | float):
        found.add(number_dtype(data))
        return data
    if isinstance(data, str | bytes | dict) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"tensor: takes numbers, arrays, tensors and sequences of them, got {type(data).__name__}")
    if hasattr(data, "__array__"):
        return _leaves_to_host(np.asarray(data), found, depth)
    kinds = set(map(type, data))
    if kinds <= {bool, int, float}:
        found.update(number_dtype(kind()) for kind in kinds)
        return data
    return [_leaves_to_host(item, found, depth + 1) for item in data]


def _host_array(data: Any, dtype: DType | None) -> np.ndarray:
    found: set[DType] = set()
    if not (isinstance(data, np.ndarray) and dtype and data.dtype.kind in "biuf"):
        data = _leaves_to_host(data, found)
    if dtype is None:
        dtype = found.pop() if found else get_default_dtype()
        for other in found:
            dtype = dtypes.promote_types(dtype, other)
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(data, dtype=dtype.numpy, order="K" if isinstance(data, np.ndarray) else "C")
    except OverflowError as error:
        raise RuntimeError(f"tensor: a value cannot be converted to {dtype.name} without overflow: {error}") from None


@operation
def tensor(data: Any, *, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
    """A new tensor with a copy of the data."""
    if isinstance(data, Tensor):
        target = target_of("tensor", dtype, device, options, data)
        return target.finish(copied(data.detach().to(target.backend), target.dtype))
    target = target_of("tensor", dtype, device, options)
    dtype = None if dtype is None else target.dtype
    if type(data) in (bool, int, float):
        dtype = dtype or number_dtype(data)
        value = data if dtype.kind == "float" else stored("tensor", data, dtype)
        return target.finish(filled((), value, dtype, target.backend))
    return target.finish(from_host(_host_array(data, dtype), target.backend, private=True))


@operation
def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """Like `tensor`, but shares memory and gradient history where it can."""
    if isinstance(data, Tensor):
        target = target_of("as_tensor", dtype, device, {}, data)
        return cast(data.to(target.backend), target.dtype)
    dtype = None if dtype is None else as_dtype("as_tensor", dtype)
    if isinstance(data, np.ndarray) and data.dtype.isnative and (dtype is None or data.dtype == dtype.numpy):
        return from_host(data, backend_for(device))
    return tensor(data, dtype=dtype, device=device)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor on the current backend. On the NumPy backend it shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected a numpy.ndarray, got {type(ndarray).__name__}")
    return from_host(ndarray, backend_for(None))


@operation
def arange(
    start: Any = None, end: Any = None, step: Any = 1, *, dtype: DType | None = None, device: Any = None, **options: Any
) -> Tensor:
    if end is None:
        start, end = 0, start
    start, end, step = (as_number("arange", number) for number in (0 if start is None else start, end, step))
    whole = not any(isinstance(number, float) for number in (start, end, step))
    target = target_of("arange", dtype, device, options, dtypes.int64 if whole else None)
    if target.dtype is dtypes.int64 and math.isfinite(end - start):  # PyTorch drops the fractions first
        start, end, step, whole = int(start), int(end), int(step), True
    if step == 0 or not math.isfinite(end - start) or (end - start) * step < 0:
        raise ShapeError(f"arange: cannot count from {start} to {end} in steps of {step}")
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    values, exact = iota(count, target.backend), dtypes.int64 if whole else dtypes.float64
    if step != 1:
        values = pointwise("mul", exact, values, step)
    if start != 0:
        values = pointwise("add", exact, values, start)
    return target.finish(cast(values, target.dtype))


def _spaced(name: str, start: Operand, end: Operand, steps: int, target: Target) -> Tensor:
    """Each half is counted from its own end, so that both ends are exact."""
    start, end, steps = as_number(name, start), as_number(name, end), as_integer(name, "steps", steps)
    if steps < 0:
        raise ShapeError(f"{name}: the number of steps must not be negative, got {steps}")
    if target.dtype.kind != "float":
        start, end = int(start), int(end)
    index, step = cast(iota(steps, target.backend), dtypes.float64), (end - start) / max(steps - 1, 1)
    return (start + index * step).where(index < max(steps // 2, 1), end - (steps - 1 - index) * step)


@operation
def linspace(
    start: Operand, end: Operand, steps: int, *, dtype: DType | None = None, device: Any = None, **options: Any
) -> Tensor:
    target = target_of("linspace", dtype, device, options)
    return target.finish(cast(_spaced("linspace", start, end, steps, target), target.dtype))


@operation
def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: Any = None,
    **options: Any,
) -> Tensor:
    target = target_of("logspace", dtype, device, options)
    return target.finish(cast(base ** _spaced("logspace", start, end, steps, target), target.dtype))


@operation
def eye(n: int, m: int | None = None, *, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
    target = target_of("eye", dtype, device, options)
    n, m = check_shape("eye", integers("eye", "size", (n, n if m is None else m)))
    return target.finish(cast(along(iota(n, target.backend), 0, 2) == iota(m, target.backend), target.dtype))
