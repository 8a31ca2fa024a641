"""Each thread's modes: whether gradients are recorded, the autocast types, and the trace in progress."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from minidl.core.dtypes import DType

if TYPE_CHECKING:
    from minidl.tracing.tracer import Tracer

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class Modes(threading.local):
    grad_enabled: bool = True
    inference: bool = False
    autocast: tuple[tuple[str, DType], ...] = ()  # (device type, dtype) for each device type that has it on
    tracer: "Tracer | None" = None
    after_backward: dict[Any, Any] | None = None  # during `backward`: functions, added by hooks, to call at its end

    def __init__(self) -> None:
        self.outer: list[dict[str, Any]] = []  # what each open `with` block will restore


modes = Modes()


class ModeChange:
    """Sets modes inside a `with` block or a decorated function. One instance may be nested or shared by threads."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def changes(self) -> dict[str, Any]:
        return self._changes

    def __enter__(self) -> None:
        changes = self.changes()
        modes.outer.append({name: getattr(modes, name) for name in changes})
        vars(modes).update(changes)

    def __exit__(self, *exception: object) -> None:
        vars(modes).update(modes.outer.pop())

    def __call__(self, function: Decorated) -> Decorated:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        return cast(Decorated, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


class _BareDecorator(ModeChange):
    """Also works as `@name`, with no parentheses."""

    def __new__(cls, function: Any = None, **options: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_BareDecorator):
    """Records no gradients."""

    def __init__(self) -> None:
        super().__init__(grad_enabled=False)


class enable_grad(_BareDecorator):
    """Records gradients again, inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(grad_enabled=True)


class inference_mode(_BareDecorator):
    """Records no gradients. Tensors made inside are ordinary tensors."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(grad_enabled=not mode, inference=mode)


class set_grad_enabled(ModeChange):
    """Takes effect at once as a plain call, and is undone at the end when used in `with` or as a decorator."""

    def __init__(self, mode: bool) -> None:
        super().__init__(grad_enabled=bool(mode))
        self._before: bool | None = modes.grad_enabled
        modes.grad_enabled = bool(mode)

    def _undo_call(self) -> None:
        if self._before is not None:
            modes.grad_enabled, self._before = self._before, None

    def __enter__(self) -> None:
        self._undo_call()
        super().__enter__()

    def __call__(self, function: Decorated) -> Decorated:
        self._undo_call()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    return modes.grad_enabled


def is_inference_mode_enabled() -> bool:
    return modes.inference
