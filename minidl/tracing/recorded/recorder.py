"""Records a call's tensor work while its Python runs, and runs it as one program when values are needed.

Tensors, views, histories and `.grad` are the real ones, and behave as in eager mode. Only the values come late.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from minidl.autograd.modes import ModeChange
from minidl.autograd.tape import Node as TapeNode
from minidl.autograd.tape import next_sequence
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Pointwise, Primitive, Reshape
from minidl.core.program import Node, Program, Value, Write
from minidl.core.registry import current_backend
from minidl.tensor import Tensor
from minidl.tensor.steps import read as read_steps
from minidl.tensor.storage import Storage
from minidl.tracing.errors import Line, trace_error, user_line
from minidl.tracing.programs import needed_nodes
from minidl.tracing.recorded.calls import Call
from minidl.tracing.recorded.fusing import Fused, Programs, piecewise
from minidl.tracing.recorded.pending import HostScalar, Pending, defer, is_lost, settle
from minidl.tracing.recorded.segment import Segment, lender
from minidl.tracing.recorded.sharing import overlap
from minidl.tracing.tracer import Tracer, at_once

# A function that loops over a whole epoch must not become one program, nor keep all its batches.
_MOST_NODES = 16384
_MOST_CONSTANT_BYTES = 256 << 20
_LARGE_BYTES = 1 << 20


def _is_window(tensor: Tensor) -> bool:
    """Whether it shows a small part of a large storage, which a program should not have to take whole."""
    whole = tensor._storage.spec
    return tensor._view is not None and whole.nbytes >= _LARGE_BYTES and 4 * tensor._spec.size <= whole.size


class Recorder(Tracer):
    """`arguments` are the call's tensors. With `fullgraph`, what would cut the program raises."""

    inlines, has_values = False, True

    def __init__(self, programs: Programs, arguments: Iterable[Tensor] = (), fullgraph: bool = False) -> None:
        super().__init__()
        self.programs, self.fullgraph, self.floor = programs, fullgraph, next_sequence()
        self.refusal: tuple[str, Line] | None = None  # the first reason why a replay could not stand for this call
        self.ran: list[Fused | None] = []  # None for a segment that ran piecewise
        self.spent: set[int] = set()  # the tape nodes that backward has been through for good
        self._arguments = {tensor._storage for tensor in arguments if type(tensor) is Tensor}
        self._call = object()
        self._lock = threading.RLock()  # a thread that is handed a pending tensor runs the program
        self._begin_segment()

    def _begin_segment(self) -> None:
        self.nodes, self._known = [], {}
        self.inputs: dict[Value, Tensor] = {}
        self.captured: dict[Storage, Value] = {}
        self.written: list[Any] = []
        self.low_copies: dict[Storage, Storage] = {}  # each copy that was read, with its weight
        self.grads: dict[int, tuple[Tensor, Any]] = {}  # each owner, with what a failure leaves it
        self._changed: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        self._made: list[weakref.ref[Pending]] = []
        self._views: dict[tuple[Value, Any], Value] = {}
        self._written_shared: list[Storage] = []
        self._constant_bytes = self._scalar_count = 0

    # What keeps a call from being replayed

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or (why, user_line())

    def interrupt(self, why: str) -> None:
        self.refuse(why)
        self.flush()

    def cut(self, what: str, storage: Storage | None = None) -> None:
        if self.fullgraph:
            raise trace_error(
                f"{what} would cut the program, which fullgraph=True forbids. Do it outside the compiled function, on "
                "what that returns, or use tensor operations such as minidl.where"
            )
        self.refuse(f"{what} needs its Python")
        if storage is None or type(storage) is Pending:
            self.flush()

    def can_defer(self, shared: Storage) -> bool:
        """Whether no other library can touch this memory before the program runs."""
        return False

    # Reading and writing

    def use_backend(self, backend: Backend) -> None:
        if backend is not self.backend:
            if self.backend is not None:
                self.cut(f"going from the backend {self.backend.name!r} to {backend.name!r}")
            self.backend = backend

    def _prepare(self, backend: Backend, storages: Iterable[Storage]) -> None:
        """Cuts the program if the next operation needs that. It cannot be done once an operand has been read."""
        self.use_backend(backend)
        if self._written_shared and overlap(self._written_shared, storages):
            self.interrupt("two of its tensors are on the same memory of another library")
        elif len(self.nodes) > _MOST_NODES or self._constant_bytes > _MOST_CONSTANT_BYTES:
            self.interrupt("it is too long for one program")

    def is_own(self, storage: Storage) -> bool:
        """Whether it has no memory yet."""
        return type(storage) is Pending and storage not in self.captured

    def is_moving(self, storage: Storage) -> bool:
        """Whether the next call is likely to have other memory in its place."""
        return storage in self._arguments or storage.computed_in is not None

    def _input(self, tensor: Tensor) -> Value:
        value = Value(tensor._spec)
        self.inputs[value] = tensor
        return value

    def _snapshot(self, tensor: Tensor) -> Value:
        (buffer,) = tensor._backend.run(Pointwise("cast", tensor.dtype), tensor._buffer())
        storage = Storage(tensor._backend, tensor._spec, buffer)
        storage.computed_in = self._call
        self._constant_bytes += storage.spec.nbytes
        return self._input(storage.tensor())

    def new_storage(self, value: Value) -> Storage:
        assert self.backend is not None
        storage = Pending(self.backend, value, self, self._call)
        self._made.append(weakref.ref(storage))
        return storage

    def read_storage(self, storage: Storage) -> Value:
        if type(storage) is Pending:
            if storage.owner is self:
                return storage.value
            storage.resolve()
        value = self.captured.get(storage)
        if value is None:
            value = self.captured[storage] = self._input(storage.tensor())
        return value

    def read(self, tensor: Any) -> Value:
        storage, chain = tensor._storage, tensor._view
        if storage.shared and not self.can_defer(storage):
            return self._snapshot(tensor)
        value = self.read_storage(storage)
        if chain is None:
            return value
        found = self._views.get((value, chain))
        if found is None:
            whole = self.inputs.get(value)
            if whole is None or whole._view is not None:
                return chain.read(self.run, value)
            # A view from outside is an input of its own: where in its storage a batch lies is no part of the program.
            found = self._views[value, chain] = self._input(whole._storage.tensor(chain, tensor._spec))
        return found

    def note_view(self, source: Tensor, view: Tensor) -> None:
        storage, chain = source._storage, view._view
        assert chain is not None
        if storage.shared and not self.can_defer(storage):
            return
        if _is_window(view) and storage not in self._arguments and storage.computed_in is not self._call:
            return
        with self._lock:
            self._prepare(storage.backend, (storage,))
            if (whole := self.read_storage(storage)) in self.inputs:
                self._views.setdefault((whole, chain), read_steps(self.run, chain.added, self.read(source)))

    def write(self, tensor: Tensor, value: Value) -> None:
        storage: Any = tensor._storage
        if tensor._view is not None:
            value = self._after_write(tensor, value)
        elif type(storage) is not Pending or storage.owner is not self:
            self.read_storage(storage)
        if type(storage) is Pending:
            storage.value = value
            return
        defer(storage, value, self)
        self.written.append(storage)
        if storage.shared:
            self._written_shared.append(storage)

    def _must_write_at_once(self, tensor: Tensor) -> bool:
        """A program writes whole storages, and only when it ends."""
        storage = tensor._storage
        if storage.shared and not self.can_defer(storage):
            self.refuse("it writes to memory that another library shares")
        elif type(storage) is not Pending and _is_window(tensor):
            self.refuse("it writes to a small part of a large tensor")
        else:
            return False
        return True

    # Operations

    def apply(self, primitive: Primitive, operands: Sequence[Any], backend: Backend) -> list[Storage]:
        with self._lock:
            self._prepare(backend, (item._storage for item in operands if isinstance(item, Tensor)))
            return super().apply(primitive, operands, backend)

    def copy(self, tensor: Any, view: Reshape | None) -> Storage:
        with self._lock:
            self._prepare(tensor._backend, (tensor._storage,))
            return super().copy(tensor, view)

    def lend(self, storage: Storage) -> Storage:
        if storage.shared and not self.can_defer(storage):
            with at_once():
                return storage.lend()
        with self._lock:
            self._prepare(storage.backend, (storage,))
            return super().lend(storage)

    def assign(self, tensor: Any, value: Tensor) -> bool:
        with self._lock:
            self._prepare(tensor._backend, (tensor._storage, value._storage))
            if self._must_write_at_once(tensor):
                self.flush()
                return False
            return super().assign(tensor, value)

    def call(self, call: Call, backend: Backend, operands: list[Tensor], targets: list[Tensor]) -> list[Storage] | None:
        """A composite's outputs, or None if it is for the caller to run at once."""
        with self._lock:
            self._prepare(backend, (operand._storage for operand in operands))
            special = [target for target in targets if target._view is not None or target._storage.shared]
            if any(map(self._must_write_at_once, special)):
                self.flush()
                return None
            given, results = tuple(map(self.read, operands)), tuple(map(Value, call.specs))
            self.nodes.append(Node(call, given, results))
            values = [*given, *results]
            for at, first in call.repeats:
                values[at] = values[first]
            del values[: len(given)]
            for target, value in zip(targets, values[call.output_count :], strict=True):
                self.write(target, value)
            return list(map(self.new_storage, values[: call.output_count]))

    def constant(self, storage: Storage) -> Storage:
        storage.computed_in = self._call
        self._constant_bytes += storage.spec.nbytes
        return storage if storage.shared else self.lend(storage)

    def low_precision(self, weight: Tensor, dtype: DType) -> Storage:
        """A weight's lasting copy, which the program that updates the weight renews."""
        storage = weight._storage
        if type(storage) is Pending or storage.shared or self.is_moving(storage):
            return self.apply(Pointwise("cast", dtype), (weight,), storage.backend)[0]
        with self._lock:
            self._prepare(storage.backend, ())
            with at_once():
                copy = storage.low_precision(dtype)
            self.low_copies[copy] = storage
            return self.lend(copy)

    def scalar(self, getter: Callable[[], Number], backend: Backend, dtype: DType, settings: Any) -> Storage:
        with at_once():
            number = getter()
        with self._lock:
            self._prepare(backend, ())
            self._scalar_count += 1
            with at_once():
                scalar = self.programs.scalar(self._scalar_count, backend, dtype, number)
            self.note_scalar(scalar, number, getter, settings)
            return self.lend(scalar)

    def note_scalar(self, scalar: HostScalar, number: Number, getter: Callable[[], Number], settings: Any) -> None:
        """For a replay, which sets it anew."""

    # What a failure must put back

    def before_change(self, tensor: Tensor) -> None:
        if id(tensor) not in self._changed and not self.is_own(tensor._storage):
            self._changed[id(tensor)] = tensor, {name: item for name, item in vars(tensor).items() if name != "_grad"}

    def before_rebase(self, root: Tensor) -> None:
        self.before_change(root)

    def note_grad(self, tensor: Tensor, *, read: bool) -> None:
        if id(tensor) not in self.grads and not self.is_own(tensor._storage):
            before = tensor._grad if read else None  # one that is only replaced must go, or it is copied to safety
            if type(before) is Storage:
                with at_once():
                    before = tensor.grad
            self.grads[id(tensor)] = tensor, before

    def before_backward(self, running: Collection[TapeNode], *, spends: bool) -> None:
        super().before_backward(running, spends=spends)
        if spends:
            self.spent.update(node.sequence for node in running if node.edges)

    # Running

    def alive(self) -> list[Pending]:
        return [storage for made in self._made if (storage := made()) is not None]

    def seal(self, storages: Sequence[Pending]) -> Segment:
        """The program that does the writes so far, and gives these storages their values."""
        writes = [Write(self.captured[storage], storage.value) for storage in self.written]
        pairs = []
        for weight in self.written:
            if (copy := weight.low_copy) is not None and not self.is_moving(weight):
                pairs.append((self.captured[weight], self.read_storage(copy)))
                writes.append(Write(pairs[-1][1], self.run(Pointwise("cast", copy.spec.dtype), weight.value)[0]))
        targets = {write.target for write in writes}
        rewritten = {self.inputs[target]._storage for target in targets}
        # A result that is just an input borrows from it, unless that is about to change.
        lent = {value for value, tensor in self.inputs.items() if tensor._storage not in rewritten}
        wanted = dict.fromkeys(storage.value for storage in storages)
        leaves = {value: leaf for leaf, value in self._new_gradients() if value in wanted and value not in lent}
        outputs = (*(value for value in wanted if value not in lent and value not in leaves), *leaves)
        nodes = needed_nodes(self.nodes, [*outputs, *(write.source for write in writes)])
        used = targets.union(wanted, (write.source for write in writes), *(node.operands for node in nodes))
        inputs = {value: tensor for value, tensor in self.inputs.items() if value in used}
        resident = frozenset(value for value, tensor in inputs.items() if self._stays(tensor, value in targets))
        positions = {value: at for at, value in enumerate(inputs)}
        places = positions | {value: at for at, value in enumerate(outputs, len(inputs))}
        return Segment(
            self.backend or current_backend(),
            Program(tuple(inputs), nodes, outputs, tuple(writes), resident),
            list(inputs.values()),
            list(leaves.values()),
            [places[storage.value] for storage in storages],
            [(positions[weight], positions[copy]) for weight, copy in pairs],
        )

    def _new_gradients(self) -> Iterator[tuple[Tensor, Value]]:
        """Those of the leaves that the next call is likely to have too."""
        for leaf, _ in self.grads.values():
            grad: Any = leaf._grad
            is_lasting = leaf._view is None and leaf._leaf is not None and not self.is_moving(leaf._storage)
            if is_lasting and isinstance(grad, Tensor) and grad._view is None and self.is_own(grad._storage):
                yield leaf, self.read_storage(grad._storage)

    def _stays(self, tensor: Tensor, is_written: bool) -> bool:
        """What an earlier call computed is state once it is updated in place, and is replaced otherwise."""
        storage = tensor._storage
        if tensor._view is not None or storage in self._arguments or storage.computed_in is self._call:
            return False
        return storage.computed_in is None or is_written

    def flush(self) -> None:
        with self._lock:
            while self.before_cut:
                del self.before_cut[finish := next(iter(self.before_cut))]
                with ModeChange(tracer=self):
                    finish()
            storages = self.alive()
            if storages or self.written or self.nodes:
                try:
                    with at_once():
                        self._run(self.seal(storages), storages)
                except BaseException:
                    self.discard()
                    raise
            self._begin_segment()

    def _run(self, segment: Segment, storages: list[Pending]) -> None:
        self._release_written()
        fused, launch = None, None
        if not segment.is_empty:
            self.programs.note_segments(len(self.ran) + 1)
            fused, launch = self.programs.find(segment) or (None, piecewise(segment))
            self.ran.append(fused)
        outputs = launch(segment.inputs) if launch else []
        for storage, outcome in zip(storages, segment.outcomes, strict=True):
            settle(storage, lender(outcome, segment.inputs, outputs))

    def _release_written(self) -> None:
        while self.written:
            settle(self.written.pop())

    def discard(self) -> None:
        """Drops the work that has not run. Its results never get values, and what it would have changed stays."""
        with self._lock:
            self._release_written()
            for storage in self.alive():
                if type(storage) is Pending:
                    storage.owner = None
            for tensor, before in self._changed.values():
                vars(tensor).update(before)
            for owner, before in self.grads.values():
                if before is not None or (isinstance(owner._grad, Tensor) and is_lost(owner._grad._storage)):
                    owner._grad = before
            self.before_cut.clear()
            self._begin_segment()
