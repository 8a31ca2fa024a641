"""Checks that fail on the card, raised on the host."""

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from minidl_cupy.compiler.codegen.checks import Report
from minidl_cupy.device.interface import Device, Event


class _Record:
    """Where one stream's kernels report: a `Fault` of faults.cuh, and its `Report`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.report = device.allocate_mapped(len(Report._fields))
        self.fault = device.allocate(16)
        self.last_raised: Report | None = None
        self.clear()

    def clear(self) -> None:
        self.report[:] = 0
        self.device.upload(self.fault.ptr, np.array([0, self.report.ctypes.data], np.uint64))


class _Pending(NamedTuple):
    event: Event  # after the stream's latest check
    thread: int


class Faults:
    """A failure is raised once: on the stream of its check, or in the thread that queued it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.pending: dict[Hashable, _Pending] = {}  # the streams that have checks which nobody has looked at
        self._records: dict[Hashable, _Record] = {}
        self._lock = threading.RLock()

    def _record(self) -> _Record:
        stream = self.device.stream_key()
        return self._records.get(stream) or self._records.setdefault(stream, _Record(self.device))

    def address(self) -> int:
        """What kernels on the current stream get as their `Fault*`."""
        return self._record().fault.ptr

    def expect(self) -> None:
        """Notes that checks have just been queued."""
        pending = _Pending(self.device.mark(), threading.get_ident())
        with self._lock:
            self.pending[self.device.stream_key()] = pending

    def raise_failure(self, *, wait: bool = False, of_any_thread: bool = False) -> None:
        """Raises what the checks have found so far or, with `wait`, what they will. It waits for no later work."""
        if not self.pending:
            return
        current, thread = self.device.stream_key(), threading.get_ident()
        for stream, pending in self.pending.copy().items():
            if of_any_thread or stream == current or pending.thread == thread:
                if wait:
                    pending.event.synchronize()
                self._look(stream, pending, wait or pending.event.done)

    def _look(self, stream: Hashable, pending: _Pending, done: bool) -> None:
        with self._lock:
            record, report = self._records[stream], None
            if record.report[0]:
                self.device.synchronize()  # a kernel may still be writing the report, or about to claim it
                report = record.last_raised = Report(*record.report.tolist())
                record.clear()
                self.device.synchronize()
            if (done or report) and self.pending.get(stream) is pending:
                del self.pending[stream]
        if report:
            raise report.error()

    def settle(self, checks: Callable[[], None] | None, meanwhile: Callable[[], None]) -> None:
        """Queues both, and returns once these checks and all earlier ones have passed, while `meanwhile` still runs."""
        if checks is None:
            meanwhile()
            self.raise_failure(wait=True)
            return
        record = self._record()
        known = record.last_raised
        checks()
        self.expect()
        meanwhile()
        self.raise_failure(wait=True)
        if record.last_raised is not known and record.last_raised:  # another thread on this stream looked first
            raise record.last_raised.error()
