"""Stretches of the host's time, under a user's label or an operation's name."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class HostSpan(NamedTuple):
    name: str
    category: str
    start: float
    end: float
    thread: int
    shapes: list[list[int]]


_spans: list[HostSpan] | None = None


def collect_in(spans: list[HostSpan] | None) -> None:
    global _spans
    _spans = spans


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(collect_in, None))


def observed(function: Callable[..., Any], describe: Callable[..., tuple[str, list[list[int]]]]) -> Callable[..., Any]:
    """The function, with a span for each call. `describe` gets the arguments, and gives a name and the shapes."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        spans, start = _spans, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            if spans is not None:
                end, (name, shapes) = time.perf_counter(), describe(*args)
                spans.append(HostSpan(name, "cpu_op", start, end, threading.get_native_id(), shapes))

    return call


class record_function:
    """Labels a `with` block, or each call of a function, for a profiler. With none running, it does nothing."""

    def __init__(self, name: str, args: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"record_function: name must be a string, got {name!r}")
        self.name = name
        self._open: list[tuple[list[HostSpan] | None, float]] = []

    def __enter__(self) -> Self:
        self._open.append((_spans, time.perf_counter()))
        return self

    def __exit__(self, *exception: object) -> None:
        spans, start = self._open.pop()
        if spans is not None:
            spans.append(
                HostSpan(self.name, "user_annotation", start, time.perf_counter(), threading.get_native_id(), [])
            )

    def __call__(self, function: Decorated) -> Decorated:
        name = self.name

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with record_function(name):
                return function(*args, **kwargs)

        return cast(Decorated, call)
