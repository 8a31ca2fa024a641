"""A real card, through CuPy's memory pool, streams and RawKernel."""

import ctypes
import tempfile
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from minidl_cupy.runtime.compiler import build_in_parallel, checked, compile_kernel
from minidl_cupy.runtime.device import Allocation, Device, DeviceFacts
from minidl_cupy.runtime.kernel import TENSOR_MAP_BYTES, Kernel, Launch, TensorMap

_ELEMENT_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "FLOAT32"}
_SMALL_TENSOR_BYTES = 128 << 10
_LAST_DRIVER_WITH_SMALL_TENSOR_FAULT = 13010

# Held while a graph is captured. Waiting for the whole card is an error then, in any thread, and breaks the capture.
capturing = threading.RLock()


class CupyDevice(Device):
    """One card. It must be CuPy's current device whenever it is used."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.architecture = 10 * properties["major"] + properties["minor"]
        self.facts = DeviceFacts(
            properties["name"].decode(),
            self.architecture,
            properties["multiProcessorCount"],
            properties["sharedMemPerBlockOptin"],
        )
        # From Hopper on a kernel is started while the one before it drains; `follow_previous_kernel` then waits.
        self.overlap_launches = self.architecture >= 90

    def allocate(self, nbytes: int) -> Allocation:
        return cupy.cuda.alloc(nbytes)

    def upload(self, address: int, array: np.ndarray) -> None:
        runtime, source = cupy.cuda.runtime, array.ctypes.data
        self._copy(address, source, array.nbytes, runtime.memcpyHostToDevice)
        # A copy from pageable memory has read its source by the time that it returns. One from pinned memory has not.
        if array.nbytes and runtime.pointerGetAttributes(source).type == runtime.memoryTypeHost:
            cupy.cuda.get_current_stream().synchronize()

    def download(self, array: np.ndarray, address: int) -> None:
        self._copy(array.ctypes.data, address, array.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)
        cupy.cuda.get_current_stream().synchronize()

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        if nbytes:
            cupy.cuda.runtime.memcpyAsync(target, source, nbytes, direction, cupy.cuda.get_current_stream().ptr)

    def synchronize(self) -> None:
        with capturing:
            cupy.cuda.Device(self.index).synchronize()

    def build(self, kernels: Sequence[Kernel]) -> list[Any]:
        compiled = build_in_parallel(lambda kernel: compile_kernel(kernel, self.architecture), kernels)
        return [self._load(kernel, result.cubin) for kernel, result in zip(kernels, compiled, strict=True)]

    def _load(self, kernel: Kernel, cubin: bytes) -> tuple[Any, Any]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(cubin)
            raw_kernel = cupy.RawModule(path=str(path)).get_function(kernel.name)
            raw_kernel.max_dynamic_shared_size_bytes = self.facts.shared_bytes - raw_kernel.shared_size_bytes
        return raw_kernel, driver.CUfunction(raw_kernel.kernel.ptr)

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        return _encode_tensor_map(tensor_map, address)

    def start(self, function: Any, launch: Launch, params: bytearray) -> None:
        raw_kernel, handle = function
        if not self.overlap_launches:
            by_value = np.frombuffer(params, _struct_of(len(params)))
            raw_kernel(launch.grid, (launch.threads,), (by_value,), shared_mem=launch.shared_bytes)
            return
        # RawKernel's call has no way to ask for the overlap, so the driver launches its function.
        config = _launch_config(launch.grid, launch.threads, launch.shared_bytes, cupy.cuda.get_current_stream().ptr)
        params_address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(params)))
        status = driver.cuLaunchKernelEx(config, handle, ctypes.addressof(params_address), 0)
        if status[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # this thread's first call to CUDA
            cupy.cuda.runtime.free(0)
            status = driver.cuLaunchKernelEx(config, handle, ctypes.addressof(params_address), 0)
        checked(status)


@cache
def device_at(index: int) -> CupyDevice:
    return CupyDevice(index)


def current_device() -> CupyDevice:
    return device_at(cupy.cuda.runtime.getDevice())


@cache
def _struct_of(nbytes: int) -> np.dtype[Any]:
    return np.dtype([("bytes", np.uint8, nbytes)])


@lru_cache(maxsize=4096)
def _launch_config(grid: tuple[int, ...], threads: int, shared_bytes: int, stream: int) -> Any:
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [overlap], 1
    return config


@lru_cache(maxsize=8192)
def _encode_tensor_map(spec: TensorMap, address: int) -> bytes:
    element = "TFLOAT32" if spec.round_to_tf32 else _ELEMENT_TYPES[spec.dtype.name]
    array = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(spec.sizes),
        address,
        [driver.cuuint64_t(size) for size in spec.sizes],
        [driver.cuuint64_t(stride) for stride in spec.byte_strides],
    )
    traversal = (
        [driver.cuuint32_t(step) for step in spec.steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{spec.swizzle}B' if spec.swizzle else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if spec.corners is None:
        result = driver.cuTensorMapEncodeTiled(*array, [driver.cuuint32_t(size) for size in spec.box], *traversal)
    else:
        result = driver.cuTensorMapEncodeIm2col(*array, *map(list, spec.corners), *spec.box, *traversal)
    tensor_map = checked(result)
    encoded = bytearray(ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES))
    strides = (spec.dtype.itemsize, *spec.byte_strides)
    extent = strides[0] + sum((size - 1) * stride for size, stride in zip(spec.sizes, strides, strict=True))
    if extent < _SMALL_TENSOR_BYTES and cupy.cuda.runtime.driverGetVersion() <= _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT:
        encoded[10] &= ~0x20  # these drivers set bit 21 of the second word, which is unsafe on a small tensor
    return bytes(encoded)
