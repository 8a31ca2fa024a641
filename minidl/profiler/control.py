"""`profile`: starts and stops recording, by hand or by a schedule, and hands out what was seen."""

import json
import os
import platform
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from enum import Enum
from typing import Any, Self

from minidl.core.capabilities import DeviceSpan, RecordsTimeline
from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import EMBEDDED, current_backend, get_backend
from minidl.profiler.events import EventList, events_of
from minidl.profiler.hooks import observing
from minidl.profiler.labels import HostSpan, collect_in, record_function
from minidl.profiler.scheduling import ProfilerAction
from minidl.profiler.trace import write_trace
from minidl.tracing import refuse_tracing

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_one_at_a_time = threading.Lock()


class ProfilerActivity(Enum):
    CPU = 0
    CUDA = 2


def _card() -> Any:
    try:
        backend = current_backend() if isinstance(current_backend(), RecordsTimeline) else get_backend("cuda")
    except BackendUnavailableError:
        return None
    return backend if isinstance(backend, RecordsTimeline) else None


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity) if _card() else {ProfilerActivity.CPU}


class _Session:
    """One stretch of recording, which has begun when this is made."""

    def __init__(self, activities: set[ProfilerActivity], record_shapes: bool) -> None:
        self.host: list[HostSpan] = []
        self.device: list[DeviceSpan] = []
        if not _one_at_a_time.acquire(blocking=False):
            raise RuntimeError("profile: another profiler is recording; stop it first")
        with ExitStack() as stack:
            stack.callback(_one_at_a_time.release)
            card = _card()
            if ProfilerActivity.CUDA in activities:
                card.start_timeline()
                stack.callback(lambda: self.device.extend(card.stop_timeline()))
            if ProfilerActivity.CPU in activities:
                backends = {get_backend(EMBEDDED), current_backend(), card} - {None}
                stack.enter_context(observing(backends, record_shapes))
                collect_in(self.host)
                stack.callback(collect_in, None)
            self.close = stack.pop_all().close


class profile:
    """Records inside `with`, or from `start` to `stop`. With a `schedule`, call `step` after each step of the loop.

    `on_trace_ready` is called with the profiler at the end of each cycle. Only the latest cycle's events are kept,
    unless `acc_events` is set.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        supported = supported_activities()
        self.activities = supported if activities is None else set(activities)
        if not self.activities or not self.activities <= set(ProfilerActivity):
            raise ValueError(f"profile: activities must hold ProfilerActivity.CPU, .CUDA or both, got {activities!r}")
        unrecorded = {
            "ProfilerActivity.CUDA with no card": not self.activities <= supported,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
            "with_flops": with_flops,
            "with_modules": with_modules,
        }
        if any(unrecorded.values()):
            warnings.warn(
                f"profile: nothing is recorded for {', '.join(filter(unrecorded.get, unrecorded))}", stacklevel=2
            )
        self.activities &= supported
        self.schedule, self.on_trace_ready = schedule, on_trace_ready
        self.record_shapes, self.acc_events = record_shapes, acc_events
        self.step_num, self.current_action = 0, ProfilerAction.NONE
        self._origin, self._started = time.perf_counter(), False
        self._session: _Session | None = None
        self._step_label = ExitStack()
        self._events: EventList | None = None
        self._metadata: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._started:
            raise RuntimeError("profile: it has been started already; stop it first")
        self._go_to(self._action())
        self._started = True

    def stop(self) -> None:
        self._started = False
        self._go_to(ProfilerAction.NONE)

    def step(self) -> None:
        self.step_num += 1
        if self._started:
            self._go_to(self._action())

    def _action(self) -> ProfilerAction:
        action = ProfilerAction.RECORD if self.schedule is None else self.schedule(self.step_num)
        if not isinstance(action, ProfilerAction):
            raise TypeError(f"profile: schedule must return a ProfilerAction, got {action!r}")
        return action

    def _go_to(self, action: ProfilerAction) -> None:
        refuse_tracing("the profiler")
        self._step_label.close()
        before, self.current_action = self.current_action, ProfilerAction.NONE
        goes_on = action in _RECORDING if before is ProfilerAction.RECORD else before is action is ProfilerAction.WARMUP
        if self._session is not None and not goes_on:
            session, self._session = self._session, None
            session.close()
            if before in _RECORDING:  # a warm-up is recorded too, so that it makes what recording needs, and dropped
                self._keep(session)
        if self._session is None and action is not ProfilerAction.NONE:
            self._session = _Session(self.activities, self.record_shapes)
        self.current_action = action
        if self.schedule is not None:
            self._step_label.enter_context(record_function(f"ProfilerStep#{self.step_num}"))

    def _keep(self, session: _Session) -> None:
        earlier = self._events if self.acc_events and self._events else []
        self._events = EventList([*earlier, *events_of(session.host, session.device, self._origin)])
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def events(self) -> EventList:
        if self._events is None:
            raise RuntimeError("profile: no cycle has ended yet; stop the profiler, or step through an active cycle")
        return self._events

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        return self.events().key_averages(group_by_input_shape)

    def add_metadata(self, key: str, value: str) -> None:
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """A path that ends in .gz is compressed."""
        write_trace(path, self.events(), self._metadata)


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each cycle's trace to a new file in that folder."""

    def write(profiler: profile) -> None:
        os.makedirs(dir_name, exist_ok=True)
        name = f"{worker_name or f'{platform.node()}_{os.getpid()}'}.{time.time_ns()}.pt.trace.json{'.gz' * use_gzip}"
        profiler.export_chrome_trace(os.path.join(dir_name, name))

    return write
