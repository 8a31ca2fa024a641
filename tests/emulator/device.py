"""A Device whose memory is the host's, with an unreadable page after every allocation."""

import contextlib
import ctypes
import mmap
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import pytest

from minidl_cupy.device import cache as disk
from minidl_cupy.device.acting import acting
from minidl_cupy.device.cubins import CompileError, source_key
from minidl_cupy.device.headers import HEADER_FOLDER, TENSOR_MAP, included_headers
from minidl_cupy.device.interface import Device, DeviceProperties
from minidl_cupy.device.kernel import round_up

FOLDER = Path(__file__).parent
MEMORY_BYTES = 2 << 30

# Few multiprocessors, so that small problems make persistent blocks loop.
BLACKWELL = DeviceProperties("emulated Blackwell", 120, 4, 99 << 10)
HOPPER = DeviceProperties("emulated Hopper", 90, 4, 227 << 10)
AMPERE = DeviceProperties("emulated Ampere", 86, 4, 99 << 10)
TURING = DeviceProperties("emulated Turing", 75, 4, 64 << 10)

# The machine's functions that only a card with the capability may call, as a library's symbols spell them.
NEEDED_FOR = {
    "cp_async": [b"8emulator8cp_async"],
    "tma": [b"8emulator11load_tensor", b"8emulator12store_tensor", b"8emulator13mbarrier_wait"],
    "tma_multicast": [b"8emulator16multicast_tensor"],
    "clusters": [b"8emulator12cluster_sync"],
    "wgmma": [b"8emulator5wgmma"],
}

ENTRY = """
extern "C" __attribute__((visibility("default")))
const char* launch(const void* bytes, int size, const int* grid, int cluster, int threads, int shared) {
  if (size != sizeof(Operation::Params)) return "the arguments do not have the size of Params";
  if (threads > Operation::THREADS) return "more threads than the launch bounds allow";
  static Operation::Params params;
  memcpy(&params, bytes, size);
  return emulator::run_grid([] { KERNEL_NAME(params); }, grid, cluster, threads, shared);
}
"""
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-fwrapv"]
# Linking the standard libraries would double a kernel's time, so the machine brings them for all.
MACHINE_FLAGS = ["-O2", "-Wl,--no-as-needed"]
KERNEL_FLAGS = ["-Og", "-nostdlib", "-fvisibility=hidden", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]

_libc = ctypes.CDLL(None)
_running = threading.Lock()


@cache
def _shim_texts():
    return [path.read_text() for path in sorted(FOLDER.rglob("*")) if path.suffix in (".cuh", ".h", ".cpp")]


@cache
def _shim_key():
    return disk.key_of(*_shim_texts())


def _macros(kernel, has):
    """Only those that the kernel tests, so that cards share a library where they can."""
    headers = [text for name, text in included_headers(kernel.source).items() if not (FOLDER / name).exists()]
    text = "".join([kernel.source, *headers, *_shim_texts()])
    return [f"-D{name}={value}" for name, value in has.macros.items() if name in text]


def _check_instructions(kernel, library, gpu):
    code = Path(library._name).read_bytes()
    lacking = [name for name in NEEDED_FOR if not getattr(gpu.has, name) and any(s in code for s in NEEDED_FOR[name])]
    if lacking:
        raise CompileError(f"{kernel.operation} needs {', '.join(lacking)}, which sm_{gpu.architecture} lacks")


def _shared_library(source, key, flags, mode=ctypes.DEFAULT_MODE):
    path = disk.cache_folder() / "emulator" / f"{disk.key_of(key, _shim_key(), *FLAGS, *flags)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = os.path.join(scratch, path.name)
            command = ["g++", *FLAGS, *flags, f"-I{FOLDER}", f"-I{HEADER_FOLDER}", "-x", "c++", "-", "-o", draft]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            if result.returncode:
                raise CompileError(result.stderr[:6000])
            os.replace(draft, path)
    return ctypes.CDLL(str(path), mode)


@cache
def _load_machine():
    source = '#include "scheduler.cpp"\n#include "instructions.cpp"\n'
    return _shared_library(source, "machine", MACHINE_FLAGS, ctypes.RTLD_GLOBAL)


class GuardedMemory:
    def __init__(self, nbytes):
        if nbytes > MEMORY_BYTES:
            raise MemoryError(f"the emulated card cannot hold {nbytes} bytes")
        usable = round_up(nbytes, mmap.PAGESIZE)
        self.pages = mmap.mmap(-1, usable + mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        ctypes.memset(start, 0xFF, usable)  # NaN in every float type
        _libc.mprotect(ctypes.c_void_p(start + usable), mmap.PAGESIZE, 0)
        self.ptr = start + usable - round_up(nbytes, 16)


def _check_tensor_map(spec, address):
    """The limits that the driver documents for cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col."""
    row_bytes = spec.box[0] * spec.dtype.itemsize
    assert address % 16 == 0 and all(stride % 16 == 0 and stride < 1 << 40 for stride in spec.byte_strides), spec
    assert len(spec.sizes) == len(spec.steps) == len(spec.byte_strides) + 1 <= 5, spec
    assert min(spec.sizes) >= 1 and all(1 <= step <= 8 for step in spec.steps), spec
    assert row_bytes % 16 == 0 and spec.box[0] <= 256 and (not spec.swizzle or row_bytes <= spec.swizzle), spec
    if spec.corners is None:
        assert len(spec.box) == len(spec.sizes) and all(1 <= size <= 256 for size in spec.box), spec
        return
    limit = {3: 1 << 15, 4: 1 << 7, 5: 1 << 4}[len(spec.sizes)]
    assert spec.box[1] <= 1024, spec
    for size, lower, upper in zip(spec.sizes[1:-1], *spec.corners, strict=True):
        assert -limit <= lower < limit and -limit <= upper < limit and size + upper > lower, spec


class EmulatedDevice(Device):
    def __init__(self, gpu):
        super().__init__()
        self.properties = gpu

    def allocate(self, nbytes):
        return GuardedMemory(nbytes)

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def synchronize(self):
        """Every launch has finished by the time that it returns."""

    def compiler(self):
        def build(kernel):
            entry = ENTRY.replace("KERNEL_NAME", kernel.name)
            flags = KERNEL_FLAGS + _macros(kernel, self.properties.has)
            library = _shared_library(kernel.source + entry, source_key(kernel) + entry, flags)
            _check_instructions(kernel, library, self.properties)
            function = library.launch
            function.restype = ctypes.c_char_p
            return function

        _load_machine()
        return contextlib.nullcontext(build)

    def load(self, kernel, compiled):
        return compiled

    def encode(self, tensor_map, address):
        """Lays out `emulator::Map`."""
        _check_tensor_map(tensor_map, address)

        def padded(values, count, filler=1):
            return (*values, *[filler] * (count - len(values)))

        lower, upper = tensor_map.corners or ((), ())
        return struct.pack(
            "Q4q5i5h5h3h3h4h",
            address,
            *padded(tensor_map.byte_strides, 4, 0),
            *padded(tensor_map.sizes, 5),
            *padded(tensor_map.box, 5),
            *padded(tensor_map.steps, 5),
            *padded(lower, 3, 0),
            *padded(upper, 3, 0),
            len(tensor_map.sizes),
            tensor_map.dtype.itemsize,
            tensor_map.swizzle,
            tensor_map.round_to_tf32,
        ).ljust(TENSOR_MAP.size, b"\0")

    def start(self, function, launch, params):
        grid = (*launch.grid, 1, 1)[:3]
        assert min(grid) >= 1 and grid[0] < 1 << 31 and max(grid[1:]) <= 65535, f"illegal grid {grid}"
        assert launch.shared_bytes <= self.properties.shared_bytes, f"{launch.shared_bytes} bytes of shared memory"
        assert 1 <= launch.threads <= 1024 and len(params) <= 32764
        assert launch.kernel.cluster <= 8 and grid[0] % launch.kernel.cluster == 0, f"grid {grid} splits a cluster"
        shape = ((ctypes.c_int * 3)(*grid), launch.kernel.cluster, launch.threads, launch.shared_bytes)
        with _running:
            fault = function(bytes(params), len(params), *shape)
        assert fault is None, f"{launch.kernel.operation}: {fault.decode()}"


@cache
def emulated_device(gpu=None):
    """By default Hopper, or what MINIDL_ACT_AS makes of it."""
    if gpu is None:
        return emulated_device(acting(HOPPER))
    if shutil.which("g++") is None:
        pytest.skip("running kernels on the CPU needs g++")
    return EmulatedDevice(gpu)
