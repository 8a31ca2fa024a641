"""What the backend asks of a card. Tests put a CPU emulator behind the same interface."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from minidl_cupy.device.batch import Batch
from minidl_cupy.device.capabilities import Capabilities, capabilities_of
from minidl_cupy.device.kernel import Kernel, Launch, Pointer, TensorMap
from minidl_cupy.device.rates import Rates

# Where each buffer that a launch's pointers name begins: by name, or by position.
Addresses = Mapping[Any, int] | Sequence[int]
Launcher = Callable[[Addresses], None]
Prepare = Callable[[Iterable[Kernel]], None]

_LAUNCHERS_KEPT = 1024
ADDRESSES_KEPT = 64  # for each tensor map; a memory pool hands out the same few again and again


@dataclass(frozen=True)
class DeviceProperties:
    """All that a plan may know of the card."""

    name: str
    architecture: int  # 90 for compute capability 9.0
    sm_count: int
    shared_bytes: int  # the most that one block may have
    rates: Rates = field(default_factory=Rates, kw_only=True)

    @property
    def has(self) -> Capabilities:
        return capabilities_of(self.architecture)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks with this much shared memory one SM holds."""
        reserved = self.has.sm_shared_bytes - self.has.block_shared_bytes
        return (self.shared_bytes + reserved) // max(shared_bytes + reserved, 1)

    def room_of(self, blocks: int) -> int:
        """The most shared memory with which one SM holds so many blocks."""
        reserved = self.has.sm_shared_bytes - self.has.block_shared_bytes
        return (self.shared_bytes + reserved) // blocks - reserved

    def room_for_only(self, blocks: int, shared_bytes: int) -> int:
        """So much or more, such that an SM holds no further block. Blocks that start early are spread unevenly."""
        return max(shared_bytes, self.room_of(blocks + 1) + 1)


class Allocation(Protocol):
    """Device memory, aligned to 16 bytes or more, that is freed with this object."""

    @property
    def ptr(self) -> int: ...


class Event(Protocol):
    """A place in a stream."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Past:
    done = True

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass


class Device(ABC):
    """Work is queued on the calling thread's current stream.

    The methods that are not abstract suit a device that works in host memory, and finishes each launch at once.
    """

    properties: DeviceProperties

    def __init__(self) -> None:
        self.functions: dict[Kernel, Any] = {}
        self.launcher = lru_cache(_LAUNCHERS_KEPT)(self._new_launcher)

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation:
        """Raises MemoryError when the card is full."""

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """Copies a C-contiguous array to the card. The array may change once this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None:
        """Fills a C-contiguous array from the card, and waits for it."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def compiler(self) -> AbstractContextManager[Callable[[Kernel], Any]]:
        """A function that compiles a kernel for `load`. Many threads may call it at once."""

    @abstractmethod
    def load(self, kernel: Kernel, compiled: Any) -> Any:
        """Returns the function that `start` takes."""

    @abstractmethod
    def encode(self, tensor_map: TensorMap, address: int) -> bytes: ...

    @abstractmethod
    def start(self, function: Any, launch: Launch, params: bytes) -> None: ...

    def bound_start(self, function: Any, launch: Launch, params: bytes, stream: int) -> tuple[Callable[[], Any], Any]:
        """`start` on the stream with this handle, as a call of no arguments; and what must live as long as the call.

        The call needs this card to be current. It returns a tuple whose first item is true if it failed.
        """
        return lambda: (self.start(function, launch, params),), None

    def select(self) -> None:  # noqa: B027 - an emulator has nothing to choose
        """Makes this the calling thread's current card, for code that calls CUDA by itself."""

    def stream_key(self) -> Hashable:
        """Tells apart the queues whose work may run at the same time."""
        return None

    def current_stream(self) -> Any:
        """What `mark` takes."""
        return None

    def is_capturing(self) -> bool:
        return False

    def mark(self, stream: Any = None) -> Event:
        """An event after all the work that a stream has now, by default the current one."""
        return _Past()

    def wait_for(self, event: Event) -> None:  # noqa: B027
        """Holds the current stream's later work until the event."""

    def new_stream(self) -> Any:
        """One that waits for no other, not even the default stream."""
        return None

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def stamp(self) -> Event:
        """`mark`, with the time at which the current stream gets there. In a graph, it is taken at every launch."""
        return _Past()

    def seconds_between(self, first: Any, second: Any) -> float:
        return second.time - first.time

    def allocate_pinned(self, nbytes: int) -> np.ndarray:
        """Page-locked bytes, which are unlocked with the array."""
        return np.empty(nbytes, np.uint8)

    def start_upload(self, address: int, array: np.ndarray) -> None:
        """`upload` from page-locked memory, which is read when the stream gets there."""
        self.upload(address, array)

    def start_download(self, array: np.ndarray, address: int) -> None:
        """`download` to page-locked memory, with no wait."""
        self.download(array, address)

    def allocate_mapped(self, count: int) -> np.ndarray:
        """An int64 array in host memory, which kernels can write at the same address."""
        return np.empty(count, np.int64)

    @contextmanager
    def preparing(self) -> Iterator[Prepare]:
        """Gives a function that starts to compile kernels and returns at once. They are loaded when the block ends."""
        with self.compiler() as compile_kernel, closing(Batch(compile_kernel)) as batch:
            yield lambda kernels: batch.add(kernel for kernel in kernels if kernel not in self.functions)
            for kernel, compiled in batch.results():
                if kernel not in self.functions:  # a batch inside the block may have loaded it
                    self.functions[kernel] = self.load(kernel, compiled)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        """Compiles, side by side, those kernels that are not loaded yet."""
        with self.preparing() as prepare:
            prepare(kernels)

    def packer(self, launch: Launch, places: Mapping[Any, Pointer] | None = None) -> Callable[[Addresses], bytes]:
        """A function from addresses to the launch's parameters. `places` moves every buffer that the launch names."""
        pack, constants, holes = launch.packed.fields()
        pointers = [(at, *pointer) for (at, _), pointer in zip(holes, launch.packed.pointers, strict=True)]
        if places is not None:
            pointers = [(at, places[name].buffer, places[name].offset + offset) for at, name, offset in pointers]
        encoders = [
            (at, lru_cache(ADDRESSES_KEPT)(partial(self.encode, hole)))
            for at, hole in holes
            if isinstance(hole, TensorMap)
        ]

        def params(addresses: Addresses) -> bytes:
            fields = constants.copy()
            for at, buffer, offset in pointers:
                fields[at] = addresses[buffer] + offset
            for at, encode in encoders:
                fields[at] = encode(fields[at])
            return pack(*fields)

        return params

    def _new_launcher(self, launch: Launch) -> Launcher:
        """Does once all the work of a launch that does not depend on addresses."""
        if launch.kernel not in self.functions:
            self.prepare([launch.kernel])
        function, params = self.functions[launch.kernel], self.packer(launch)
        return lambda addresses: self.start(function, launch, params(addresses))

    def launch(self, launch: Launch, addresses: Addresses) -> None:
        self.launcher(launch)(addresses)
