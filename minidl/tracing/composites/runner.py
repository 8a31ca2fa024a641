"""Runs a composite's program on real tensors, and keeps their storages' books."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from minidl.autograd.modes import modes, no_grad
from minidl.core.backend import Backend, Buffer, Executable
from minidl.core.dtypes import DType
from minidl.core.primitives import Pointwise
from minidl.core.program import Program, Value, Write, make_node
from minidl.core.registry import current_backend
from minidl.core.spec import Spec
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage, new_tensors
from minidl.tracing.composites.tracer import CompositeTracer
from minidl.tracing.programs import needed_nodes
from minidl.tracing.recorded.calls import Call
from minidl.tracing.tracer import at_once

_buffer, _storage = attrgetter("buffer"), attrgetter("_storage")


class Argument(NamedTuple):
    """`final` is its value at the end, if the program writes it."""

    position: int
    value: Value
    final: Value | None
    counts_version: bool


@lru_cache(maxsize=32)
def _conversion(backend: Backend, pairs: tuple[tuple[Spec, DType], ...]) -> Executable:
    nodes = tuple(make_node(Pointwise("cast", dtype), Value(spec)) for spec, dtype in pairs)
    writes = tuple(Write(Value(node.results[0].spec), node.results[0]) for node in nodes)
    originals: list[Any] = [node.operands[0] for node in nodes]
    return backend.compile(Program((*originals, *(write.target for write in writes)), nodes, (), writes))


def _renew_low_copies(backend: Backend, weights: list[Storage]) -> None:
    """After an eager optimizer step, converts all weights in one program, where each layer would launch its own."""
    copies: list[Any] = [weight.low_copy for weight in weights]
    for copy in copies:
        copy.make_private()
        copy.changes += 1
    pairs = tuple([(weight.spec, copy.spec.dtype) for weight, copy in zip(weights, copies, strict=True)])
    _conversion(backend, pairs)(*map(_buffer, weights), *map(_buffer, copies))
    for weight, copy in zip(weights, copies, strict=True):
        copy.copied_at = weight.changes


class Runner:
    def __init__(
        self, tracer: CompositeTracer, arguments: list[Argument], outputs: Sequence[Value], *, atomic: bool
    ) -> None:
        self.backend = tracer.backend or current_backend()
        writes = [Write(item.value, item.final) for item in arguments if item.final is not None]
        writes += [Write(tracer.captured[storage], value) for storage, value in tracer.written.items()]
        results = [*outputs, *(write.source for write in writes)]
        nodes = needed_nodes(tracer.nodes, results)
        used = {*results, *(write.target for write in writes)}.union(*(node.operands for node in nodes))
        taken = [item for item in arguments if item.value in used]
        resident = {storage: value for storage, value in tracer.captured.items() if value in used}
        inputs = (*(item.value for item in taken), *resident.values())
        self.program = Program(
            inputs, nodes, tuple(outputs), tuple(writes), frozenset(resident.values()), atomic=atomic
        )
        self.positions = None if len(taken) == len(arguments) else [item.position for item in taken]
        self._specs = [value.spec for value in outputs]
        self._written_at = [(at, item.counts_version) for at, item in enumerate(taken) if item.final is not None]
        self._resident, self._written, self._counters = list(resident), list(tracer.written), list(tracer.counters)
        self.writes = bool(writes)
        for storage in resident:
            storage.pinned = True
        self.executable = self.backend.compile(self.program)

    @cached_property
    def call(self) -> Call:
        return Call(self.program)

    def aliased(self, inputs: list[Tensor]) -> bool:
        """Whether a write would reach another input, which the program takes to be separate."""
        storages = set(map(_storage, inputs))
        if len(storages) == len(inputs) and storages.isdisjoint(self._resident):
            return False
        seen = set(self._resident)
        repeated: set[Storage] = set()
        for storage in map(_storage, inputs):
            (repeated if storage in seen else seen).add(storage)
        return not repeated.isdisjoint([*self._written, *(inputs[at]._storage for at, _ in self._written_at)])

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if modes.tracer is not None:
            return self._record(modes.tracer, inputs)
        results = self._run_with_writes(inputs) if self.writes else self.executable(*self._buffers(inputs))
        return new_tensors(self.backend, self._specs, results)

    def _buffers(self, inputs: list[Tensor]) -> list[Buffer]:
        given = [tensor._storage.buffer if tensor._view is None else tensor._buffer() for tensor in inputs]
        return [*given, *map(_buffer, self._resident)] if self._resident else given

    def _record(self, recorder: Any, inputs: list[Tensor]) -> list[Tensor]:
        operands = [*inputs, *map(Storage.tensor, self._resident)] if self._resident else inputs
        targets = [*[inputs[at] for at, _ in self._written_at], *map(Storage.tensor, self._written)]
        storages = recorder.call(self.call, self.backend, operands, targets)
        if storages is None:
            with at_once():
                return self(inputs)
        if targets:
            self._count_versions(inputs)
        return [storage.tensor() for storage in storages]

    def _count_versions(self, inputs: list[Tensor]) -> None:
        for at, counts_version in self._written_at:
            inputs[at]._counter.version += counts_version
        for counter in self._counters:
            counter.version += 1

    def _run_with_writes(self, inputs: list[Tensor]) -> tuple[Buffer, ...]:
        operands, staged, written = list(inputs), [], list(self._written)
        for at, _ in self._written_at:
            tensor = inputs[at]
            if tensor._view is not None:  # a program writes whole buffers, so it gets a copy that is then put back
                operands[at] = tensor._copy_of_view(None, tensor._spec).tensor()
                staged.append((tensor.data, operands[at]))
            written.append(operands[at]._storage)
        weights = []
        for storage in written:
            if storage.sharers is not None:
                storage.make_private()
            if storage.low_copy is not None:
                weights.append(storage)
            storage.changes += 1
        self._count_versions(inputs)
        results = self.executable(*self._buffers(operands))
        if len(weights) > 1:
            _renew_low_copies(self.backend, weights)
        if staged:
            with no_grad():
                for tensor, copied in staged:
                    tensor._assign(copied)
        return results
