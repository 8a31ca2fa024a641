"""One call of NVRTC. Run as a script, it serves such calls on its standard streams.

It imports nothing of minidl, so that a process starts in a fraction of the time that one kernel takes. It opens the
library itself, since cuda.bindings takes any NVRTC that PyTorch has loaded, or else the newest, whatever the driver is.
"""

import ctypes
import marshal
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

Job = tuple[str, dict[str, str], tuple[str, ...]]  # the source, each header's text by its name, and the options
Answer = tuple[bytes | None, str]  # the cubin, unless the source has an error, and the log

_WHEELS = {13: "nvidia/cu13/lib/libnvrtc.so.13", 12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"}  # the newest first
_ERROR_IN_SOURCE = 6


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) that a call through cuda.bindings returns."""
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def _driver_major() -> int | None:
    from cuda.bindings import driver

    try:
        return checked(driver.cuDriverGetVersion()) // 1000
    except RuntimeError:  # kernels compile without one
        return None


@cache
def library_path() -> str:
    """The newest wheel's NVRTC whose code the driver can load, or else any. Raises RuntimeError if there is none."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    newest = _driver_major() or max(_WHEELS)
    paths = (Path(folder, name) for major, name in _WHEELS.items() if major <= newest for folder in sys.path)
    return next((str(path) for path in paths if path.exists()), None) or load_nvidia_dynamic_lib("nvrtc").abs_path


@cache
def _library(path: str) -> ctypes.CDLL:
    for built_ins in Path(path).parent.glob("libnvrtc-builtins.so.*"):  # some wheels cannot find theirs
        ctypes.CDLL(str(built_ins))
    library = ctypes.CDLL(path)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _check(nvrtc: ctypes.CDLL, status: int, log: str = "") -> None:
    if status:
        raise RuntimeError(f"NVRTC failed with {nvrtc.nvrtcGetErrorString(status).decode()}: {' '.join(log.split())}")


def _strings(texts: Collection[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@cache
def nvrtc_version() -> tuple[int, int]:
    nvrtc, major, minor = _library(library_path()), ctypes.c_int(), ctypes.c_int()
    _check(nvrtc, nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


def supported_architectures() -> list[int]:
    nvrtc, count = _library(library_path()), ctypes.c_int()
    _check(nvrtc, nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count)))
    _check(nvrtc, nvrtc.nvrtcGetSupportedArchs(architectures := (ctypes.c_int * count.value)()))
    return list(architectures)


def run_job(job: Job, path: str | None = None) -> Answer:
    (source, headers, options), nvrtc, program = job, _library(path or library_path()), ctypes.c_void_p()
    included = len(headers), _strings(headers.values()), _strings(headers)
    _check(nvrtc, nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", *included))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        _check(nvrtc, getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size)))
        _check(nvrtc, getattr(nvrtc, f"nvrtcGet{what}")(program, data := ctypes.create_string_buffer(size.value)))
        return data.raw

    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status == _ERROR_IN_SOURCE:
            return None, log
        _check(nvrtc, status, log)
        return fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        marshal.dump(run_job(marshal.load(sys.stdin.buffer), sys.argv[1]), sys.stdout.buffer)
        sys.stdout.buffer.flush()
