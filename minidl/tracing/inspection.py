"""Shows what a compiled function became, and where its time goes."""

from __future__ import annotations

import dataclasses
import time
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core.backend import Backend, Buffer, Interpreter
from minidl.core.capabilities import Inspectable, KernelTime
from minidl.core.primitives import Primitive
from minidl.tensor.declaration import Tensor
from minidl.tracing.compiled import Compiled
from minidl.tracing.programs import format_program

if TYPE_CHECKING:
    from minidl.tracing.recorded.fusing import Fused
    from minidl.tracing.tiers import Tiers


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

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


def _tiers(name: str, compiled: Any) -> Tiers:
    inner = compiled.__func__ if isinstance(compiled, MethodType) else compiled
    for attribute in ("_compiled", "_compiled_call"):  # of a compiled module, and of one that was compiled in place
        inner = inner if isinstance(inner, Compiled) else getattr(inner, attribute, None) or inner
    if not isinstance(inner, Compiled):
        raise TypeError(f"{name}: takes what minidl.compile returned, got {type(compiled).__name__}")
    if inner.tiers.key is None:
        raise RuntimeError(f"{name}: {inner.tiers.name} has no program yet; call it first")
    return inner.tiers


def programs_of(name: str, compiled: Any) -> list[Fused | None]:
    """Those of the latest call, with None for a stretch that ran piecewise."""
    tiers = _tiers(name, compiled)
    return tiers.ran if tiers.replay is None else list(filter(None, [tiers.replay.fused]))


def _described(fused: Fused | None) -> str:
    if fused is None:
        return "operations that ran one by one"
    executable = fused.executable
    return executable.describe() if isinstance(executable, Inspectable) else format_program(fused.program)


def describe(compiled: Any) -> str:
    """The programs of the latest call: the backend's fused kernels, or the primitives if it doesn't fuse."""
    return "\n\n".join(map(_described, programs_of("describe", compiled)))


def explain(compiled: Any) -> str:
    """Whether the latest call was replayed and, if its Python ran, why, with the line."""
    tiers = _tiers("explain", compiled)
    if tiers.why is None:
        return f"{tiers.name} was replayed, with no Python"
    if tiers.replay is not None:
        return f"{tiers.name} ran its Python, and a call like it can be replayed. This one was not, because {tiers.why}"
    count = len(tiers.ran)
    return (
        f"{tiers.name} ran its Python, and {count} program{'s' * (count != 1)}. It is not replayed, because {tiers.why}"
    )


def _sample_inputs(fused: Fused, arguments: list[Tensor]) -> list[Buffer]:
    """The tensors that it was made for. Arguments stand in for those that move, and else zeros."""
    buffers, unused = [], list(arguments)
    for value, reference in zip(fused.program.inputs, fused.first_inputs, strict=False):
        storage = reference() if value in fused.program.resident else None
        like = next((at for at, item in enumerate(unused) if item._spec == value.spec), None)
        if storage is not None:
            buffers.append(storage.buffer)
        elif like is not None:
            buffers.append(unused.pop(like)._buffer())
        else:
            buffers.append(fused.backend.from_host(np.zeros(value.spec.shape, value.spec.dtype.numpy)))
    return [*buffers, *fused.own_buffers(fused.numbers)]


def _times(fused: Fused, buffers: list[Buffer]) -> list[KernelTime]:
    if isinstance(fused.executable, Inspectable):
        return fused.executable.profile(*buffers)
    stopwatch: Any = _Stopwatch(fused.backend)
    Interpreter(stopwatch, dataclasses.replace(fused.program, writes=()))(*buffers)
    return stopwatch.times


def profile(compiled: Any, *args: Any, **kwargs: Any) -> TimeTable:
    """Times each kernel of the latest call's programs, on arguments like that call's. No tensor is changed."""
    tiers = _tiers("profile", compiled)
    if isinstance(compiled, MethodType):
        args = (compiled.__self__, *args)
    elif getattr(compiled, "_compiled_call", None):
        args = (compiled, *args)
    key, arguments = tiers.key_of(args, kwargs)
    if key[:2] != tiers.key[:2]:
        raise ValueError(f"profile: the arguments must be like those of the latest call of {tiers.name}")
    table = TimeTable()
    for fused in filter(None, programs_of("profile", compiled)):
        table += _times(fused, _sample_inputs(fused, arguments.tensors))
    return table


def trace_count(compiled: Any) -> int:
    """How many programs have been made for it."""
    return _tiers("trace_count", compiled).programs.built
