"""`minidl.compile`, for functions and for modules."""

import copy
import functools
import threading
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

from minidl.autograd.modes import modes
from minidl.tensor import Tensor
from minidl.tracing.cache import TraceCache, ambient, require_hashable
from minidl.tracing.trees import LEAF, Structure, flatten, history_kind, plain_values, unflatten
from minidl.tracing.watching import Watcher

_CACHE_SIZE = 8
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_MISSES_BEFORE_WARNING = 8


def _host_random_state() -> bytes:
    import pickle  # these are slow to import, and only a trace needs them
    import random

    from numpy.random import get_state

    return pickle.dumps((random.getstate(), get_state(legacy=False)))


class Compiled:
    """A function that runs as a traced program."""

    _unguarded = ("cache", "_lock", "_own_leaves", "_misses", "latest_structure")

    def __init__(self, function: Callable[..., Any], cache_size: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.cache = TraceCache(getattr(function, "__name__", type(function).__name__), cache_size, whole_step=True)
        self._lock = threading.RLock()  # a program has one set of buffers
        self._own_leaves: dict[int, Tensor] | None = None
        self._misses = 0
        self.latest_structure: Structure = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, list[Tensor]]:
        """An argument that the function also reaches by itself, as through an optimizer, is state and not input."""
        tensors: list[Tensor] = []
        structure = flatten((args, kwargs), tensors)
        if self._own_leaves is None and LEAF in map(history_kind, tensors):
            watcher = Watcher()
            for root in (self.function, *plain_values(structure)):
                watcher.watch(root)
            self._own_leaves = {key: obj for key, obj in watcher.seen.items() if isinstance(obj, Tensor) and obj._leaf}
        if self._own_leaves and not self._own_leaves.keys().isdisjoint(map(id, tensors)):
            tensors = []
            structure = flatten((args, kwargs), tensors, self._own_leaves)
        return structure, tensors

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None:
            modes.tracer.watcher.watch(self.function)
            return self.function(*args, **kwargs)
        structure, tensors = self.split(args, kwargs)
        require_hashable(self.cache.name, structure)

        def traceable(given: list[Tensor]) -> Any:
            args, kwargs = unflatten(structure, iter(given))
            before = _host_random_state()
            result = self.function(*args, **kwargs)
            if modes.tracer is not None and _host_random_state() != before:
                warnings.warn(
                    f"{self.cache.name} seems to draw from Python's or NumPy's random numbers, which every replay "
                    "would repeat; draw with minidl's functions, or pass the numbers in as a tensor",
                    RuntimeWarning,
                    stacklevel=1,
                )
            return result

        with self._lock:
            traces, self.latest_structure = self.cache.trace_count, structure
            result = self.cache.run(
                (structure, ambient()), traceable, tensors, (self.function, *plain_values(structure))
            )
            self._misses = self._misses + 1 if self.cache.trace_count > traces else 0
        if self._misses == _MISSES_BEFORE_WARNING:
            warnings.warn(
                f"{self.cache.name} was traced again on each of its last {self._misses} calls, most recently because "
                f"{self.cache.miss}; keep what changes in a tensor, and pass it in or update it in place",
                RuntimeWarning,
                stacklevel=2,
            )
        return result


def _compile_module(module: Any, cache_size: int) -> Any:
    """A second face of the module: of its class, with the very same attributes, but called through a trace."""
    compiled = Compiled(module, cache_size)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(self) is not vars(module):  # one that a method made, such as a slice of a Sequential
            return type(module).__call__(self, *args, **kwargs)
        return compiled(*args, **kwargs)

    members = {
        "__call__": call,
        "__deepcopy__": lambda self, memo: _compile_module(copy.deepcopy(module, memo), cache_size),
        "__reduce_ex__": lambda self, protocol: (_compile_module, (module, cache_size)),
        "_compiled": staticmethod(compiled),
        "_orig_mod": property(lambda self: module),
    }
    twin: Any = object.__new__(type(type(module).__name__, (type(module),), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def compile(
    model: Callable[..., Any] | None = None,
    *,
    cache_size: int = _CACHE_SIZE,
    disable: bool = False,
    mode: str | None = None,
    fullgraph: bool = True,
    dynamic: bool | None = None,
) -> Any:
    """Traces a function or a module on its first call, and replays the program on later ones.

    A function may hold a whole step: forward, backward and the optimizer. Up to `cache_size` programs are kept, for
    different shapes, modes and settings. `mode`, `fullgraph` and `dynamic` are PyTorch's hints, which change no result;
    here every program is whole, is made for its shapes, and is replayed.
    """
    if mode not in _MODES:
        raise ValueError(f"compile: mode must be one of {_MODES}, got {mode!r}")
    if not isinstance(cache_size, int) or cache_size < 1:
        raise ValueError(f"compile: cache_size must be an integer of 1 or more, got {cache_size!r}")
    if model is None:
        return functools.partial(compile, cache_size=cache_size, disable=disable)
    if not callable(model):
        raise TypeError(f"compile: takes a function or a module, got {type(model).__name__}")
    if disable:
        return model
    if hasattr(type(model), "named_parameters"):
        return _compile_module(getattr(model, "_orig_mod", model), cache_size)
    return Compiled(model, cache_size)
