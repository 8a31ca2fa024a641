"""CUDA source to machine code, with NVRTC. It needs no GPU."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from typing import NamedTuple

from minidl_cupy.device import cache as disk
from minidl_cupy.device.capabilities import capabilities_of
from minidl_cupy.device.headers import included_headers
from minidl_cupy.device.kernel import Kernel
from minidl_cupy.device.nvrtc import Answer, Job, checked, run_job
from minidl_cupy.device.workers import Workers

OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")

# ptxas adds a wait or a fence where accumulators are touched in flight, and the wait may cover too little.
_UNSAFE_WGMMA = re.compile(r".*C751[79].*")


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report of registers and spills


def source_key(kernel: Kernel) -> str:
    """Changes with the kernel's source and the headers that it includes, and with nothing else."""
    return disk.key_of(kernel.source, *included_headers(kernel.source).values())


@cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return checked(nvrtc.nvrtcVersion())


def target_options(architecture: int, host: int | None = None) -> tuple[str, ...]:
    """The instructions of `architecture`, as machine code for the card `host` if that one acts as it."""
    has = capabilities_of(architecture)
    macros = (f"-D{name}={value}" for name, value in has.macros.items())
    return f"-arch=sm_{host or architecture}{'a' * has.tma}", *macros


def run_nvrtc(
    kernel: Kernel, architecture: int, run: Callable[[Job], Answer] = run_job, host: int | None = None
) -> Compiled:
    uncached = ("--no-cache",) if nvrtc_version() >= (12, 9) else ()  # a hit in NVRTC's own cache has no log
    options = (*target_options(architecture, host), *OPTIONS, *uncached)
    cubin, log = run((kernel.source, included_headers(kernel.source), options))
    if cubin is None:
        raise CompileError(f"{kernel.operation} did not compile for sm_{architecture}:\n{log}")
    if note := _UNSAFE_WGMMA.search(log):
        raise CompileError(
            f"{kernel.operation} would give wrong values as NVRTC {'.'.join(map(str, nvrtc_version()))} compiles it, "
            f"so it is refused; please report this:\n{note[0]}"
        )
    return Compiled(cubin, log)


def compile_kernel(
    kernel: Kernel, architecture: int, run: Callable[[Job], Answer] = run_job, host: int | None = None
) -> Compiled:
    """The kernel's machine code, from the disk cache if it is there."""
    key = disk.key_of(source_key(kernel), str(nvrtc_version()), *target_options(architecture, host), *OPTIONS)
    stored = disk.read("kernels", key)
    if stored is not None:
        log, _, cubin = stored.partition(b"\0")
        return Compiled(cubin, log.decode())
    compiled = run_nvrtc(kernel, architecture, run, host)
    disk.write("kernels", key, compiled.log.encode() + b"\0" + compiled.cubin)
    return compiled


@contextmanager
def parallel_compiler(architecture: int, host: int | None = None) -> Iterator[Callable[[Kernel], Compiled]]:
    """`compile_kernel` for many threads at once. The processes that serve it end with the block."""
    with closing(Workers()) as workers:
        yield partial(compile_kernel, architecture=architecture, run=workers.run, host=host)
