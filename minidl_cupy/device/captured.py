"""Scratch memory for calls that a user captures. Each graph has its own, for as long as the graph lives.

It comes from no pool: a pool's free memory may be a temporary that some other graph still writes at every replay.
"""

import ctypes
import threading
from typing import Any

import cupy
from cuda.bindings import driver

from minidl_cupy.device.nvrtc import checked

_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NO_DESTRUCTOR_SYNC = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
_MOVE = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
_SMALLEST_BYTES = 512

# The driver announces a graph's end from a thread of its own, where Python must not run. So what it calls is the C
# function that releases one of Python's raw locks.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value

_captures: dict[int, "Capture"] = {}  # by the driver's number
_spare: list[Any] = []  # kept for later captures, since freeing would wait for the whole card
_bookkeeping = threading.RLock()


class Capture:
    def __init__(self, graph: Any) -> None:
        self.memory: list[Any] = []
        self._workspaces: dict[int, Any] = {}  # by stream, since a graph's branches run side by side
        self._alive, self._ended = _new_lock(), False
        _acquire(self._alive, 0)
        owner = checked(driver.cuUserObjectCreate(self._alive, _RELEASE, 1, _NO_DESTRUCTOR_SYNC))
        checked(driver.cuGraphRetainUserObject(graph, owner, 1, _MOVE))

    def has_ended(self) -> bool:
        """Whether its graphs are destroyed, and their last launch is done."""
        self._ended = self._ended or bool(_acquire(self._alive, 0))
        return self._ended

    def allocate(self, nbytes: int) -> Any:
        with _bookkeeping:
            self.memory.append(_spare_or_new(max(nbytes, _SMALLEST_BYTES)))
            return cupy.cuda.MemoryPointer(self.memory[-1], 0)

    def workspace(self, nbytes: int) -> Any:
        """Calls on one stream take turns with it."""
        stream = cupy.cuda.get_current_stream().ptr
        if stream not in self._workspaces or self._workspaces[stream].mem.size < nbytes:
            self._workspaces[stream] = self.allocate(1 << (nbytes - 1).bit_length())
        return self._workspaces[stream]


def _spare_or_new(nbytes: int) -> Any:
    for number, capture in list(_captures.items()):
        if capture.has_ended():
            _spare.extend(_captures.pop(number).memory)
    card = cupy.cuda.runtime.getDevice()
    for at, memory in enumerate(_spare):
        if memory.device_id == card and nbytes <= memory.size <= 2 * nbytes:
            return _spare.pop(at)
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(_RELAXED))  # the stricter modes forbid allocating
    try:
        return cupy.cuda.Memory(nbytes)
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(mode))


def current_capture() -> Capture | None:
    stream = cupy.cuda.get_current_stream()
    if not stream.is_capturing():
        return None
    _, number, graph, *_ = checked(driver.cuStreamGetCaptureInfo(stream.ptr))
    with _bookkeeping:
        if int(number) not in _captures:
            _captures[int(number)] = Capture(graph)
        return _captures[int(number)]
