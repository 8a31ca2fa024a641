"""The decorator by which layers, losses and optimizers are fast in eager mode."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from minidl.autograd.modes import modes
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import with_host_scalars_moved
from minidl.tracing.composites.cache import Traceable, TraceCache, ambient
from minidl.tracing.trees import Structure, flatten_all, plain_values, unflatten

Function = TypeVar("Function", bound=Callable[..., Any])

_SIGNATURES_KEPT = 1024  # a network has a few dozen shapes, in a few modes


def _call_flattened(function: Callable[..., Any], structure: Structure, keywords: bool, tensors: list[Tensor]) -> Any:
    rebuilt = unflatten(structure, iter(tensors))
    return function(*rebuilt[0], **rebuilt[1]) if keywords else function(*rebuilt)


def _call_on_one_backend(name: str, function: Traceable, tensors: list[Tensor]) -> Any:
    moved = with_host_scalars_moved(name, tensors)
    result = function(moved)
    for copy, tensor in zip(moved, tensors, strict=True):
        if copy is not tensor and copy._storage.changes:  # or the write would be lost
            tensor.data._assign(copy.detach()._moved(tensor._backend))
    return result


def _require_hashable(name: str, structure: Structure) -> None:
    for value in plain_values(structure):
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{name}: a composite takes tensors, hashable values, and lists, tuples and dicts of them, "
                f"got {type(value).__name__}; make data a tensor first"
            ) from None


def composite(function: Function, *, atomic: bool = False) -> Function:
    """Runs a function of tensors and plain values as one program, which the backend may fuse.

    It is traced once for each signature, so it must depend on its arguments alone. It may write to them, and can be
    differentiated any number of times. An `atomic` one writes nothing if an earlier check on the device has failed.
    """
    cache = TraceCache(function.__name__.strip("_"), _SIGNATURES_KEPT, atomic=atomic)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None and modes.tracer.inlines:
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        structure = flatten_all((args, kwargs) if kwargs else args, tensors)
        traceable = partial(_call_flattened, function, structure, bool(kwargs))
        backend = tensors[0]._storage.backend if tensors else None
        for tensor in tensors:
            if tensor._storage.backend is not backend:
                return _call_on_one_backend(
                    cache.name, partial(_call_flattened, call, structure, bool(kwargs)), tensors
                )
        try:
            return cache.run((structure, not kwargs, ambient()), traceable, tensors)
        except TypeError:
            _require_hashable(cache.name, structure)
            raise

    return cast(Function, call)
