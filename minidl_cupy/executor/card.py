"""The backend on a real card, with the optional protocols of minidl.core.capabilities."""

from typing import Any
from uuid import UUID

import cupy
from cuda.bindings import driver

from minidl.core import dtypes
from minidl.core.capabilities import MemoryFigures
from minidl.core.capsules import WritableOnly
from minidl.core.launch import find_launch
from minidl.core.primitives import Pointwise
from minidl.core.primitives.collectives import Ranks
from minidl.core.spec import Spec, check_shape
from minidl_cupy.compiler.layout import make_layout
from minidl_cupy.device.availability import cuda_version, require_card
from minidl_cupy.device.cache import cache_folder
from minidl_cupy.device.cubins import nvrtc_version
from minidl_cupy.device.cupy_device import current_device
from minidl_cupy.device.nvrtc import checked
from minidl_cupy.device.streams import Event, Stream, as_cupy_stream
from minidl_cupy.executor.backend import CupyBackend
from minidl_cupy.executor.buffer import Borrowed, Buffer
from minidl_cupy.executor.graphs import CardEngine

_DLPACK_CUDA = 2
_PROPERTIES = {  # PyTorch's names for the runtime's
    "major": "major",
    "minor": "minor",
    "total_memory": "totalGlobalMem",
    "multi_processor_count": "multiProcessorCount",
    "L2_cache_size": "l2CacheSize",
    "warp_size": "warpSize",
    "max_threads_per_block": "maxThreadsPerBlock",
    "max_threads_per_multi_processor": "maxThreadsPerMultiProcessor",
    "regs_per_multiprocessor": "regsPerMultiprocessor",
    "shared_memory_per_block": "sharedMemPerBlock",
    "shared_memory_per_block_optin": "sharedMemPerBlockOptin",
    "shared_memory_per_multiprocessor": "sharedMemPerMultiprocessor",
    "memory_bus_width": "memoryBusWidth",
    "is_integrated": "integrated",
    "is_multi_gpu_board": "isMultiGpuBoard",
    "pci_bus_id": "pciBusID",
    "pci_device_id": "pciDeviceID",
    "pci_domain_id": "pciDomainID",
}


def _as_cupy(buffer: Buffer) -> Any:
    """A CuPy array on the buffer's memory, which it keeps alive."""
    layout, (low, high) = buffer.layout, buffer.layout.extent
    shape, dtype = layout.spec
    memory = cupy.cuda.UnownedMemory(buffer.address + low, high - low, buffer, cupy.cuda.runtime.getDevice())
    # An axis of size 1 has no stride here, but importers take one of 0 for a broadcast.
    strides = [
        (1 if size == 1 else stride) * dtype.itemsize for size, stride in zip(shape, layout.strides, strict=True)
    ]
    return cupy.ndarray(shape, dtype.numpy, cupy.cuda.MemoryPointer(memory, -low), tuple(strides))


def use_local_card() -> None:
    """Under mpiexec or Slurm, a machine's ranks take its cards in turn, unless the program has chosen one already."""
    local_rank = find_launch().local_rank
    if local_rank and cupy.cuda.runtime.getDevice() == 0:
        cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()
        require_card()


class CardBackend(CupyBackend):
    def __init__(self) -> None:
        self._index = cupy.cuda.runtime.getDevice()
        super().__init__(current_device(), CardEngine)

    def _select(self) -> None:
        """CuPy's streams, pool and capsules belong to the thread's current card, and a new thread's is the first."""
        cupy.cuda.runtime.setDevice(self._index)

    def connect(self, ranks: Ranks, transport: str | None) -> str:
        self._select()
        return super().connect(ranks, transport)

    def dlpack_device(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._index

    def to_dlpack(self, buffer: Buffer, **options: Any) -> Any:
        self._select()
        if options.get("copy") and options.get("dl_device") in (None, self.dlpack_device()):  # CuPy would refuse
            (buffer,), options["copy"] = self.run(Pointwise("cast", buffer.layout.spec.dtype), buffer), None
        if min(buffer.layout.strides, default=0) < 0:
            raise BufferError("a reversed view cannot be shared through DLPack; clone() it first")
        self.engine.order.enter(self.engine.device.stream_key(), [buffer], written=[0])  # the consumer may write
        return _as_cupy(buffer).__dlpack__(**options)

    def from_dlpack(self, source: Any) -> tuple[Buffer, Spec]:
        refusal = "from_dlpack: the array is read-only, and a GPU tensor is always writable; copy it first"
        array = cupy.from_dlpack(WritableOnly(source, refusal))
        if array.device.id != self._index:
            raise BufferError(
                f"from_dlpack: the array is on card {array.device.id}, and minidl uses card {self._index}"
            )
        spec = Spec(check_shape("from_dlpack", array.shape), dtypes.from_numpy(array.dtype))
        if array.data.ptr % array.itemsize:
            raise BufferError(f"from_dlpack: the array's {array.itemsize}-byte elements are not aligned; copy it first")
        strides = [stride // array.itemsize for stride in array.strides]
        buffer = Borrowed(self.engine.memory, array.data, 0, make_layout(spec, strides, array.data.ptr))
        # The producer has ordered only the current stream after its own work.
        self.engine.order.leave(self.engine.device.stream_key(), [buffer], written=[0])
        return buffer, spec

    def device_count(self) -> int:
        return cupy.cuda.runtime.getDeviceCount()

    def current_device(self) -> int:
        return self._index

    def set_device(self, index: int) -> None:
        if not 0 <= index < self.device_count():
            raise ValueError(f"set_device: there are cards 0 to {self.device_count() - 1}, got {index}")
        if index == self._index:
            self._select()
            return
        if self.engine.memory.allocated:
            raise RuntimeError(f"set_device: a process uses one card, and card {self._index} holds tensors already")
        with cupy.cuda.Device(index):
            require_card()
        cupy.cuda.Device(index).use()
        CardBackend.__init__(self)

    def device_name(self, index: int) -> str:
        return cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()

    def device_capability(self, index: int) -> tuple[int, int]:
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        return properties["major"], properties["minor"]

    def device_properties(self, index: int) -> dict[str, Any]:
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        uuid = checked(driver.cuDeviceGetUuid(checked(driver.cuDeviceGet(index))))  # CuPy's ends at a zero byte
        named = {name: properties[key] for name, key in _PROPERTIES.items()}
        return {"name": properties["name"].decode(), **named, "uuid": UUID(bytes=bytes(uuid.bytes))}

    def free_and_total_memory(self) -> tuple[int, int]:
        self._select()
        return cupy.cuda.runtime.memGetInfo()

    def new_stream(self, priority: int = 0) -> Stream:
        self._select()
        return self.as_stream(cupy.cuda.Stream(priority=priority))

    def current_stream(self) -> Stream:
        self._select()
        return self.as_stream(cupy.cuda.get_current_stream())

    def default_stream(self) -> Stream:
        return self.as_stream(cupy.cuda.Stream.null)

    def as_stream(self, stream: Any) -> Stream:
        self._select()
        return Stream(as_cupy_stream("stream", stream), self.engine.faults.raise_failure)

    def set_stream(self, stream: Any) -> None:
        self._select()
        as_cupy_stream("set_stream", stream).use()

    def new_event(self, enable_timing: bool, blocking: bool) -> Event:
        self._select()
        return Event(self.engine.faults.raise_failure, enable_timing, blocking)

    def record_stream(self, buffer: Buffer, stream: Any) -> None:
        self.engine.order.record_stream(buffer, as_cupy_stream("record_stream", stream))

    def memory_figures(self) -> MemoryFigures:
        self._select()
        memory = self.engine.memory
        return MemoryFigures(memory.allocated, memory.peak, cupy.get_default_memory_pool().total_bytes())

    def reset_peak_memory(self) -> None:
        self.engine.memory.peak = self.engine.memory.allocated

    def empty_cache(self) -> None:
        self._select()
        self.uploads.release()
        self.engine.memory.release_retired(wait=True)
        cupy.get_default_memory_pool().free_all_blocks()

    def setup(self) -> dict[str, str]:
        major, minor = self.device_capability(self._index)
        return {
            "card": f"{self.engine.device.properties.name}, compute capability {major}.{minor}",
            "driver": f"CUDA {cuda_version(cupy.cuda.runtime.driverGetVersion())}",
            "CuPy": cupy.__version__,
            "NVRTC": "{}.{}".format(*nvrtc_version()),
            "cache": str(cache_folder()),
        }
