"""Checks and conversions that the functions share."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, float32
from minidl.core.errors import DTypeError, ShapeError, type_name
from minidl.tensor import Tensor, from_host
from minidl.tensor.autocast import autocast_dtype
from minidl.tracing.tracer import at_once

Sizes = int | Sequence[int]
OutputSize = int | Sequence[int | None] | None


def require_choice(name: str, label: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: {label} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require_float(name: str, input: Tensor) -> None:
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{name}: takes a float tensor, got {input.dtype.name}")


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """A loss's reduction, where PyTorch's two older flags win if either is given."""
    if size_average is None and reduce is None:
        return reduction
    if isinstance(size_average, Tensor) or isinstance(reduce, Tensor):
        raise TypeError("size_average and reduce are flags, got a Tensor; make a loss layer first, and then call it")
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def frozen(value: Any) -> Any:
    """An argument as a cache key."""
    return tuple(value) if isinstance(value, list) else value


def with_batch(name: str, input: Tensor, rank: int) -> tuple[Tensor, bool]:
    """The input as [N, C, *spatial], and whether it came without N."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{name}: input must be a Tensor, got {type_name(input)}")
    axes = len(input.shape)
    if axes == rank + 2:
        return input, False
    if axes == rank + 1:
        return input.unsqueeze(0), True
    raise ShapeError(
        f"{name}: expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, got shape {tuple(input.shape)}"
    )


def loss_dtype(input: Tensor) -> DType:
    """Autocast keeps losses in float32."""
    narrow = input.dtype.itemsize == 2 and autocast_dtype(input) is not None
    return float32 if narrow else input.dtype


@lru_cache(maxsize=512)
def table(backend: Backend, dtype: DType, build: Callable[..., np.ndarray], *arguments: Any) -> Tensor:
    """A constant that depends on geometry alone: built on the host and sent to the backend once."""
    with at_once():
        return from_host(np.ascontiguousarray(build(*arguments), dtype.numpy), backend, private=True)


def family(name: str, make: Callable[[int], Callable[..., Any]]) -> list[Callable[..., Any]]:
    """The 1-D, 2-D and 3-D forms of a function, each under its own name."""
    functions = [make(rank) for rank in (1, 2, 3)]
    for rank, function in enumerate(functions, 1):
        function.__name__ = function.__qualname__ = f"{name}{rank}d"
    return functions
