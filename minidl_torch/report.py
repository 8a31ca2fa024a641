"""What stayed in PyTorch, and why."""

import re
import threading
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Node

_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Fallback(NamedTuple):
    """An operator that PyTorch runs, inside a graph that minidl compiled."""

    operator: str  # such as "aten._fft_r2c.default"
    reason: str
    graph: str  # "forward" or "backward"
    source: str  # the file and line that called it, or "" if PyTorch doesn't say
    calls: int = 1  # in the graphs, however often those have run

    def __str__(self) -> str:
        times, source = f" x{self.calls}" * (self.calls > 1), f" at {self.source}" * bool(self.source)
        return f"{self.operator}{times} in {self.graph}{source}: {self.reason}"


_noted: Counter[Fallback] = Counter()
_noting = threading.Lock()


def describe(node: Node, reason: str, graph: str) -> Fallback:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    name = node.target if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", node.target)
    return Fallback(str(name), reason, graph, ":".join(frames[-1]) if frames else "")


def counted(found: Iterable[Fallback]) -> list[Fallback]:
    return [fallback._replace(calls=calls) for fallback, calls in Counter(found).items()]


def note(found: Iterable[Fallback]) -> None:
    with _noting:
        _noted.update(found)


def forget() -> None:
    with _noting:
        _noted.clear()


def fallbacks() -> list[Fallback]:
    """The operators that stayed in PyTorch, in all that was compiled since the last `torch.compiler.reset()`."""
    with _noting:
        return counted(_noted.elements())
