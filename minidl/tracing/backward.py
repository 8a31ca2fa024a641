"""Makes a traced program differentiable: each run records one node, which stands for the whole of its template.

The template's backward pass is itself traced, so it is fused too. For a second derivative it runs as it stands, which
records it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minidl.autograd.anomaly import note_origin
from minidl.autograd.modes import modes
from minidl.autograd.tape import Edge, Gradients, Saved
from minidl.core.switches import switches
from minidl.tensor.declaration import Tensor
from minidl.tracing.template import Storing, Template

# Runs function(tensors) through a cache of traces, under a key.
RunTraced = Callable[[Any, Callable[[list[Tensor]], Any], list[Tensor]], Any]


class Differentiation:
    def __init__(self, label: str, template: Template, run_traced: RunTraced) -> None:
        self.label, self.template, self.run_traced = label, template, run_traced
        self.stored = [at for at, value in enumerate(template.kept) if value in template.stored]
        self.differentiable = [at for at, root in enumerate(template.roots) if root is not None]
        template.release()

    def record(self, edges: Sequence[Edge | None], saved: list[Saved], results: Sequence[Tensor]) -> None:
        """Gives a run's results their history. The first two go with the template's `outside` and `kept`."""
        node = ProgramNode(self, edges, dict(enumerate(saved)))
        for at in self.differentiable:
            results[at]._edge = node, at
        if switches.detect_anomaly:
            note_origin(node, [results[at] for at in self.differentiable])


class ProgramNode(Storing):
    """One run of a traced program."""

    def __init__(self, program: Differentiation, edges: Sequence[Edge | None], saved: dict[int, Saved]) -> None:
        Storing.__init__(self, edges)
        self.program, self.saved, self.result_count = program, saved, len(program.template.roots)

    def name(self) -> str:
        return self.program.label

    def stored_keys(self) -> list[int]:
        return self.program.stored

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        program = self.program
        tensors = [saved.unpack(self, None) for saved in self.saved.values()] if self.saved else []
        if modes.grad_enabled or program.template.has_hooks or (modes.tracer is not None and modes.tracer.inlines):
            edges = [edge if need else None for edge, need in zip(self.edges, needed, strict=True)]
            return program.template.backward(tensors, grads, self.edges if modes.grad_enabled else edges)
        key: list[Any] = list(needed)
        for grad in grads:
            key.append(grad is not None and (grad._view or grad._storage).strides)
            if grad is not None:
                tensors.append(grad)
        return program.run_traced(tuple(key), partial(self._traceable, grads, needed), tensors)

    def _traceable(self, grads: Gradients, needed: Sequence[bool], tensors: list[Tensor]) -> Gradients:
        """`tensors` stand for those that were kept, and then for the gradients that there are."""
        template = self.program.template
        kept, given = tensors[: len(template.kept)], iter(tensors[len(template.kept) :])
        edges = [edge if need else None for edge, need in zip(self.edges, needed, strict=True)]
        return template.backward(kept, [None if grad is None else next(given) for grad in grads], edges)
