"""Processes that run NVRTC side by side. Threads alone would queue for its parser, which takes one source at a time.

They are plain subprocesses, since multiprocessing would either fork a CUDA context or run the user's script again.
"""

import contextlib
import marshal
import queue
import subprocess
import sys
import threading

from minidl_cupy.device import nvrtc
from minidl_cupy.device.nvrtc import Answer, Job, run_job


class _Worker:
    def __init__(self) -> None:
        # In a session of its own, Ctrl-C does not reach it. It ends with its input, and so with this process.
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", nvrtc.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def run(self, job: Job) -> Answer:
        assert self.process.stdin and self.process.stdout
        marshal.dump(job, self.process.stdin)
        self.process.stdin.flush()
        error, cubin, log = marshal.load(self.process.stdout)
        return error, cubin, log

    def end(self) -> None:
        with contextlib.suppress(OSError), self.process:
            self.process.kill()


class Workers:
    """Many threads may call `run`. One at a time compiles in this process, so a lone kernel starts no other."""

    def __init__(self) -> None:
        self.here = threading.Lock()
        self.idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self.usable = bool(sys.executable) and not hasattr(sys, "frozen")  # or the executable is no interpreter

    def run(self, job: Job) -> Answer:
        if self.here.acquire(blocking=False):
            try:
                return run_job(job)
            finally:
                self.here.release()
        # Workers only save time. Whatever stops one, this process has the last word.
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
            if self.usable and not (answer := self._run_elsewhere(job))[0]:
                return answer
        self.usable = False
        return run_job(job)

    def _run_elsewhere(self, job: Job) -> Answer:
        try:
            worker = self.idle.get_nowait()
        except queue.Empty:
            worker = _Worker()
        try:
            answer = worker.run(job)
        except BaseException:
            worker.end()
            raise
        self.idle.put(worker)
        return answer

    def close(self) -> None:
        """Ends the processes. No call of `run` may be under way."""
        workers = [self.idle.get() for _ in range(self.idle.qsize())]
        for worker in workers:
            worker.process.kill()  # all first, so that they wind down together
        for worker in workers:
            worker.end()
