"""One trace of a function: its program, its guards, and how to repeat its effects on tensors and attributes."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from minidl.autograd.tape import Barrier
from minidl.core.primitives import Pointwise
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage
from minidl.tracing.backward import Differentiation, RunTraced
from minidl.tracing.errors import Line, trace_error
from minidl.tracing.guards import Assignment, Guards, likeness
from minidl.tracing.runner import Runner, Varying
from minidl.tracing.template import Template
from minidl.tracing.tracer import GradUse, Source, TracedStorage, Tracer
from minidl.tracing.trees import builder, flatten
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


def _kept_elsewhere() -> Exception:
    return trace_error("backward cannot pass a tensor that a compiled function stored in a list; return it instead")


class Recording:
    """Built in three steps: from the finished trace, then `find_survivors` once the result is dropped, `compile`."""

    def __init__(self, label: str, tracer: Tracer, result: Any, run_traced: RunTraced) -> None:
        self.reusable = self._steady = True
        self.last_used = 0
        outputs: list[Tensor] = []
        self._build = builder(flatten(result, outputs))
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
        self._differentiation: Differentiation | None = None
        if not tracer.accumulated and any(output.requires_grad for output in outputs):
            template = Template(tracer, outputs, self._outputs)
            if template.outside:
                self._differentiation = Differentiation(f"{label}Backward", template, run_traced, tracer)
                self._differentiation.locate_kept(tracer, self._varying, outputs, self._outputs)
                self.reusable &= self._differentiation.reusable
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
        replayed = tracer.whole_step and self.reusable and self._steady and self._differentiation is None
        self.runner = Runner(tracer, self._varying, self._outputs, replayed=replayed)

    def __call__(self, tensors: list[Tensor], inputs: list[Tensor]) -> Any:
        owners = [find(tensors) for find, _ in self._grads_set] if self._grads_set else ()
        for owner in owners:  # or the old gradients would be copied to safety
            owner._grad = None
        runner = self.runner
        if runner.goes_stale:
            runner.refresh()  # before anything that it would change is saved
        outputs = (
            runner(inputs) if self._differentiation is None else self._differentiation.run(runner, tensors, inputs)
        )
        if owners:
            for owner, (_, storage) in zip(owners, self._grads_set, strict=True):
                owner._grad = storage
        if self._filled:
            self._fill_survivors(outputs[-len(self._filled) :])
        if self._effects:
            for effect, output in zip(self._effects, outputs[self._returned :], strict=False):
                effect(tensors, output)
        for tensor, requires_grad in self._frozen:
            tensor.requires_grad = requires_grad
        return self._build(outputs)

    def _fill_survivors(self, results: list[Tensor]) -> None:
        for storage, result in zip(self._filled, results, strict=True):
            storage.settle(result._buffer())
        for tensor, _ in self.survivors:
            if not tensor.is_leaf:
                tensor._base = None
                tensor._edge = None if self._differentiation is None else (Barrier(_kept_elsewhere), 0)
        self._filled, self.survivors = [], []
