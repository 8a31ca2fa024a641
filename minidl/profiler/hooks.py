"""Wraps the few methods that all work passes through, only while a profiler runs, so it costs nothing otherwise."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from minidl.core.backend import Backend
from minidl.profiler.labels import observed
from minidl.tensor.gradients import Differentiable
from minidl.tracing.composites.recording import Recording
from minidl.tracing.tiers import Tiers
from minidl.utils.data.dataloader import DataLoader, _Pass


@contextmanager
def observing(backends: Iterable[Backend], record_shapes: bool) -> Iterator[None]:
    def shapes(operands: Iterable[Any]) -> list[list[int]]:
        return [list(getattr(operand, "shape", ())) for operand in operands] if record_shapes else []

    def wrap(owner: Any, name: str, describe: Callable[..., Any]) -> None:
        own = vars(owner).get(name)
        setattr(owner, name, observed(getattr(owner, name), describe))
        stack.callback(lambda: delattr(owner, name) if own is None else setattr(owner, name, own))

    with ExitStack() as stack:
        for backend in backends:
            wrap(backend, "run", lambda primitive, *operands: (primitive.name, shapes(operands)))
        wrap(Recording, "__call__", lambda recording, tensors, _: (recording.label, shapes(tensors)))
        wrap(Tiers, "run", lambda tiers, _, args, __: (f"{tiers.name} (compiled)", shapes(args)))
        wrap(Differentiable, "backward", lambda *_: ("backward", []))
        wrap(_Pass, "__next__", lambda _: (DataLoader.__name__, []))
        yield
