"""Random tensors, from the program's seed. They match PyTorch's in distribution, and not in their bits."""

from collections.abc import Callable, Sequence
from typing import Any

from minidl import ops
from minidl.core import dtypes
from minidl.nn.functional.dropout import dropped
from minidl.ops.elementary import cast, filled
from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, Unsupported, translates


def _draw(
    call: Call, sampler: Callable[..., Tensor], size: Sequence[int], dtype: Any = None, generator: Any = None
) -> Tensor:
    if generator is not None:
        raise Unsupported("it has a generator of its own")
    return sampler(tuple(size), generator=call.generator(), dtype=dtype or call.dtype(), device=call.backend)


def _enter(name: str) -> None:
    translates(name)(lambda call, size, dtype=None: _draw(call, getattr(ops, name), size))
    translates(f"{name}_like")(lambda call, input, dtype=None: _draw(call, getattr(ops, name), input.shape))


_enter("rand")
_enter("randn")


@translates("bernoulli.p")
def _bernoulli(call: Call, input: Tensor, p: float = 0.5, generator: Any = None) -> Tensor:
    if not 0 <= p <= 1:
        raise Unsupported(f"its probability is {p}")
    return cast(_draw(call, ops.rand, input.shape, dtypes.float32, generator) < p, input.dtype)


@translates("uniform")
def _uniform(call: Call, input: Tensor, low: float = 0, high: float = 1, generator: Any = None) -> Tensor:
    values = _draw(call, ops.rand, input.shape, None, generator)
    if (low, high) == (0, 1):
        return values
    values = cast(cast(values, dtypes.compute_dtype(input.dtype)) * (high - low) + low, input.dtype)
    return ops.where(values >= high, low, values)  # rounding must not reach the open end


@translates("normal_functional")
def _normal(call: Call, input: Tensor, mean: float = 0, std: float = 1, generator: Any = None) -> Tensor:
    return cast(
        _draw(call, ops.randn, input.shape, dtypes.compute_dtype(input.dtype), generator) * std + mean, input.dtype
    )


@translates("native_dropout")
def _dropout(call: Call, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return input, filled(tuple(input.shape), True, dtypes.bool_, call.backend)
    return dropped(input, tuple(input.shape), p, call.generator())
