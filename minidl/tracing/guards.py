"""What must still be true for a trace to stand for a new call."""

from operator import attrgetter, truth
from typing import Any

from minidl.tensor import Tensor
from minidl.tracing.tracer import GradUse, Tracer
from minidl.tracing.watching import MISSING, Snapshot, same

_edge, _generation = attrgetter("_edge"), attrgetter("generation")

Assignment = tuple[dict[Any, Any], Any, Any]  # a dict, a key, and what was there before the trace


def likeness(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value._spec, value._backend, value.requires_grad
    return type(value)


def _unchanged(now: Any, then: Any) -> bool:
    if same(now, then):
        return True
    if isinstance(then, tuple | list) and type(now) is type(then):
        return len(now) == len(then) and all(map(_unchanged, now, then))
    return type(now) is type(then) and not isinstance(now, Tensor) and now == then


class Guards:
    def __init__(self, tracer: Tracer, grads: list[GradUse], assignments: list[Assignment]) -> None:
        self._storages = list({*tracer.captured, *(tensor._storage for tensor, _ in tracer.used.values())})
        self._generations = sum(map(_generation, self._storages))
        self._tensors = [tensor for tensor, _ in tracer.used.values()]
        self._require_grad = [required for _, required in tracer.used.values()]
        self._grads = [(use.find, use.before is None) for use in grads if use.read]
        self._assigned = [(mapping, key, likeness(before)) for mapping, key, before in assignments]
        self._getters = tracer.guards
        self._snapshot = Snapshot(tracer.watcher) if tracer.whole_step else None
        self.trivial = not (self._storages or self._grads or self._getters or self._snapshot)

    def outdated(self) -> bool:
        """Whether they can never hold again."""
        return sum(map(_generation, self._storages)) != self._generations

    def failure(self, tensors: list[Tensor]) -> str | None:
        """Why they don't hold, or None if they do."""
        for getter, then in self._getters:
            now = getter()
            if now is not then and not _unchanged(now, then):
                return f"a setting changed from {then!r} to {now!r}"
        if self._snapshot is not None and (change := self._snapshot.change()):
            return change
        if self.outdated():
            return "a tensor's data was replaced, or its hooks changed"
        if list(map(truth, map(_edge, self._tensors))) != self._require_grad:
            return "requires_grad changed"
        for find, was_none in self._grads:
            if (find(tensors)._grad is None) is not was_none:
                return "a .grad was set or cleared"
        for mapping, key, before in self._assigned:
            if likeness(mapping.get(key, MISSING)) != before:
                return f"{key} changed"
        return None
