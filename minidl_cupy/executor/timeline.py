"""While a profiler runs: when each kernel and copy began and ended on the card, by an event on either side of it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from minidl.core.capabilities import DeviceSpan
from minidl_cupy.device.interface import Device

_MOST_UNREAD = 2048  # each holds events


@dataclass
class Stretch:
    """Work in a row on one stream, with a stamp before each piece and one after the last."""

    names: Sequence[str]
    stamps: Sequence[Any]
    stream: Hashable
    thread: int
    launched: float
    is_read: bool = False


class Timeline:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._unread: deque[Stretch] = deque()
        self._spans: list[DeviceSpan] = []
        self._streams: dict[Hashable, int] = {}
        self._lock = threading.RLock()
        device.synchronize()
        self._origin = device.stamp()
        self._origin.synchronize()
        self._origin_time = time.perf_counter()

    def add(self, names: Sequence[str], stamps: Sequence[Any]) -> Stretch:
        stretch = Stretch(names, stamps, self.device.stream_key(), threading.get_native_id(), time.perf_counter())
        self._unread.append(stretch)
        if len(self._unread) > _MOST_UNREAD:
            self.read(self._unread[0])
        return stretch

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self.device.stamp()
        yield
        self.add([name], [start, self.device.stamp()])

    def timed(self, name: str, launcher: Callable[[Any], None]) -> Callable[[Any], None]:
        def launch(addresses: Any) -> None:
            with self.span(name):
                launcher(addresses)

        return launch

    def read(self, stretch: Stretch) -> None:
        """Waits for it. Its stamps may then be used again."""
        between = self.device.seconds_between
        with self._lock:
            if not stretch.is_read:
                stretch.stamps[-1].synchronize()
                start = self._origin_time + between(self._origin, stretch.stamps[0])
                stream = self._streams.setdefault(stretch.stream, len(self._streams))
                for name, pair in zip(stretch.names, pairwise(stretch.stamps), strict=True):
                    seconds = between(*pair)
                    self._spans.append(DeviceSpan(name, start, seconds, stream, stretch.thread, stretch.launched))
                    start += seconds
                stretch.is_read = True
            while self._unread and self._unread[0].is_read:
                self._unread.popleft()

    def finish(self) -> list[DeviceSpan]:
        for stretch in self._unread.copy():
            self.read(stretch)
        return self._spans


class TimedReplay:
    """Replays with stamps. Two recordings take turns, so that one can be read while the other runs."""

    def __init__(self, names: Sequence[str], record: Callable[[], Callable[[], Sequence[Any]]]) -> None:
        self.names = names
        self._turns: deque[tuple[Callable[[], Sequence[Any]], Stretch | None]] = deque(
            (record(), None) for _ in range(2)
        )

    def __call__(self, timeline: Timeline) -> None:
        replay, last = self._turns[0]
        if last is not None:
            timeline.read(last)
        self._turns[0] = replay, timeline.add(self.names, replay())
        self._turns.rotate()
