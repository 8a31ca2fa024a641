"""One call of NVRTC. Run as a script, it serves such calls on its standard streams.

It imports the standard library alone, so that a process starts in a fraction of the time that one kernel takes.
"""

import ctypes
import marshal
import sys
from collections.abc import Sequence

# The path of NVRTC's library, the source, each header's text by its name, and the options.
Job = tuple[str, str, dict[str, str], tuple[str, ...]]
# The name of the error or an empty string, the cubin, and the log.
Answer = tuple[str, bytes, str]


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*[text.encode() for text in texts])


def run_job(job: Job) -> Answer:
    path, source, headers, options = job
    library, program = ctypes.CDLL(path), ctypes.c_void_p()
    library.nvrtcGetErrorString.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"NVRTC failed with {library.nvrtcGetErrorString(status).decode()}")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(library[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
        data = ctypes.create_string_buffer(size.value)
        check(library[f"nvrtcGet{what}"](program, data))
        return data.raw

    texts, names = _strings(list(headers.values())), _strings(list(headers))
    check(library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        status = library.nvrtcCompileProgram(program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        return (library.nvrtcGetErrorString(status).decode(), b"", log) if status else ("", fetch("CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        marshal.dump(run_job(marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
