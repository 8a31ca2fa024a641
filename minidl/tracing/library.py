"""What library code uses to be fast in eager mode and right under `compile`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from minidl.autograd.modes import modes
from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Pointwise
from minidl.tensor import Tensor, apply
from minidl.tensor.dispatch import with_host_scalars_moved
from minidl.tracing.cache import Traceable, TraceCache, ambient, require_hashable
from minidl.tracing.tracer import HostScalar
from minidl.tracing.trees import Structure, flatten_all, unflatten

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


def composite(function: Function) -> Function:
    """Runs a function of tensors and plain values as one program, which the backend may fuse.

    It is traced once for each signature, so it must depend on its arguments alone. It may write to them, and can be
    differentiated any number of times. Inside another trace it is simply called.
    """
    cache = TraceCache(function.__name__.strip("_"), _SIGNATURES_KEPT, whole_step=False)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None:
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        structure = flatten_all((args, kwargs) if kwargs else args, tensors)
        traceable = partial(_call_flattened, function, structure, bool(kwargs))
        for tensor in tensors:
            if tensor._storage.backend is not tensors[0]._storage.backend:
                return _call_on_one_backend(
                    cache.name, partial(_call_flattened, call, structure, bool(kwargs)), tensors
                )
        try:
            return cache.run((structure, not kwargs, ambient()), traceable, tensors)
        except TypeError:
            require_hashable(cache.name, structure)
            raise

    return cast(Function, call)


def host_scalar(getter: Callable[[], Number], backend: Backend, dtype: DType = dtypes.float32) -> Tensor:
    """A 0-d tensor that holds `getter()`, which is called anew for every replay of a compiled step."""
    tracer = modes.tracer
    if tracer is None:
        return apply(Pointwise("cast", dtype), getter(), backend=backend)[0]
    return tracer.new_storage(tracer.read_storage(HostScalar(backend, dtype, getter))).tensor()


def is_tracing() -> bool:
    return modes.tracer is not None


def guard(getter: Callable[[], Any]) -> None:
    """Makes the trace in progress, if any, valid only while `getter()` gives what it gives now."""
    if modes.tracer is not None:
        modes.tracer.guards.append((getter, getter()))


def watch(owner: object) -> None:
    """Makes the step being traced, if any, valid only while the attributes of `owner` stay as they are."""
    tracer = modes.tracer
    if tracer is not None and tracer.whole_step:
        tracer.watcher.watch(owner)


def refuse_tracing(what: str) -> None:
    """Raises during a trace. For code whose effect on Python objects a replay would skip."""
    if modes.tracer is not None:
        raise modes.tracer.refusal(what)
