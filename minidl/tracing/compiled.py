"""`minidl.compile`, for functions and for modules."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from minidl.autograd.modes import modes
from minidl.core.switches import switches

if TYPE_CHECKING:
    from minidl.tracing.tiers import Tiers

_CACHE_SIZE = 8
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _new_tiers(name: str, cache_size: int, fullgraph: bool) -> "Tiers":
    from minidl.tracing.tiers import Tiers  # here, to keep `import minidl` quick

    return Tiers(name, cache_size, fullgraph)


class Compiled:
    """A function whose tensor work runs as fused programs."""

    def __init__(self, function: Callable[..., Any], cache_size: int, fullgraph: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.tiers = _new_tiers(getattr(function, "__name__", type(function).__name__), cache_size, fullgraph)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = vars(self)["__wrapped__"]
        if modes.tracer is not None or switches.detect_anomaly:  # which has to see each operation's result
            return function(*args, **kwargs)
        return self.tiers.run(function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no programs. It is made before its function, which may lead back to it."""
        state = vars(self).copy()
        tiers = state.pop("tiers")
        return _blank, (tiers.name, tiers.cache_size, tiers.fullgraph), state


def _blank(name: str, cache_size: int, fullgraph: bool) -> Compiled:
    compiled = object.__new__(Compiled)
    compiled.tiers = _new_tiers(name, cache_size, fullgraph)
    return compiled


def _compile_module(module: Any, cache_size: int, fullgraph: bool = False) -> Any:
    """A second face of the module: of its class, with the very same attributes, but called through a trace."""
    compiled = Compiled(module, cache_size, fullgraph)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(self) is not vars(module):  # one that a method made, such as a slice of a Sequential
            return type(module).__call__(self, *args, **kwargs)
        return compiled(*args, **kwargs)

    members = {
        "__call__": call,
        "__deepcopy__": lambda self, memo: _compile_module(copy.deepcopy(module, memo), cache_size, fullgraph),
        "__reduce_ex__": lambda self, protocol: (_compile_module, (module, cache_size, fullgraph)),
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
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Runs the tensor work of a function or a module as fused programs. A call has the effects of an eager call.

    A function may hold a whole step: forward, backward and the optimizer. Its Python is skipped only where all of it
    was understood. Up to `cache_size` programs are kept, for different shapes, modes and settings. With `fullgraph`,
    what would cut the program raises. `mode` and `dynamic` are PyTorch's hints, which change no result.
    """
    if mode not in _MODES:
        raise ValueError(f"compile: mode must be one of {_MODES}, got {mode!r}")
    if not isinstance(cache_size, int) or cache_size < 1:
        raise ValueError(f"compile: cache_size must be an integer of 1 or more, got {cache_size!r}")
    if model is None:
        return functools.partial(compile, cache_size=cache_size, disable=disable, fullgraph=fullgraph)
    if not callable(model):
        raise TypeError(f"compile: takes a function or a module, got {type(model).__name__}")
    if disable:
        return model
    if hasattr(type(model), "named_parameters") and not isinstance(model, type):
        return _compile_module(getattr(model, "_orig_mod", model), cache_size, fullgraph)
    return Compiled(model, cache_size, fullgraph)
