"""CUDA source to machine code, with NVRTC. It needs no GPU."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from minidl.core.launch import find_launch
from minidl_cupy.runtime import cache as disk
from minidl_cupy.runtime.kernel import Kernel

HEADER_FOLDER = Path(__file__).parent.parent / "cuda"
OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
PROGRESS_AFTER_SECONDS = 2

_INCLUDE = re.compile(r"^#include <(.+\.cuh)>", re.MULTILINE)

Built = TypeVar("Built")


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report of registers and spills


@cache
def read_header(name: str) -> str:
    return (HEADER_FOLDER / name).read_text(encoding="utf-8")


def included_headers(source: str) -> dict[str, str]:
    """The text of every header that `source` includes, directly or not."""
    found: dict[str, str] = {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = read_header(name)
            pending += _INCLUDE.findall(found[name])
    return found


def source_key(kernel: Kernel) -> str:
    """Changes with the kernel's source and the headers that it includes, and with nothing else."""
    return disk.key_of(kernel.source, *included_headers(kernel.source).values())


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) that a call through cuda.bindings returns."""
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return checked(nvrtc.nvrtcVersion())


def target_name(architecture: int) -> str:
    return "sm_90a" if architecture == 90 else f"sm_{architecture}"


def run_nvrtc(kernel: Kernel, architecture: int) -> Compiled:
    from cuda.bindings import nvrtc

    headers, target = included_headers(kernel.source), target_name(architecture)
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    options = [option.encode() for option in (f"-arch={target}", *OPTIONS)]
    program = checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if int(status):
            raise CompileError(f"{kernel.operation} did not compile for {target} ({status.name}):\n{log}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_kernel(kernel: Kernel, architecture: int) -> Compiled:
    """The kernel's machine code, from the disk cache if it is there."""
    key = disk.key_of(source_key(kernel), str(architecture), str(nvrtc_version()), *OPTIONS)
    stored = disk.read("kernels", key)
    if stored is not None:
        log, _, cubin = stored.partition(b"\0")
        return Compiled(cubin, log.decode())
    compiled = run_nvrtc(kernel, architecture)
    disk.write("kernels", key, compiled.log.encode() + b"\0" + compiled.cubin)
    return compiled


def build_in_parallel(build: Callable[[Kernel], Built], kernels: Sequence[Kernel]) -> list[Built]:
    """Builds on every core, and shows progress on a terminal once it takes long."""
    if len(kernels) <= 1:
        return [build(kernel) for kernel in kernels]
    from tqdm import tqdm

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        results = pool.map(build, kernels)
        label, quiet = "Compiling kernels", True if find_launch().rank else None  # None asks the terminal
        return list(tqdm(results, label, len(kernels), leave=False, delay=PROGRESS_AFTER_SECONDS, disable=quiet))
    finally:
        pool.shutdown(cancel_futures=True)
