"""How code tells a compiled call what it depends on, and what must not be skipped."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from minidl.autograd.modes import ModeChange, modes
from minidl.core import dtypes
from minidl.core.backend import Backend, holders
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Pointwise
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tracing.tracer import at_once

Result = TypeVar("Result")


def host_scalar(getter: Callable[[], Number], backend: Backend, dtype: DType = dtypes.float32) -> Tensor:
    """A 0-d tensor that holds `getter()`, which is called anew for every replay of a compiled step."""
    return setting(None, getter, backend, dtype)


def setting(settings: Any, getter: Callable[[], Number], backend: Backend, dtype: DType) -> Tensor:
    """`host_scalar` for a getter that reads nothing but the dict `settings`."""
    if modes.tracer is None:
        return apply(Pointwise("cast", dtype), getter(), backend=backend)[0]
    return modes.tracer.scalar(getter, backend, dtype, settings).tensor()


def is_tracing() -> bool:
    return modes.tracer is not None


def has_values() -> bool:
    """False inside a composite, whose tensors are stand-ins."""
    return modes.tracer is None or modes.tracer.has_values


def guard(getter: Callable[[], Any]) -> None:
    """Makes the trace in progress, if any, valid only while `getter()` gives what it gives now."""
    if (tracer := modes.tracer) is not None:
        with at_once():
            tracer.guards.append((getter, getter()))


def watch(owner: object) -> None:
    """Makes the call being traced, if any, valid only while the attributes of `owner` stay as they are."""
    if modes.tracer is not None:
        modes.tracer.watch(owner)


def expose(owner: object) -> None:
    """`watch`, for an object that the call has reached already, unless it made it."""
    if modes.tracer is not None and modes.tracer.knows(owner):
        modes.tracer.watch(owner)


def refuse_tracing(what: str) -> None:
    """Ends the program in progress, and keeps the call from being replayed. For code that a replay must not skip."""
    if modes.tracer is not None:
        modes.tracer.cut(what)


holders.append(refuse_tracing)


def within_one_program(finish: Callable[[], Result]) -> Callable[[], Result]:
    """For the second half of an operation. It is called early if the program in progress is cut first."""
    if modes.tracer is None:
        return finish
    waiting, once = modes.tracer.before_cut, cache(finish)
    waiting[once] = None

    def call() -> Result:
        waiting.pop(once, None)
        return once()

    return call


def untraced() -> ModeChange:
    """Inside it, operations run at once even during a trace: for state that is made once and then updated."""
    if modes.tracer is not None:
        modes.tracer.interrupt("it enters untraced()")
    return at_once()
