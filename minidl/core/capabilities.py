"""What a backend or its executables may offer beyond the six methods. Each is found by `isinstance`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from minidl.core.backend import Buffer
from minidl.core.primitives.collectives import Ranks
from minidl.core.program import Program
from minidl.core.spec import Spec


@runtime_checkable
class SharesMemory(Protocol):
    """DLPack in both directions, with no copy."""

    def dlpack_device(self) -> tuple[int, int]:
        """DLPack's (device type, device number) of this backend's buffers."""

    def to_dlpack(self, buffer: Buffer, **options: Any) -> Any:
        """A capsule. `options` are those of `__dlpack__`; the consumer's `stream` waits for our pending work."""

    def from_dlpack(self, source: Any) -> tuple[Buffer, Spec]:
        """A buffer on the memory of an object with `__dlpack__`, safe to use on the current stream."""


@runtime_checkable
class SelectsDevice(Protocol):
    """A backend that can see several cards. A process computes on one of them."""

    def device_count(self) -> int: ...

    def current_device(self) -> int: ...

    def set_device(self, index: int) -> None: ...

    def device_name(self, index: int) -> str: ...

    def device_capability(self, index: int) -> tuple[int, int]: ...


@runtime_checkable
class DescribesDevice(Protocol):
    def device_properties(self, index: int) -> dict[str, Any]:
        """By the names that PyTorch's `get_device_properties` has."""

    def free_and_total_memory(self) -> tuple[int, int]: ...


class Stream(AbstractContextManager[Any], Protocol):
    """A queue of work. Inside `with`, it takes this thread's launches."""

    def synchronize(self) -> None: ...


@runtime_checkable
class HasStreams(Protocol):
    def new_stream(self) -> Stream: ...

    def current_stream(self) -> Stream: ...


@runtime_checkable
class OrdersStreams(Protocol):
    """A backend whose streams and events have PyTorch's methods, such as `wait_stream`.

    The core shares and caches buffers where a program cannot see it, so the backend itself orders the uses of a buffer
    on different streams. A `stream` argument may be another library's.
    """

    def new_stream(self, priority: int = 0) -> Stream: ...

    def default_stream(self) -> Stream: ...

    def as_stream(self, stream: Any) -> Stream: ...

    def set_stream(self, stream: Any) -> None: ...

    def new_event(self, enable_timing: bool, blocking: bool) -> Any: ...

    def record_stream(self, buffer: Buffer, stream: Any) -> None:
        """The buffer's memory is not reused until the work that `stream` has when the buffer is freed is done."""


class Completion(Protocol):
    """The end of some work on a device."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


@runtime_checkable
class OverlapsCopies(Protocol):
    """Copies from and to page-locked arrays, which the core leaves alone until the copy is complete."""

    def allocate_pinned(self, nbytes: int) -> np.ndarray:
        """Page-locked bytes, which are unlocked with the array."""

    def start_upload(self, array: np.ndarray) -> tuple[Buffer, Completion]:
        """Like `from_host`, for an array that is dense in some order. The buffer can be used at once."""

    def start_download(self, buffer: Buffer, array: np.ndarray) -> tuple[Completion, Callable[[], None]]:
        """Fills a row-major array. The function waits for that, and raises what `to_host` would have."""


class DeviceSpan(NamedTuple):
    """A kernel or a copy. Times are seconds on the clock of `time.perf_counter`."""

    name: str
    start: float
    seconds: float
    stream: int
    thread: int  # the native id of the one that launched it
    launched: float


@runtime_checkable
class RecordsTimeline(Protocol):
    def start_timeline(self) -> None: ...

    def stop_timeline(self) -> list[DeviceSpan]:
        """Waits for the work that was launched since the start."""


@runtime_checkable
class Communicates(Protocol):
    """A backend that runs the `Collective` primitive. Any other's tensors go by the host, and in eager mode only."""

    def connect(self, ranks: Ranks, transport: str | None) -> str:
        """Every rank calls it before its first collective. Returns its transport, which it chooses if given None."""


class MemoryFigures(NamedTuple):
    """In bytes."""

    allocated: int  # held by live buffers
    peak: int  # the most that `allocated` has been since the last reset
    reserved: int  # taken from the device, cached blocks included


@runtime_checkable
class ReportsMemory(Protocol):
    def memory_figures(self) -> MemoryFigures: ...

    def reset_peak_memory(self) -> None: ...

    def empty_cache(self) -> None: ...


@runtime_checkable
class ReportsSetup(Protocol):
    def setup(self) -> dict[str, str]:
        """What `python -m minidl` prints: library versions, the card and the cache folder."""


@runtime_checkable
class CompilesAhead(Protocol):
    def compile_ahead(self, programs: Sequence[Program]) -> list[list[str]]:
        """Compiles side by side what the programs need for inputs from the host. Returns each one's kernels' names."""


class KernelTime(NamedTuple):
    name: str
    seconds: float


@runtime_checkable
class Inspectable(Protocol):
    """An executable that can show what it made of its program."""

    def describe(self) -> str:
        """The kernels in launch order, as text."""

    def profile(self, *inputs: Buffer) -> list[KernelTime]:
        """Times each kernel. The inputs keep their values."""
