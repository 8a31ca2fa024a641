"""Makes a traced program differentiable: each run records one node, which stands for the whole of its template.

The template's backward pass is itself traced, so it is fused too. For a second derivative it runs as it stands, which
records it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any

from minidl.autograd.modes import modes
from minidl.autograd.tape import Edge, Gradients, Leaf, Node, Saved
from minidl.core.program import Value
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage
from minidl.tracing.runner import Runner, Varying
from minidl.tracing.template import Template
from minidl.tracing.tracer import Source, Tracer

# Runs function(tensors) through a cache of traces, under a key.
RunTraced = Callable[[Any, Callable[[list[Tensor]], Any], list[Tensor]], Any]


def _whole(storage: Storage, tensors: list[Tensor]) -> Tensor:
    return storage.tensor()


class Differentiation:
    """Where a run of a program finds the edges of its node, and the tensors that the node keeps."""

    def __init__(self, label: str, template: Template, run_traced: RunTraced, tracer: Tracer) -> None:
        self.label, self.template, self.run_traced = label, template, run_traced
        arguments = {held.edge: at for at, held in enumerate(tracer.placeholders)}
        self._edges: list[Any] = [arguments.get(edge, edge) for edge in template.outside]  # a position, or an edge
        self.reusable = all(isinstance(edge, int) or isinstance(edge[0], Leaf) for edge in self._edges)

    def locate_kept(self, tracer: Tracer, varying: list[Varying], outputs: list[Tensor], values: list[Value]) -> None:
        """Appends to `values`, those of `outputs`, whatever else the program must give for backward."""
        template = self.template
        # What eager code would have saved must not change before backward. What only we chose to keep may.
        strict = template.saved_storages
        inputs: dict[Value, tuple[Source, bool]] = {item.value: (item.source, False) for item in varying}
        for held in tracer.placeholders:
            inputs[held.value] = held.source, held.storage in strict and held.storage.value is held.value
        for storage, value in tracer.captured.items():
            inputs[value] = partial(_whole, storage), storage in strict and storage not in tracer.written
        made = {value: (at, outputs[at]._storage in strict) for at, value in enumerate(values) if value not in inputs}
        template.kept.sort(key=lambda value: (value not in inputs, value not in made))
        self._kept_inputs = [inputs[value] for value in template.kept if value in inputs]
        self._kept_outputs = [made[value] for value in template.kept if value in made]
        for value in template.kept[len(self._kept_inputs) + len(self._kept_outputs) :]:
            self._kept_outputs.append((len(values), True))
            values.append(value)
        template.saved_storages, template.outside = set(), []

    def run(self, runner: Runner, tensors: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """Runs the program, and gives its results their history."""
        edges = [tensors[edge]._history() if type(edge) is int else edge for edge in self._edges]
        saved: dict[int, Saved] = {}
        for source, strict in self._kept_inputs:
            kept = saved[len(saved)] = Saved(source(tensors))
            if not strict:
                kept.preserve()
        results = runner(inputs)
        for at, strict in self._kept_outputs:
            kept = saved[len(saved)] = Saved(results[at])
            if not strict:
                kept.preserve()
        node = ProgramNode(self, edges, saved)
        for at, root in enumerate(self.template.roots):
            if root is not None:
                results[at]._edge = node, at
        return results


class ProgramNode(Node):
    """One run of a traced program."""

    def __init__(self, program: Differentiation, edges: Sequence[Edge | None], saved: dict[int, Saved]) -> None:
        Node.__init__(self, edges)
        self.program, self.saved, self.result_count = program, saved, len(program.template.roots)

    def name(self) -> str:
        return self.program.label

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        program = self.program
        tensors = [saved.unpack(self, None) for saved in self.saved.values()] if self.saved else []
        if modes.grad_enabled or program.template.has_hooks:
            return program.template.backward(tensors, grads, self.edges)
        key = (*needed, *map(is_, grads, repeat(None)))
        tensors += [grad for grad in grads if grad is not None]
        return program.run_traced(key, partial(self._traceable, grads, needed), tensors)

    def _traceable(self, grads: Gradients, needed: Sequence[bool], tensors: list[Tensor]) -> Gradients:
        """`tensors` stand for those that were kept, and then for the gradients that there are."""
        template = self.program.template
        kept, given = tensors[: len(template.kept)], iter(tensors[len(template.kept) :])
        edges = [edge if need else None for edge, need in zip(self.edges, needed, strict=True)]
        return template.backward(kept, [None if grad is None else next(given) for grad in grads], edges)
