"""Events in Chrome's trace format, which Perfetto opens."""

import gzip
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from minidl.profiler.events import DeviceType, FunctionEvent

_CARD = 1 << 22  # a process id that no host process has


def _records(events: Sequence[FunctionEvent]) -> Iterator[dict[str, Any]]:
    tracks: dict[tuple[int, int], None] = {}
    for event in events:
        on_card = event.device_type is DeviceType.CUDA
        process, track = (_CARD, _CARD + 1 + event.thread) if on_card else (os.getpid(), event.thread)
        tracks[process, track] = None
        details: dict[str, Any] = {"Input Dims": event.input_shapes} if event.input_shapes else {}
        if on_card and event.cpu_parent:
            details["Launched by"] = event.cpu_parent.name
        # In whole eighths of a microsecond, which add up exactly: a viewer drops a slice that overlaps its neighbour.
        start, end = (round(time * 8) / 8 for time in event.time_range)
        place = {"pid": process, "tid": track, "ts": start, "dur": end - start}
        yield {"ph": "X", "cat": event.category, "name": event.name, **place, "args": details}
    for process in {process for process, _ in tracks}:
        name = "GPU" if process == _CARD else "CPU"
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    for process, track in tracks:
        name = f"stream {track - _CARD - 1}" if process == _CARD else f"thread {track}"
        yield {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": name}}


def write_trace(path: str | os.PathLike[str], events: Sequence[FunctionEvent], metadata: dict[str, Any]) -> None:
    trace = {"traceEvents": list(_records(events)), "displayTimeUnit": "ms", "metadata": metadata}
    # Perfetto refuses a lone surrogate, and takes a string's last `\\` for an escape of its closing quote.
    data = json.dumps(trace, ensure_ascii=False).replace(r"\\", r"\u005c").encode(errors="replace")
    Path(path).write_bytes(gzip.compress(data) if os.fspath(path).endswith(".gz") else data)
