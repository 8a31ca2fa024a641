"""An emulated card with streams, which runs nothing until the host waits for it, and then only what it must.

So work that is not ordered runs in the worst order. Like CuPy's pool, it gives freed memory straight back to the stream
that allocated it.
"""

import ctypes
import threading
import time
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from tests.emulator import EmulatedDevice, emulated_device


class Queue:
    def __init__(self):
        self.work, self.finished = deque(), 0
        self.free = defaultdict(list)  # by size

    def run_until(self, count):
        while self.finished < count:
            self.work.popleft()()
            self.finished += 1


class Place:
    def __init__(self, queue):
        self.queue, self.count = queue, queue.finished + len(queue.work)

    @property
    def done(self):
        return self.queue.finished >= self.count

    def synchronize(self):
        self.queue.run_until(self.count)


class Allocation(SimpleNamespace):
    """One that a weak reference can watch."""


class LazyDevice(EmulatedDevice):
    def __init__(self):
        super().__init__(emulated_device().properties)
        self.functions = emulated_device().functions
        self.queues, self.local = [Queue()], threading.local()

    def new_stream(self):
        self.queues.append(Queue())
        return self.queues[-1]

    @contextmanager
    def on(self, stream):
        previous, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = previous

    def current_stream(self):
        return getattr(self.local, "stream", self.queues[0])

    stream_key = current_stream

    def mark(self, stream=None):
        return Place(stream or self.current_stream())

    def wait_for(self, event):
        self.current_stream().work.append(event.synchronize)

    def allocate(self, nbytes):
        free = self.current_stream().free[nbytes]
        memory = free.pop() if free else super().allocate(nbytes)
        allocation = Allocation(ptr=memory.ptr)
        weakref.finalize(allocation, free.append, memory)
        return allocation

    def upload(self, address, array):
        self.current_stream().work.append(partial(super().upload, address, array.copy()))

    def start_upload(self, address, array):
        """By address, as on a card: nothing here keeps the array's memory from other uses."""
        self.current_stream().work.append(partial(ctypes.memmove, address, array.ctypes.data, array.nbytes))

    def start_download(self, array, address):
        self.current_stream().work.append(partial(ctypes.memmove, array.ctypes.data, address, array.nbytes))

    def stamp(self):
        self.current_stream().work.append(lambda: setattr(place, "time", time.perf_counter()))
        place = self.mark()
        return place

    def download(self, array, address):
        self.mark().synchronize()
        super().download(array, address)

    def start(self, function, launch, params):
        self.current_stream().work.append(partial(super().start, function, launch, params))

    def synchronize(self):
        for queue in reversed(self.queues):
            self.mark(queue).synchronize()
