"""One call of NVRTC. Run as a script, it serves such calls on its standard streams.

It imports nothing of minidl, so that a process starts in a fraction of the time that one kernel takes.
"""

import ctypes
import marshal
import sys
from collections.abc import Iterable
from typing import Any

Job = tuple[str, dict[str, str], tuple[str, ...]]  # the source, each header's text by its name, and the options
Answer = tuple[bytes | None, str]  # the cubin, unless the source has an error, and the log


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) that a call through cuda.bindings returns."""
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def _encoded(texts: Iterable[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def run_job(job: Job) -> Answer:
    from cuda.bindings import nvrtc

    source, headers, options = job
    included = len(headers), _encoded(headers.values()), _encoded(headers)
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", *included))

    def fetch(size: Any, contents: Any) -> bytes:
        data = bytearray(checked(size(program)))
        checked(contents(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), _encoded(options))
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            return None, log
        if int(status):
            raise RuntimeError(f"NVRTC failed with {status.name}: {' '.join(log.split())}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


if __name__ == "__main__":
    sys.path[:], libraries = marshal.load(sys.stdin.buffer)
    for library in libraries:  # cuda.bindings takes an NVRTC that is loaded already
        ctypes.CDLL(library)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        marshal.dump(run_job(marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
