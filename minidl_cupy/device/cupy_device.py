"""A real card, through CuPy's memory pool and streams. The driver loads and launches kernels."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from ctypes import addressof, c_char_p, string_at
from functools import cache, lru_cache, partial
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import alloc, alloc_pinned_memory, get_current_stream, runtime

from minidl_cupy.device.acting import acting
from minidl_cupy.device.capabilities import capabilities_of
from minidl_cupy.device.cubins import Compiled, parallel_compiler
from minidl_cupy.device.headers import TENSOR_MAP
from minidl_cupy.device.interface import Allocation, Device, DeviceProperties, Event
from minidl_cupy.device.kernel import Kernel, Launch, TensorMap
from minidl_cupy.device.nvrtc import checked
from minidl_cupy.device.rates import rates_of
from minidl_cupy.device.streams import capturing, on_stream

_ELEMENT_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "FLOAT32"}
_SMALL_TENSOR_BYTES = 128 << 10
_LAST_DRIVER_WITH_SMALL_TENSOR_FAULT = 13010
_PER_THREAD_STREAM = 2  # one handle, which names another stream in each thread
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_RECORD_IN_GRAPH = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
_PORTABLE = 1  # cudaHostAllocPortable: for whichever card the process goes on to choose
_OUT_OF_MEMORY = 2
_RATE_ATTRIBUTES = [  # as `rates_of` takes them; CUDA 13 has no clocks among a device's properties
    int(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"))
    for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH", "L2_CACHE_SIZE")
]


class CupyDevice(Device):
    """One card. Each call makes it the thread's current one, since a new thread starts on the first."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        properties = runtime.getDeviceProperties(index)
        self.architecture = 10 * properties["major"] + properties["minor"]  # its own, whatever it acts as
        card = properties["name"].decode(), self.architecture, properties["multiProcessorCount"]
        rates = rates_of(*card, *(runtime.deviceGetAttribute(attribute, index) for attribute in _RATE_ATTRIBUTES))
        self.properties = acting(DeviceProperties(*card, properties["sharedMemPerBlockOptin"], rates=rates))
        # Where it can be, a kernel is started while the one before it drains; `grid_dependency_sync` then waits.
        self.overlap_launches = self.properties.has.dependent_launch

    def select(self) -> None:
        if runtime.getDevice() != self.index:
            runtime.setDevice(self.index)

    def stream_key(self) -> Hashable:
        stream = get_current_stream(self.index).ptr
        return (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream

    def current_stream(self) -> Any:
        stream = get_current_stream(self.index)
        # Another thread cannot name this thread's default stream, but the null stream follows it.
        return cupy.cuda.Stream.null if stream.ptr == _PER_THREAD_STREAM else stream

    def is_capturing(self) -> bool:
        self.select()
        return get_current_stream(self.index).is_capturing()

    def mark(self, stream: Any = None) -> Event:
        self.select()
        return (stream or get_current_stream(self.index)).record(cupy.cuda.Event(disable_timing=True))

    def wait_for(self, event: Event) -> None:
        self.select()
        get_current_stream(self.index).wait_event(event)

    def new_stream(self) -> Any:
        self.select()
        return cupy.cuda.Stream(non_blocking=True)

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        self.select()
        return on_stream(stream)

    def stamp(self) -> Event:
        captured = self.is_capturing()
        event, stream = cupy.cuda.Event(), get_current_stream(self.index)
        if captured:
            checked(driver.cuEventRecordWithFlags(event.ptr, stream.ptr, _RECORD_IN_GRAPH))
        else:
            event.record(stream)
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        return cupy.cuda.get_elapsed_time(first, second) / 1e3

    def allocate_pinned(self, nbytes: int) -> np.ndarray:
        self.select()
        try:
            memory = cupy.cuda.PinnedMemory(nbytes, _PORTABLE)  # not from CuPy's pool, which never shrinks
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"cannot pin {nbytes / 2**20:,.0f} MiB more; delete pinned tensors") from None
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)

    def start_upload(self, address: int, array: np.ndarray) -> None:
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def start_download(self, array: np.ndarray, address: int) -> None:
        self._copy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def allocate_mapped(self, count: int) -> np.ndarray:
        self.select()
        return np.frombuffer(alloc_pinned_memory(8 * count), np.int64, count)  # addresses are unified on every card

    def allocate(self, nbytes: int) -> Allocation:
        if runtime.getDevice() != self.index:  # `select`, spelled out where every operation passes
            runtime.setDevice(self.index)
        return alloc(nbytes)

    def upload(self, address: int, array: np.ndarray) -> None:
        source = array.ctypes.data
        self._copy(address, source, array.nbytes, runtime.memcpyHostToDevice)
        # A copy from pageable memory has read its source by the time that it returns. One from pinned memory has not.
        if array.nbytes and runtime.pointerGetAttributes(source).type == runtime.memoryTypeHost:
            get_current_stream().synchronize()

    def download(self, array: np.ndarray, address: int) -> None:
        self.start_download(array, address)
        get_current_stream().synchronize()

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        self.select()
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, direction, get_current_stream(self.index).ptr)

    def synchronize(self) -> None:
        self.select()
        with capturing:
            cupy.cuda.Device(self.index).synchronize()

    def compiler(self) -> AbstractContextManager[Callable[[Kernel], Compiled]]:
        return parallel_compiler(self.properties.architecture, host=self.architecture)

    def load(self, kernel: Kernel, compiled: Compiled) -> Any:
        self.select()
        module = _checked_in_context(driver.cuModuleLoadData(compiled.cubin), driver.cuModuleLoadData, compiled.cubin)
        function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        names = driver.CUfunction_attribute
        static = checked(driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = self.properties.shared_bytes - static
        checked(driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
        # An SM of a card that acts as a smaller one should hold no more blocks than that one's would.
        share = 100 * self.properties.has.sm_shared_bytes // capabilities_of(self.architecture).sm_shared_bytes
        if share < 100:
            carveout = names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            checked(driver.cuFuncSetAttribute(function, carveout, share))
        return function

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        self.select()
        return _encoder(tensor_map)(address)

    def start(self, function: Any, launch: Launch, params: bytes) -> None:
        if runtime.getDevice() != self.index:
            runtime.setDevice(self.index)
        config = _launch_config(launch, get_current_stream(self.index).ptr, self.overlap_launches)
        arguments = c_char_p(params)  # the memory of this pointer is the array of one address that the driver wants
        status = driver.cuLaunchKernelEx(config, function, addressof(arguments), 0)
        if status[0] is not _SUCCESS:
            _checked_in_context(status, driver.cuLaunchKernelEx, config, function, addressof(arguments), 0)

    def bound_start(self, function: Any, launch: Launch, params: bytes, stream: int) -> tuple[Callable[[], Any], Any]:
        config, arguments = _launch_config(launch, stream, self.overlap_launches), c_char_p(params)
        return partial(driver.cuLaunchKernelEx, config, function, addressof(arguments), 0), arguments


@cache
def device_at(index: int) -> CupyDevice:
    return CupyDevice(index)


def current_device() -> CupyDevice:
    return device_at(runtime.getDevice())


def _checked_in_context(status: tuple[Any, ...], function: Callable[..., Any], *arguments: Any) -> Any:
    """A thread has no context until it first needs the runtime, so a driver call that lacked one is made again."""
    if status[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        runtime.free(0)
        status = function(*arguments)
    return checked(status)


@lru_cache(maxsize=8192)
def _launch_config(launch: Launch, stream: int, overlaps: bool) -> Any:
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [overlap], int(overlaps)
    return config


@lru_cache(maxsize=4096)
def _encoder(spec: TensorMap) -> Callable[[int], bytes]:
    """Converting the arguments takes far longer than encoding, so it is done once for all addresses."""
    element = "TFLOAT32" if spec.round_to_tf32 else _ELEMENT_TYPES[spec.dtype.name]
    kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"), len(spec.sizes)
    array = [driver.cuuint64_t(size) for size in spec.sizes], [driver.cuuint64_t(step) for step in spec.byte_strides]
    traversal = (
        [driver.cuuint32_t(step) for step in spec.steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{spec.swizzle}B' if spec.swizzle else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    box: tuple[Any, ...]
    if spec.corners is None:
        function, box = driver.cuTensorMapEncodeTiled, ([driver.cuuint32_t(size) for size in spec.box],)
    else:
        function, box = driver.cuTensorMapEncodeIm2col, (*map(list, spec.corners), *spec.box)
    strides = (spec.dtype.itemsize, *spec.byte_strides)
    extent = strides[0] + sum((size - 1) * stride for size, stride in zip(spec.sizes, strides, strict=True))
    mend = extent < _SMALL_TENSOR_BYTES and runtime.driverGetVersion() <= _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT

    def encode(address: int) -> bytes:
        arguments = (*kind, address, *array, *box, *traversal)
        tensor_map = _checked_in_context(function(*arguments), function, *arguments)
        encoded = bytearray(string_at(tensor_map.getPtr(), TENSOR_MAP.size))
        if mend:
            encoded[10] &= ~0x20  # these drivers set bit 21 of the second word, which is unsafe on a small tensor
        return bytes(encoded)

    return encode
