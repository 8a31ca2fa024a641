"""Records tensor operations as a program, guards it, caches it and replays it."""

from minidl.tracing.compiled import compile
from minidl.tracing.errors import TraceError
from minidl.tracing.inspection import describe, profile, trace_count
from minidl.tracing.library import composite, guard, host_scalar, is_tracing, refuse_tracing, watch
from minidl.tracing.tracer import untraced

__all__ = [
    "TraceError",
    "compile",
    "composite",
    "describe",
    "guard",
    "host_scalar",
    "is_tracing",
    "profile",
    "refuse_tracing",
    "trace_count",
    "untraced",
    "watch",
]
