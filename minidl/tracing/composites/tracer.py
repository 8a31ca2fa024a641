"""Traces a composite on stand-ins, which have shapes and no values."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

from minidl.autograd.tape import Barrier, Edge, Leaf, next_sequence
from minidl.autograd.tape import Node as TapeNode
from minidl.core.backend import Backend, Buffer
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Pointwise
from minidl.core.program import Value
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage, VersionCounter
from minidl.tracing.errors import TraceError, trace_error
from minidl.tracing.tracer import Tracer
from minidl.tracing.trees import COMPUTED, LEAF, history_kind


class Untraceable(BaseException):
    """The function needs real tensors. It has changed nothing so far, so it can be called again with them."""


def _leak() -> TraceError:
    return trace_error("this tensor was made inside a composite, and has no values outside it; return it instead")


class TracedStorage(Storage):
    def __init__(self, backend: Backend, value: Value, trace: object) -> None:
        self.backend, self.spec, self.value, self.trace = backend, value.spec, value, trace

    @property
    def buffer(self) -> Buffer:
        raise _leak()

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        raise _leak()


class Placeholder(NamedTuple):
    """Stands for an argument, whose value and history on entry it keeps."""

    tensor: Tensor
    value: Value
    storage: TracedStorage
    edge: Edge | None


class CompositeTracer(Tracer):
    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.captured: dict[Storage, Value] = {}  # storages from outside, with their values on entry
        self.written: dict[Storage, Value] = {}
        self.counters: dict[VersionCounter, None] = {}
        self.used: dict[int, Tensor] = {}  # tensors from outside
        self.watched: list[object] = []
        self._token = object()  # in place of `self`, so that storages and the tracer form no cycle
        self.placeholders = list(map(self._stand_in, arguments))
        self.floor = next_sequence()

    def _stand_in(self, tensor: Tensor) -> Placeholder:
        storage = TracedStorage(tensor._backend, Value(tensor._spec), self._token)
        storage.strides = tensor._strides
        result, kind = storage.tensor(), history_kind(tensor)
        if kind == LEAF:
            result._leaf = Leaf(result)
            result._edge = (result._leaf, 0)
        elif kind == COMPUTED:
            result._edge = (Barrier(_leak), 0)
        return Placeholder(result, storage.value, storage, result._edge)

    def use_backend(self, backend: Backend) -> None:
        if self.backend is None:
            self.backend = backend
        elif backend is not self.backend:
            raise Untraceable

    def new_storage(self, value: Value) -> Storage:
        assert self.backend is not None
        return TracedStorage(self.backend, value, self._token)

    def read_storage(self, storage: Storage) -> Value:
        if storage.backend is not self.backend:
            self.use_backend(storage.backend)
        if type(storage) is TracedStorage:
            if storage.trace is not self._token:
                raise _leak()
            return storage.value
        if storage not in self.captured:
            self.captured[storage] = Value(storage.spec)
        return self.written.get(storage) or self.captured[storage]

    def read(self, tensor: Any) -> Value:
        self._note_use(tensor)
        value = self.read_storage(tensor._storage)
        return value if tensor._view is None else tensor._view.read(self.run, value)

    def write(self, tensor: Tensor, value: Value) -> None:
        storage, value = tensor._storage, self._after_write(tensor, value)
        self._note_use(tensor)
        if isinstance(storage, TracedStorage):
            storage.value = value
        else:
            self.written[storage] = value
            self.counters[tensor._counter] = None

    def constant(self, storage: Storage) -> Storage:
        if storage.shared:
            storage = Storage(storage.backend, storage.spec, storage.copied_buffer())
        return self.lend(storage)

    def low_precision(self, weight: Tensor, dtype: DType) -> Storage:
        return self.new_storage(self.run(Pointwise("cast", dtype), self.read(weight))[0])

    def scalar(self, getter: Callable[[], Number], backend: Backend, dtype: DType, settings: Any) -> NoReturn:
        raise Untraceable

    def cut(self, what: str, storage: Storage | None = None) -> NoReturn:
        raise Untraceable

    def before_change(self, tensor: Tensor) -> None:
        if type(tensor._storage) is not TracedStorage or any(tensor is held.tensor for held in self.placeholders):
            raise Untraceable

    def before_rebase(self, root: Tensor) -> None:
        if type(root._storage) is not TracedStorage:
            raise Untraceable

    def note_grad(self, tensor: Tensor, *, read: bool) -> None:
        self.before_change(tensor)

    def watch(self, owner: object) -> None:
        self.watched.append(owner)

    def note_view(self, source: Tensor, view: Tensor) -> None:
        self._note_use(source)

    def before_backward(self, running: Collection[TapeNode], *, spends: bool) -> None:
        if any(node.sequence < self.floor for node in running):
            raise Untraceable
        super().before_backward(running, spends=spends)

    def is_outside(self, node: TapeNode) -> bool:
        """A leaf that was made in the trace, but on memory from outside, may be one that was frozen before."""
        if isinstance(node, Leaf) and node.sequence >= self.floor:
            tensor = node.tensor()
            return tensor is not None and type(tensor._storage) is not TracedStorage
        return node.sequence < self.floor

    def _note_use(self, tensor: Any) -> None:
        if type(tensor._storage) is not TracedStorage:
            root = tensor._root()
            self.used[id(root)] = root
