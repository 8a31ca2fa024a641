"""Finds the trace that fits a call, or makes it."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from minidl.autograd.modes import ModeChange, modes
from minidl.core.registry import current_backend
from minidl.core.switches import switches
from minidl.tensor import Tensor, get_default_dtype
from minidl.tracing.errors import trace_error
from minidl.tracing.recording import Recording
from minidl.tracing.tracer import Tracer
from minidl.tracing.trees import Structure, plain_values

Traceable = Callable[[list[Tensor]], Any]

_BACKWARD_VARIANTS = 8  # by which results have gradients, and which operands need them
_LEAKY_TRACES_ALLOWED = 2  # state may be made in the first calls, but not in every one


def ambient() -> tuple[Any, ...]:
    """The modes and switches that any operation may read."""
    return modes.grad_enabled, modes.autocast, current_backend(), get_default_dtype(), switches.snapshot()


def require_hashable(name: str, structure: Structure) -> None:
    for value in plain_values(structure):
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{name}: a traced function takes tensors, hashable values, and lists, tuples and dicts of them, "
                f"got {type(value).__name__}; make data a tensor first"
            ) from None


class TraceCache:
    """At most `limit` traces. Those that have gone unused longest make room: one step, or many small programs."""

    def __init__(self, name: str, limit: int, *, whole_step: bool) -> None:
        self.name, self.limit, self.whole_step = name, limit, whole_step
        self.recordings: dict[Any, list[Recording]] = {}
        self.latest: Recording | None = None
        self.trace_count = 0
        self.miss = ""  # why the last call was traced
        self._clock = self._leaky_traces = 0
        self._changing = threading.Lock()

    def run(self, key: Any, function: Traceable, tensors: list[Tensor], roots: Iterable[Any] = ()) -> Any:
        """Runs `function(tensors)` by a trace. `roots` are the objects whose state the function may read."""
        miss = "an argument's shape, dtype or value changed"
        for recording in self.recordings.get(key, ()):
            failure = None if recording.guards.trivial else recording.guards.failure(tensors)
            if failure is None:
                self._clock += 1
                recording.last_used, self.latest = self._clock, recording
                return self._replay(recording, function, tensors)
            miss = failure
        self.miss = miss
        return self._trace_and_run(key, function, tensors, roots)

    def _replay(self, recording: Recording, function: Traceable, tensors: list[Tensor]) -> Any:
        runner = recording.runner
        inputs = tensors if runner.takes_arguments else runner.inputs(tensors)
        if not (runner.writes and runner.aliased(inputs)):
            return recording(tensors, inputs)
        if recording.survivors:
            raise trace_error(f"{self.name} makes state, and writes to a tensor that is also among its other inputs")
        return function(tensors)

    def _trace_and_run(self, key: Any, function: Traceable, tensors: list[Tensor], roots: Iterable[Any]) -> Any:
        self.trace_count += 1
        self._make_room()
        tracer = Tracer(whole_step=self.whole_step)
        for root in roots:
            tracer.watcher.watch(root)
        try:
            recording = self._record(tracer, function, tensors)
            recording.compile(tracer)
            result = self._replay(recording, function, tensors)
        except BaseException:
            tracer.watcher.roll_back()
            for tensor, required_grad in tracer.used.values():
                if tensor.is_leaf:
                    tensor.requires_grad = required_grad
            raise
        self._clock += 1
        recording.last_used, self.latest = self._clock, recording
        if recording.reusable:
            with self._changing:
                self.recordings[key] = [recording, *self.recordings.get(key, ())]
        return result

    def _record(self, tracer: Tracer, function: Traceable, tensors: list[Tensor]) -> Recording:
        backward = TraceCache(f"{self.name} (backward)", _BACKWARD_VARIANTS, whole_step=False)
        try:
            with ModeChange(tracer=tracer):
                recording = Recording(self.name, tracer, function(tracer.begin(tensors)), backward.run)
            if any(id(given) in tracer.grads and id(stand_in) in tracer.grads for stand_in, given in tracer.arguments):
                raise trace_error(
                    f"{self.name} uses the .grad of one tensor both as an argument and from outside; "
                    "leave it out of the arguments"
                )
        finally:
            tracer.restore_tensors()
        recording.find_survivors(tracer)
        self._leaky_traces = self._leaky_traces + 1 if recording.survivors else 0
        if self.whole_step and self._leaky_traces > _LEAKY_TRACES_ALLOWED:
            raise trace_error(
                f"{self.name} keeps a new tensor in a Python object on every call, which a replay cannot do. "
                "Return the tensor, or write it in place into one that exists. It was made here:",
                recording.survivors[-1][1],
            )
        return recording

    def _make_room(self) -> None:
        """Done before a new program takes its memory."""
        with self._changing:
            self.latest = None
            if not self.whole_step and sum(map(len, self.recordings.values())) < self.limit:
                return  # a small program holds no memory that is worth the search
            entries = [(item, key) for key, items in self.recordings.items() for item in items]
            valid = [entry for entry in entries if not entry[0].guards.outdated()]
            if len(valid) < len(entries) or len(valid) >= self.limit:
                valid.sort(key=lambda entry: -entry[0].last_used)
                recordings: dict[Any, list[Recording]] = {}
                for item, key in valid[: self.limit - 1 if self.whole_step else self.limit * 3 // 4]:
                    recordings.setdefault(key, []).append(item)
                self.recordings = recordings
