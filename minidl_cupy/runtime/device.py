"""What the backend asks of a card. Tests put a CPU emulator behind the same interface."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from minidl_cupy.runtime.kernel import TENSOR_MAP_BYTES, Kernel, Launch, TensorMap

# Where each buffer that a launch's pointers name begins: by name, or by position.
Addresses = Mapping[Any, int] | Sequence[int]

_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_store_address = struct.Struct("Q").pack_into


@dataclass(frozen=True)
class DeviceFacts:
    """All that a plan may know of the card."""

    name: str
    architecture: int  # 90 for compute capability 9.0
    sm_count: int
    shared_bytes: int  # the most that one block may have

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks with this much shared memory one multiprocessor holds."""
        return (self.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)


class Allocation(Protocol):
    """Device memory, aligned to 16 bytes or more, that is freed with this object."""

    @property
    def ptr(self) -> int: ...


class Device(ABC):
    """Work is queued on the calling thread's current stream."""

    facts: DeviceFacts

    def __init__(self) -> None:
        self.functions: dict[Kernel, Any] = {}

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
    def build(self, kernels: Sequence[Kernel]) -> list[Any]:
        """Compiles and loads kernels, and returns what `start` takes for each."""

    @abstractmethod
    def encode(self, tensor_map: TensorMap, address: int) -> bytes: ...

    @abstractmethod
    def start(self, function: Any, launch: Launch, params: bytearray) -> None: ...

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        """Compiles, side by side, those kernels that are not loaded yet."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.functions]
        self.functions.update(zip(missing, self.build(missing), strict=True))

    def launch(self, launch: Launch, addresses: Addresses) -> None:
        function = self.functions.get(launch.kernel)
        if function is None:
            self.prepare([launch.kernel])
            function = self.functions[launch.kernel]
        template, pointers, tensor_maps = launch.packed
        params = bytearray(template)
        for at, (buffer, offset) in pointers:
            _store_address(params, at, addresses[buffer] + offset)
        for at, tensor_map in tensor_maps:
            buffer, offset = tensor_map.pointer
            params[at : at + TENSOR_MAP_BYTES] = self.encode(tensor_map, addresses[buffer] + offset)
        self.start(function, launch, params)
