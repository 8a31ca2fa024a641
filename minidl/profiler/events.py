"""What a profiler saw, as a tree of events, and their sums by name. Times are in microseconds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from minidl.core.capabilities import DeviceSpan
from minidl.profiler.labels import HostSpan
from minidl.profiler.table import format_table


class DeviceType(Enum):
    CPU = 0
    CUDA = 1


class Interval(NamedTuple):
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


@dataclass
class Totals:
    """A total includes what ran inside, and a `self_` total does not. A host event's device time is its launches'."""

    key: str
    device_type: DeviceType
    input_shapes: list[list[int]]
    count: int = 0
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0
    device_time_total: float = 0
    self_device_time_total: float = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / (self.count or 1)

    @property
    def device_time(self) -> float:
        return self.device_time_total / (self.count or 1)

    cuda_time = device_time
    cuda_time_total = property(lambda self: self.device_time_total)
    self_cuda_time_total = property(lambda self: self.self_device_time_total)

    def add(self, other: "Totals") -> None:
        for name in ("count", "cpu_time_total", "self_cpu_time_total", "device_time_total", "self_device_time_total"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(kw_only=True)
class FunctionEvent(Totals):
    """One call, kernel or copy. On the card, `thread` is the stream's number."""

    name: str
    category: str
    time_range: Interval
    thread: int
    cpu_parent: "FunctionEvent | None" = field(default=None, repr=False, compare=False)


class EventList(list[Any]):
    def key_averages(self, group_by_input_shape: bool = False) -> "EventList":
        groups: dict[Any, Totals] = {}
        for event in self:
            shapes = event.input_shapes if group_by_input_shape else []
            empty = Totals(event.key, event.device_type, shapes)
            groups.setdefault((event.key, event.device_type, str(shapes)), empty).add(event)
        return EventList(groups.values())

    def total_average(self) -> Totals:
        total = Totals("Total", DeviceType.CPU, [])
        for event in self:
            total.add(event)
        return total

    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self)

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int = 75,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
    ) -> str:
        """`sort_by` names a time or `count`, largest first. A `row_limit` of -1 shows all rows."""
        rows = [event for event in self if not (top_level_events_only and getattr(event, "cpu_parent", None))]
        if sort_by is not None:
            allowed = [name for name in dir(Totals) if "time" in name or name == "count"]
            if sort_by not in allowed:
                raise ValueError(f"table: sort_by must be one of {', '.join(allowed)}, got {sort_by!r}")
            rows.sort(key=lambda event: -getattr(event, sort_by))
        on_card = sum(event.device_time_total for event in self if event.device_type is DeviceType.CUDA)
        shown = rows if row_limit < 0 else rows[:row_limit]
        table = format_table(shown, self.self_cpu_time_total, on_card, max_name_column_width, max_shapes_column_width)
        return table if header is None else f"{header}\n{table}"

    def __str__(self) -> str:
        return self.table()


def _event(name: str, category: str, start: float, end: float, thread: int, shapes: Any = None) -> FunctionEvent:
    """One on the card has no shapes."""
    key = "ProfilerStep*" if re.fullmatch(r"ProfilerStep#\d+", name) else name
    kind = DeviceType.CUDA if shapes is None else DeviceType.CPU
    interval = Interval(start * 1e6, end * 1e6)
    event = FunctionEvent(key, kind, shapes or [], 1, name=name, category=category, time_range=interval, thread=thread)
    if kind is DeviceType.CPU:
        event.cpu_time_total = event.self_cpu_time_total = interval.elapsed_us()
    else:
        event.device_time_total = event.self_device_time_total = interval.elapsed_us()
    return event


def _nest(events: list[tuple[float, float, FunctionEvent]]) -> None:
    """Gives each event of one thread to the innermost that encloses it. For a kernel, the times are its launch's."""
    enclosing: list[FunctionEvent] = []
    for start, end, event in sorted(events, key=lambda item: (item[0], -item[1])):
        enclosing = [outer for outer in enclosing if outer.time_range.end > start]
        around = [outer for outer in enclosing if outer.time_range.end >= end]
        if around:
            parent = event.cpu_parent = around[-1]
            parent.self_cpu_time_total -= event.cpu_time_total
            parent.self_device_time_total += event.device_time_total
            for outer in around:
                outer.device_time_total += event.device_time_total
        if event.device_type is DeviceType.CPU:
            enclosing.append(event)


def events_of(host: Sequence[HostSpan], device: Iterable[DeviceSpan], origin: float) -> EventList:
    by_thread: dict[int, list[tuple[float, float, FunctionEvent]]] = defaultdict(list)
    for name, category, start, end, thread, shapes in host:
        event = _event(name, category, start - origin, end - origin, thread, shapes)
        by_thread[thread].append((*event.time_range, event))
    free_at: dict[int, float] = {}
    for name, start, seconds, stream, thread, launched in sorted(device, key=lambda span: span.start):
        start = max(start - origin, free_at.get(stream, 0))  # the card's clock is read with 24 bits
        free_at[stream], launched = start + seconds, (launched - origin) * 1e6
        category = "gpu_memcpy" if name.startswith("Memcpy") else "kernel"
        by_thread[thread].append((launched, launched, _event(name, category, start, start + seconds, stream)))
    for events in by_thread.values():
        _nest(events)
    found = (event for events in by_thread.values() for *_, event in events)
    return EventList(sorted(found, key=lambda event: event.time_range.start))
