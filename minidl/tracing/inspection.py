"""Shows what a compiled function became, and where its time goes."""

import dataclasses
import time
from types import MethodType
from typing import Any

from minidl.core.backend import Backend, Buffer, Interpreter
from minidl.core.capabilities import Inspectable, KernelTime
from minidl.core.primitives import Primitive
from minidl.tracing.compiled import Compiled
from minidl.tracing.programs import format_program
from minidl.tracing.recording import Recording


class TimeTable(list[KernelTime]):
    """Kernels in launch order. It prints slowest first."""

    def __str__(self) -> str:
        total = sum(kernel.seconds for kernel in self)
        rows = [*sorted(self, key=lambda kernel: -kernel.seconds), KernelTime(f"all {len(self)} kernels", total)]
        lines = [f"{seconds * 1e6:12.1f} {seconds / (total or 1):7.1%}  {name}" for name, seconds in rows]
        return "\n".join([f"{'microseconds':>12} {'share':>7}  kernel", *lines])


class _Stopwatch:
    """Stands in for a backend under the interpreter."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.times = backend, TimeTable()

    def run(self, primitive: Primitive, *operands: Buffer) -> tuple[Buffer, ...]:
        self.backend.synchronize()
        start = time.perf_counter()
        results = self.backend.run(primitive, *operands)
        self.backend.synchronize()
        self.times.append(KernelTime(primitive.name, time.perf_counter() - start))
        return results


def _unwrap(name: str, compiled: Any) -> tuple[Compiled, Recording]:
    inner = compiled.__func__ if isinstance(compiled, MethodType) else getattr(compiled, "_compiled", compiled)
    if not isinstance(inner, Compiled):
        raise TypeError(f"{name}: takes what minidl.compile returned, got {type(compiled).__name__}")
    if inner.cache.latest is None:
        raise RuntimeError(f"{name}: {inner.cache.name} has no program yet; call it first")
    return inner, inner.cache.latest


def describe(compiled: Any) -> str:
    """The program of the latest call: the backend's fused kernels, or the primitives if it doesn't fuse."""
    runner = _unwrap("describe", compiled)[1].runner
    executable = runner.executable
    return executable.describe() if isinstance(executable, Inspectable) else format_program(runner.program)


def profile(compiled: Any, *args: Any, **kwargs: Any) -> TimeTable:
    """Times each kernel of the latest call's program, on arguments like that call's. No tensor is changed."""
    inner, recording = _unwrap("profile", compiled)
    if isinstance(compiled, MethodType):
        args = (compiled.__self__, *args)
    runner = recording.runner
    structure, tensors = inner.split(args, kwargs)
    if structure != inner.latest_structure:
        raise ValueError(f"profile: the arguments must be like those of the latest call of {inner.cache.name}")
    runner.refresh()
    buffers = runner.buffers(runner.inputs(tensors))
    if isinstance(runner.executable, Inspectable):
        return TimeTable(runner.executable.profile(*buffers))
    stopwatch: Any = _Stopwatch(runner.backend)
    Interpreter(stopwatch, dataclasses.replace(runner.program, writes=()))(*buffers)
    return stopwatch.times


def trace_count(compiled: Any) -> int:
    """How many times it has been traced."""
    return _unwrap("trace_count", compiled)[0].cache.trace_count
