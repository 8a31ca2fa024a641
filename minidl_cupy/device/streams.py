"""CuPy's streams and events, under PyTorch's names."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy

from minidl.core.backend import release_held_work

# Held while a graph is captured. Waiting for the whole card is an error then, in any thread, and breaks the capture.
capturing = threading.RLock()


@contextmanager
def on_stream(stream: Any) -> Iterator[Any]:
    """`with stream`, but whatever was current comes back.

    CuPy goes back to the innermost open `with`, or to the null stream, and so forgets a stream chosen by `use()`.
    """
    previous = cupy.cuda.get_current_stream()
    try:
        with stream:
            yield stream
    finally:
        previous.use()


def capture(work: Callable[[Any], None]) -> Any:
    """A CUDA graph of what `work(stream)` queues. That stream is current meanwhile."""
    stream = cupy.cuda.Stream(non_blocking=True)
    with capturing, on_stream(stream):
        stream.begin_capture()
        try:
            work(stream)
        except BaseException:
            # Left open, the capture would make every later call fail. It may be too broken to end well.
            with suppress(cupy.cuda.runtime.CUDARuntimeError):
                stream.end_capture()
            raise
        return stream.end_capture()


def as_cupy_stream(name: str, stream: Any) -> Any:
    """CuPy's view of our stream, of its own, or of another library's."""
    if isinstance(stream, Stream):
        return stream.cupy_stream
    if hasattr(stream, "begin_capture"):  # CuPy's streams have no public base class
        return stream
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"{name}: stream must be a CUDA stream, such as minidl.cuda.Stream(), got {stream!r}")
    return cupy.cuda.Stream.from_external(stream)


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []


_open_blocks = _OpenBlocks()


class Event:
    """A place in a stream. One that was never recorded counts as done. `waited` runs after the host has waited."""

    def __init__(self, waited: Callable[[], None], enable_timing: bool = False, blocking: bool = False) -> None:
        self._waited, self._timed, self._recorded = waited, enable_timing, False
        self.cupy_event = cupy.cuda.Event(block=blocking, disable_timing=not enable_timing)

    @property
    def cuda_event(self) -> int:
        return self.cupy_event.ptr

    def __repr__(self) -> str:
        return f"<minidl.cuda.Event {self.cuda_event:#x}>"

    def record(self, stream: Any = None) -> None:
        release_held_work("Event.record()")
        _given_or_current("Event.record", stream).record(self.cupy_event)
        self._recorded = True

    def wait(self, stream: Any = None) -> None:
        _given_or_current("Event.wait", stream).wait_event(self.cupy_event)

    def query(self) -> bool:
        return bool(self.cupy_event.done)

    def synchronize(self) -> None:
        self.cupy_event.synchronize()
        self._waited()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if not (self._timed and end_event._timed):
            raise ValueError("elapsed_time: both events must be made with enable_timing=True")
        if not (self._recorded and end_event._recorded):
            raise ValueError("elapsed_time: both events must be recorded first")
        if not (self.query() and end_event.query()):
            raise RuntimeError("elapsed_time: both events must be done; synchronize first")
        return cupy.cuda.get_elapsed_time(self.cupy_event, end_event.cupy_event)


def _given_or_current(name: str, stream: Any) -> Any:
    return cupy.cuda.get_current_stream() if stream is None else as_cupy_stream(name, stream)


class Stream:
    """A queue of work. `waited` runs after the host has waited for it."""

    def __init__(self, cupy_stream: Any, waited: Callable[[], None]) -> None:
        self.cupy_stream, self._waited = cupy_stream, waited

    @property
    def cuda_stream(self) -> int:
        return self.cupy_stream.ptr

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __repr__(self) -> str:
        return f"<minidl.cuda.Stream cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> "Stream":
        block = on_stream(self.cupy_stream)
        block.__enter__()
        _open_blocks.stack.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        _open_blocks.stack.pop().__exit__(None, None, None)

    def query(self) -> bool:
        return bool(self.cupy_stream.done)

    def synchronize(self) -> None:
        release_held_work("Stream.synchronize()")
        self.cupy_stream.synchronize()
        self._waited()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._waited)
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        """Later work here waits for all that `stream` has now."""
        self.cupy_stream.wait_event(as_cupy_stream("wait_stream", stream).record(cupy.cuda.Event(disable_timing=True)))
