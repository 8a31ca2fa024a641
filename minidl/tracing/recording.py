"""One trace of a function: its program, its guards, and how to repeat its effects on tensors and attributes."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from minidl.autograd.tape import Barrier, Edge, Leaf, Saved
from minidl.core.primitives import Pointwise
from minidl.core.program import Value
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage
from minidl.tracing.backward import ProgramNode, RunTraced, Template
from minidl.tracing.errors import Line, trace_error
from minidl.tracing.guards import Assignment, Guards, likeness
from minidl.tracing.runner import Runner, Varying
from minidl.tracing.tracer import GradUse, Source, TracedStorage, Tracer
from minidl.tracing.trees import flatten, unflatten
from minidl.tracing.watching import MISSING

Effect = Callable[[list[Tensor], Tensor], None]  # puts an output where the function left it


def _set_item(mapping: dict[Any, Any], key: Any, tensors: list[Tensor], output: Tensor) -> None:
    mapping[key] = output


def _get_item(mapping: dict[Any, Any], key: Any, tensors: list[Tensor]) -> Tensor:
    return mapping[key]


def _set_grad(find: Source, tensors: list[Tensor], output: Tensor) -> None:
    find(tensors)._grad = output


def _write_back(find: Source, tensors: list[Tensor], output: Tensor) -> None:
    find(tensors)._assign(output)


def _whole(storage: Storage, tensors: list[Tensor]) -> Tensor:
    return storage.tensor()


def _kept_elsewhere() -> Exception:
    return trace_error("backward cannot pass a tensor that a compiled function stored in a list; return it instead")


class Recording:
    """Built in three steps: from the finished trace, then `find_survivors` once the result is dropped, `compile`."""

    def __init__(self, label: str, tracer: Tracer, result: Any, run_traced: RunTraced) -> None:
        self.label, self._run_traced = f"{label}Backward", run_traced
        self.reusable = self._steady = True
        self.last_used = 0
        outputs: list[Tensor] = []
        self._structure = flatten(result, outputs)
        self._returned = len(outputs)
        self._effects: list[Effect] = []
        self._grads_set: list[tuple[Source, Storage | None]] = []
        self._varying: list[Varying] = []
        assignments = tracer.watcher.take_assignments()
        tracer.watcher.accept_new_state()
        self._take_assignments(tracer, assignments, outputs)
        grads = list(tracer.grads.values())
        self._take_grads(tracer, grads, outputs)
        self._take_argument_writes(tracer, outputs)
        self._outputs = [tracer.read(output) for output in outputs]
        self._template: Template | None = None
        if not tracer.accumulated and any(output.requires_grad for output in outputs):
            self._take_tape(tracer, outputs)
        self._frozen = [(tensor, not was) for tensor, was in tracer.used.values() if self._toggled(tracer, tensor, was)]
        self.guards = Guards(tracer, grads, assignments)
        self.survivors: list[tuple[Tensor, Line | None]] = []
        for mapping, key, before in assignments:
            if before is MISSING:
                del mapping[key]
            else:
                mapping[key] = before

    @staticmethod
    def _toggled(tracer: Tracer, tensor: Tensor, required_grad: bool) -> bool:
        return id(tensor) not in tracer.rebased and tensor.requires_grad != required_grad

    def _take_assignments(self, tracer: Tracer, assignments: list[Assignment], outputs: list[Tensor]) -> None:
        for mapping, key, before in assignments:
            outputs.append(mapping[key])
            self._effects.append(partial(_set_item, mapping, key))
            self._steady &= likeness(before) == likeness(mapping[key]) or not isinstance(before, Tensor)
            if isinstance(before, Tensor) and before._storage in tracer.captured:
                if before._view is None and before._storage not in tracer.written and before.is_leaf:
                    value = tracer.captured.pop(before._storage)  # each run reads what the last one left
                    self._varying.append(Varying(partial(_get_item, mapping, key), value))
                else:
                    self.reusable = False

    def _take_grads(self, tracer: Tracer, grads: list[GradUse], outputs: list[Tensor]) -> None:
        for use in grads:
            owner, grad = use.owner, use.owner.grad
            if grad is None:
                self._grads_set.append((use.find, None))
            elif grad is use.stand_in:
                continue
            elif isinstance(owner._storage, TracedStorage):
                outputs.append(grad.detach())
                self._effects.append(partial(_set_grad, use.find))
            else:  # written into lasting memory, laid out like the parameter, which `.grad` borrows when asked for
                (buffer,) = owner._backend.run(Pointwise("cast", owner.dtype), owner._buffer())
                storage = Storage(owner._backend, owner._spec, buffer)
                tracer.read_storage(storage)
                tracer.written[storage] = tracer.read(grad)
                self._grads_set.append((use.find, storage))

    def _take_argument_writes(self, tracer: Tracer, outputs: list[Tensor]) -> None:
        for at, held in enumerate(tracer.placeholders):
            final = None if held.storage.value is held.value else held.storage.value
            if final is not None and at < len(tracer.arguments) and not tracer.accumulated:
                stand_in = tracer.arguments[at][0]
                if not stand_in.is_leaf and stand_in._edge is not held.edge:  # autograd must see this write
                    outputs.append(stand_in)
                    self._effects.append(partial(_write_back, held.source))
                    final = None
            self._varying.append(Varying(held.source, held.value, final, held.storage.version > 0))

    def _take_tape(self, tracer: Tracer, outputs: list[Tensor]) -> None:
        template = Template(tracer, outputs, self._outputs)
        if not template.outside:
            return
        self._template = template
        arguments = {held.edge: at for at, held in enumerate(tracer.placeholders)}
        self._edges: list[int | Edge] = [arguments.get(edge, edge) for edge in template.outside]
        self.reusable &= all(isinstance(edge, int) or isinstance(edge[0], Leaf) for edge in self._edges)
        # What eager code would have saved must not change before backward. What only we chose to keep may.
        strict = template.saved_storages
        inputs: dict[Value, tuple[Source, bool]] = {item.value: (item.source, False) for item in self._varying}
        for held in tracer.placeholders:
            inputs[held.value] = held.source, held.storage in strict and held.storage.value is held.value
        for storage, value in tracer.captured.items():
            inputs[value] = partial(_whole, storage), storage in strict and storage not in tracer.written
        self._kept_inputs = [(at, *inputs[value]) for at, value in enumerate(template.kept) if value in inputs]
        self._kept_outputs = []
        positions = {value: at for at, value in enumerate(self._outputs)}
        for at, value in enumerate(template.kept):
            if value in inputs:
                continue
            if value in positions:
                self._kept_outputs.append((at, positions[value], outputs[positions[value]]._storage in strict))
            else:
                self._kept_outputs.append((at, len(self._outputs), True))
                self._outputs.append(value)
        template.saved_storages, template.outside = set(), []

    def find_survivors(self, tracer: Tracer) -> None:
        """Finds the traced tensors that something still holds. This run can fill them, but a replay could not."""

        def alive() -> list[tuple[Tensor, Line | None]]:
            tensors = [(reference(), line) for reference, line in tracer.made.values()]
            return [(item, line) for item, line in tensors if item is not None and type(item._storage) is TracedStorage]

        if alive():
            gc.collect()
            self.survivors = alive()
        self._filled: list[Any] = list({tensor._storage: None for tensor, _ in self.survivors})
        self._outputs += [storage.value for storage in self._filled]
        self.reusable &= not self.survivors

    def compile(self, tracer: Tracer) -> None:
        replayed = tracer.whole_step and self.reusable and self._steady and self._template is None
        self.runner = Runner(tracer, self._varying, self._outputs, replayed=replayed)
        self._visible = self._returned + len(self._effects)

    def inputs(self, tensors: list[Tensor]) -> list[Tensor]:
        return [source(tensors) for source in self.runner.sources]

    def __call__(self, tensors: list[Tensor], inputs: list[Tensor]) -> Any:
        owners = [find(tensors) for find, _ in self._grads_set] if self._grads_set else ()
        for owner in owners:  # or the old gradients would be copied to safety
            owner._grad = None
        if self._template is None:
            self.runner.refresh()
            results = self.runner(inputs)
            outputs = list(map(Storage.tensor, results[: self._visible]))
        else:
            results, outputs = self._run_recorded(self._template, tensors, inputs)
        if owners:
            for owner, (_, storage) in zip(owners, self._grads_set, strict=True):
                owner._grad = storage
        if self._filled:
            self._fill_survivors(results[-len(self._filled) :])
        if self._effects:
            for effect, output in zip(self._effects, outputs[self._returned :], strict=True):
                effect(tensors, output)
        for tensor, requires_grad in self._frozen:
            tensor.requires_grad = requires_grad
        return unflatten(self._structure, iter(outputs))

    def _run_recorded(
        self, template: Template, tensors: list[Tensor], inputs: list[Tensor]
    ) -> tuple[list[Storage], list[Tensor]]:
        edges = [tensors[edge]._history() if isinstance(edge, int) else edge for edge in self._edges]
        node = ProgramNode(self.label, template, self._run_traced, edges)
        saved = node.saved = {}
        self.runner.refresh()  # before anything that it would change is saved
        for at, source, strict in self._kept_inputs:
            saved[at] = Saved(source(tensors))
            if not strict:
                saved[at].preserve()
        results = self.runner(inputs)
        for at, position, strict in self._kept_outputs:
            saved[at] = Saved(results[position].tensor())
            if not strict:
                saved[at].preserve()
        return results, [results[at].tensor(edge=root and (node, at)) for at, root in enumerate(template.roots)]

    def _fill_survivors(self, results: list[Storage]) -> None:
        for storage, result in zip(self._filled, results, strict=True):
            storage.settle(result.buffer)
        for tensor, _ in self.survivors:
            if not tensor.is_leaf:
                tensor._base = None
                tensor._edge = None if self._template is None else (Barrier(_kept_elsewhere), 0)
        self._filled, self.survivors = [], []
