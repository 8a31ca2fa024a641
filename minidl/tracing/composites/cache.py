"""Finds the trace that fits a composite's call, or makes it."""

import threading
from collections.abc import Callable
from typing import Any

from minidl.autograd.modes import ModeChange, modes
from minidl.core.registry import current_backend
from minidl.core.switches import switches
from minidl.tensor.declaration import Tensor
from minidl.tensor.defaults import get_default_dtype
from minidl.tracing.composites.recording import Recording
from minidl.tracing.composites.tracer import CompositeTracer, Untraceable
from minidl.tracing.values import first_failure

Traceable = Callable[[list[Tensor]], Any]

_BACKWARD_VARIANTS = 8  # by which results have gradients, and which operands need them


def ambient() -> tuple[Any, ...]:
    """The modes and switches that any operation may read."""
    return modes.grad_enabled, modes.autocast, current_backend(), get_default_dtype(), switches.snapshot()


class _Direct:
    """In place of the recording of a function that cannot be traced, and so is simply called."""

    last_used, guards = 0, ()


def backward_cache(name: str) -> "TraceCache":
    return TraceCache(f"{name} (backward)", _BACKWARD_VARIANTS)


class TraceCache:
    """At most `limit` traces. Those that have gone unused longest make room."""

    def __init__(
        self, name: str, limit: int, *, atomic: bool = False, tracer: type[CompositeTracer] = CompositeTracer
    ) -> None:
        self.name, self.limit, self.atomic, self._tracer = name, limit, atomic, tracer
        self.recordings: dict[Any, Recording | _Direct] = {}
        self._clock = 0
        self._changing = threading.Lock()

    def run(self, key: Any, function: Traceable, tensors: list[Tensor]) -> Any:
        """Runs `function(tensors)` by a trace."""
        recording = self.recordings.get(key)
        if recording is None or (recording.guards and first_failure(recording.guards)):
            recording = self._trace(key, function, tensors)
        self._clock = recording.last_used = self._clock + 1
        if not isinstance(recording, Recording):
            return function(tensors)
        if recording.guards and (tracer := modes.tracer) is not None:
            tracer.guards += recording.guards
            for owner in recording.watched:
                tracer.watch(owner)
        runner = recording.runner
        inputs = tensors if runner.positions is None else [tensors[at] for at in runner.positions]
        return function(tensors) if runner.writes and runner.aliased(inputs) else recording(tensors, inputs)

    def _trace(self, key: Any, function: Traceable, tensors: list[Tensor]) -> Recording | _Direct:
        tracer = self._tracer(tensors)
        recording: Recording | _Direct
        try:
            with ModeChange(tracer=tracer):
                result = function([held.tensor for held in tracer.placeholders])
                recording = Recording(self.name, tracer, result, backward_cache(self.name).run, self.atomic)
        except Untraceable:
            recording = _Direct()
        with self._changing:
            if len(self.recordings) >= self.limit:
                recent = sorted(self.recordings.items(), key=lambda entry: -entry[1].last_used)
                self.recordings = dict(recent[: self.limit * 3 // 4])
            self.recordings[key] = recording
        return recording
