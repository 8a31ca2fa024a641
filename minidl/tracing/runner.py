"""Runs a traced program on real tensors, and keeps their storages' books."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from minidl.autograd.modes import no_grad
from minidl.core.backend import Backend, Buffer, Executable
from minidl.core.dtypes import DType
from minidl.core.primitives import Pointwise
from minidl.core.program import Program, Value, Write, make_node
from minidl.core.registry import current_backend
from minidl.core.spec import Spec
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage, new_tensors
from minidl.tracing.programs import live_nodes
from minidl.tracing.tracer import HostScalar, Source, Tracer

_buffer, _sharers, _storage = attrgetter("buffer"), attrgetter("sharers"), attrgetter("_storage")


class Varying(NamedTuple):
    """An input that differs by call. `final` is its value at the end, if the program writes it."""

    source: Source
    value: Value
    final: Value | None = None
    counts_version: bool = False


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
    def __init__(self, tracer: Tracer, varying: list[Varying], outputs: Sequence[Value], *, replayed: bool) -> None:
        self.backend = tracer.backend or current_backend()
        written = dict(tracer.written)
        for original, copy in tracer.low_copies.items():
            if original in written:
                (written[copy],) = tracer.run(Pointwise("cast", copy.spec.dtype), written[original])
        writes = [Write(item.value, item.final) for item in varying if item.final is not None]
        writes += [Write(tracer.captured[storage], value) for storage, value in written.items()]
        results = [*outputs, *(write.source for write in writes)]
        nodes = live_nodes(tracer.nodes, results)
        used = {*results, *(write.target for write in writes)}.union(*(node.operands for node in nodes))
        varying = [item for item in varying if item.value in used]
        resident = {storage: value for storage, value in tracer.captured.items() if value in used}
        inputs = (*(item.value for item in varying), *resident.values())
        self.program = Program(inputs, nodes, tuple(outputs), tuple(writes), frozenset(resident.values()), replayed)
        self._sources = [item.source for item in varying]
        arguments = [held.value for held in tracer.placeholders[: tracer.argument_count]]
        self.takes_arguments = [item.value for item in varying] == arguments  # they are its inputs, just as they come
        self._specs = [value.spec for value in outputs]
        self._written_at = [(at, item.counts_version) for at, item in enumerate(varying) if item.final is not None]
        self._resident, self._written, self._counters = list(resident), list(written), list(tracer.counters)
        self._resident_set, self._written_set = frozenset(resident), frozenset(written)
        self._scalars = [storage for storage in resident if isinstance(storage, HostScalar)]
        self._low_copies = list(tracer.low_copies.items())
        self.writes, self.goes_stale = bool(writes), bool(self._scalars or self._low_copies)
        for storage in resident:
            storage.pinned = True
        self.executable = self.backend.compile(self.program)

    def inputs(self, tensors: list[Tensor]) -> list[Tensor]:
        return [source(tensors) for source in self._sources]

    def aliased(self, inputs: list[Tensor]) -> bool:
        """Whether a write would reach another input, which the program takes to be separate."""
        storages = set(map(_storage, inputs))
        if not self._written_set.isdisjoint(storages):
            return True
        if not self._written_at or (len(storages) == len(inputs) and self._resident_set.isdisjoint(storages)):
            return False
        seen = set(self._resident_set)
        repeated: set[Storage] = set()
        for storage in map(_storage, inputs):
            (repeated if storage in seen else seen).add(storage)
        return any(inputs[at]._storage in repeated for at, _ in self._written_at)

    def refresh(self) -> None:
        """Brings host scalars and 16-bit copies up to date."""
        for scalar in self._scalars:
            scalar.refresh()
        for original, copy in self._low_copies:
            if copy.copied_at != original.changes or original.shared:
                copy.convert_from(original)

    def buffers(self, inputs: list[Tensor]) -> list[Buffer]:
        given = [tensor._storage.buffer if tensor._view is None else tensor._buffer() for tensor in inputs]
        return [*given, *map(_buffer, self._resident)] if self._resident else given

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """Call `refresh` first."""
        results = self._run_with_writes(inputs) if self.writes else self.executable(*self.buffers(inputs))
        return new_tensors(self.backend, self._specs, results)

    def _run_with_writes(self, inputs: list[Tensor]) -> tuple[Buffer, ...]:
        operands, staged, weights = list(inputs), [], []
        for at, counts_version in self._written_at:
            tensor = inputs[at]
            if tensor._view is not None:  # a program writes whole buffers, so it gets a copy that is then put back
                operands[at] = tensor._copy_of_view(None, tensor._spec).tensor()
                staged.append((tensor.data, operands[at]))
            storage = operands[at]._storage
            if storage.sharers is not None:
                storage.make_private()
            if storage.low_copy is not None:
                weights.append(storage)
            storage.changes += 1
            tensor._counter.version += counts_version
        if any(map(_sharers, self._written)):
            for storage in self._written:
                storage.make_private()
        for storage in self._written:
            storage.changes += 1
        for counter in self._counters:
            counter.version += 1
        results = self.executable(*self.buffers(operands))
        for original, copy in self._low_copies:
            copy.copied_at = original.changes
        if len(weights) > 1:
            _renew_low_copies(self.backend, weights)
        if staged:
            with no_grad():
                for tensor, copied in staged:
                    tensor._assign(copied)
        return results
