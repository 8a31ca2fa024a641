"""Processes that run NVRTC side by side. Threads alone would queue for its parser, which takes one source at a time.

They are plain subprocesses, since a ProcessPoolExecutor would fork a CUDA context or run the user's script again.
"""

import marshal
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

from minidl_cupy.device import nvrtc
from minidl_cupy.device.nvrtc import Answer, Job, run_job

AT_HOME = 3  # so few compiles wait less for each other than for a process to start


def nvrtc_libraries() -> list[str]:
    """This process's NVRTC, after the library of built-ins that some of its wheels cannot find by themselves."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    return [*map(str, path.parent.glob("libnvrtc-builtins.so.*")), str(path)]


class _Worker(subprocess.Popen[bytes]):
    def __init__(self) -> None:
        if not sys.executable or hasattr(sys, "frozen"):
            raise OSError("this program has no Python interpreter to start")
        self.preamble = marshal.dumps(([str(folder) for folder in sys.path], nvrtc_libraries()))
        # In a session of its own, Ctrl-C does not reach it. It ends with its input, and so with this process.
        command, pipe = [sys.executable, "-I", "-S", nvrtc.__file__], subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)

    def run(self, job: Job) -> Answer:
        assert self.stdin and self.stdout and self.stderr
        try:
            self.stdin.write(self.preamble + marshal.dumps(job))
            self.stdin.flush()
            self.preamble, (cubin, log) = b"", marshal.load(self.stdout)
        except (OSError, EOFError, ValueError, TypeError):
            with suppress(subprocess.TimeoutExpired):
                self.wait(1)
            self.kill()
            last_line = self.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(last_line or f"a process ended with status {self.wait()}") from None
        return cubin, log


class Workers:
    """Many threads may call `run`. A few compile in this process, so a small batch starts no other."""

    def __init__(self) -> None:
        self.at_home = threading.Semaphore(AT_HOME)
        self.started: list[_Worker] = []
        self.idle: list[_Worker] = []
        self.failure: OSError | None = None

    def run(self, job: Job) -> Answer:
        if self.at_home.acquire(blocking=False):
            try:
                return run_job(job)
            finally:
                self.at_home.release()
        try:
            return run_job(job) if self.failure else self._run_elsewhere(job)
        except OSError as error:
            self.failure = self.failure or error
            return run_job(job)

    def _run_elsewhere(self, job: Job) -> Answer:
        try:
            worker = self.idle.pop()
        except IndexError:
            self.started.append(worker := _Worker())
        answer = worker.run(job)
        self.idle.append(worker)
        return answer

    def close(self) -> None:
        """Ends the processes, and warns if one failed. No call of `run` may be under way."""
        for worker in self.started:
            worker.kill()  # all first, so that they wind down together
        for worker in self.started:
            with suppress(OSError), worker:
                pass
        if self.failure:
            message = f"NVRTC's worker processes failed ({self.failure}), so slower threads compiled the kernels"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
