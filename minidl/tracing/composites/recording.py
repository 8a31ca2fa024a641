"""One trace of a composite: its program, what must stay true of the tensors that it closes over, and its history."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter, truth
from typing import Any

from minidl.autograd.tape import Leaf, Saved
from minidl.core.program import Value
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage
from minidl.tracing.backward import Differentiation, RunTraced
from minidl.tracing.composites.runner import Argument, Runner
from minidl.tracing.composites.tracer import CompositeTracer, Untraceable
from minidl.tracing.template import Template
from minidl.tracing.tracer import Guard
from minidl.tracing.trees import builder, flatten, strided_tensors

_edge, _generation = attrgetter("_edge"), attrgetter("generation")


def _state(tensors: list[Tensor], storages: list[Storage]) -> list[Any]:
    return [bytes(map(truth, map(_edge, tensors))), sum(map(_generation, storages))]


class Recording:
    last_used = 0

    def __init__(self, label: str, tracer: CompositeTracer, result: Any, run_traced: RunTraced, atomic: bool) -> None:
        self.label = label
        outputs: list[Tensor] = []
        structure = flatten(result, outputs)
        self._build, self._strided = builder(structure), strided_tensors(structure)
        self._written_back: list[tuple[int, int]] = []  # an argument, and the output that it is to hold
        arguments = []
        for at, held in enumerate(tracer.placeholders):
            final = None if held.storage.value is held.value else held.storage.value
            if final is not None and not held.tensor.is_leaf and held.tensor._edge is not held.edge:
                self._written_back.append((at, len(outputs)))  # autograd must see this write
                outputs.append(held.tensor)
                final = None
            arguments.append(Argument(at, held.value, final, held.storage.version > 0))
        values = [tracer.read(output) for output in outputs]
        self._differentiation: Differentiation | None = None
        if any(output.requires_grad for output in outputs):
            at_hand = {*values, *tracer.captured.values(), *(held.value for held in tracer.placeholders)}
            template = Template(tracer, tracer.is_outside, outputs, at_hand)
            if template.outside:
                self._locate(tracer, template, outputs, values)
                self._differentiation = Differentiation(f"{label}Backward", template, run_traced)
        self.guards: list[Guard] = tracer.guards
        self.watched = tracer.watched
        if tensors := list(tracer.used.values()):
            state: Callable[[], Any] = partial(_state, tensors, [tensor._storage for tensor in tensors])
            self.guards.append((state, state()))
        self.runner = Runner(tracer, arguments, values, atomic=atomic)

    def _locate(self, tracer: CompositeTracer, template: Template, outputs: list[Tensor], values: list[Value]) -> None:
        """Finds the edges of a run's node and the tensors that it keeps. Those that only it needs join `values`."""
        positions = {held.edge: at for at, held in enumerate(tracer.placeholders)}
        self._edges: list[Any] = [positions.get(edge, edge) for edge in template.outside]
        if not all(isinstance(edge, int) or isinstance(edge[0], Leaf) for edge in self._edges):
            raise Untraceable  # it closes over a tensor with a history, which one backward pass frees
        strict = {saved.storage for _, saved in template.saved}
        inputs: dict[Value, tuple[int | Tensor, bool]] = {}
        for at, held in enumerate(tracer.placeholders):
            inputs[held.value] = at, held.storage in strict and held.storage.value is held.value
        for storage, value in tracer.captured.items():
            inputs[value] = storage.tensor(), storage in strict and storage not in tracer.written
        made = {value: (at, outputs[at]._storage in strict) for at, value in enumerate(values) if value not in inputs}
        template.kept.sort(key=lambda value: (value not in inputs, value not in made))
        self._kept_inputs = [inputs[value] for value in template.kept if value in inputs]
        self._kept_outputs = [made[value] for value in template.kept if value in made]
        for value in template.kept[len(self._kept_inputs) + len(self._kept_outputs) :]:
            self._kept_outputs.append((len(values), True))
            values.append(value)

    def __call__(self, tensors: list[Tensor], inputs: list[Tensor]) -> Any:
        """`inputs` are those of `tensors` that the program takes."""
        if self._differentiation is None:
            outputs = self.runner(inputs)
        else:
            edges = [tensors[edge]._history() if type(edge) is int else edge for edge in self._edges]
            saved = [Saved(tensors[at] if isinstance(at, int) else at, strict) for at, strict in self._kept_inputs]
            outputs = self.runner(inputs)
            for at, strict in self._kept_outputs:
                saved.append(Saved(outputs[at], strict))
            self._differentiation.record(edges, saved, outputs)
        for argument, output in self._written_back:
            tensors[argument]._assign(outputs[output])
        for at, strides in self._strided:
            outputs[at]._storage.strides = strides
        return self._build(outputs)
