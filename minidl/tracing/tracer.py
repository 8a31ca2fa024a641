"""What takes a thread's tensor operations in place of a backend. A write gives a storage a new value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from minidl.autograd.modes import ModeChange
from minidl.autograd.tape import Node as TapeNode
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Broadcast, Primitive, Reshape
from minidl.core.program import Node, Value, make_node
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage
from minidl.tensor.views import locate_write, with_region

Guard = tuple[Callable[[], Any], Any]  # a getter, and what it must give


def at_once() -> ModeChange:
    """For minidl's own lasting state and constants, which are made in one call and serve all later ones."""
    return ModeChange(tracer=None)


class Tracer(ABC):
    inlines = True  # whether it traces through composites, or records each as one call
    has_values = False  # whether code may ask for them, which cuts the program

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.nodes: list[Node] = []
        self.guards: list[Guard] = []
        self.before_cut: dict[Callable[[], Any], None] = {}  # what must not span two programs, oldest first
        self.floor = 0  # tape nodes with lower numbers are from outside
        self._known: dict[Any, tuple[Value, ...]] = {}

    @abstractmethod
    def read(self, tensor: Any) -> Value: ...

    @abstractmethod
    def read_storage(self, storage: Storage) -> Value: ...

    @abstractmethod
    def write(self, tensor: Tensor, value: Value) -> None: ...

    @abstractmethod
    def new_storage(self, value: Value) -> Storage: ...

    @abstractmethod
    def use_backend(self, backend: Backend) -> None: ...

    @abstractmethod
    def constant(self, storage: Storage) -> Storage:
        """Stands for a storage that was just filled from the host. Every run starts from those values."""

    @abstractmethod
    def low_precision(self, weight: Tensor, dtype: DType) -> Storage:
        """A weight in autocast's type."""

    @abstractmethod
    def scalar(self, getter: Callable[[], Number], backend: Backend, dtype: DType, settings: Any) -> Storage:
        """A number from the host. `settings` is the dict that `getter` reads, if it is one of minidl's."""

    @abstractmethod
    def cut(self, what: str, storage: Storage | None = None) -> None:
        """The host is about to read this storage, or to do something that all earlier work must precede."""

    @abstractmethod
    def before_change(self, tensor: Tensor) -> None:
        """The tensor is about to get other memory, another shape or another `requires_grad`."""

    @abstractmethod
    def before_rebase(self, root: Tensor) -> None:
        """A write is about to give the tensor a new history."""

    @abstractmethod
    def note_grad(self, tensor: Tensor, *, read: bool) -> None: ...

    @abstractmethod
    def note_view(self, source: Tensor, view: Tensor) -> None: ...

    def call_module(self, forward: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return forward(module, *args, **kwargs)

    def knows(self, owner: object) -> bool:
        return False

    def watch(self, owner: object) -> None:  # noqa: B027 - a call whose Python always runs has no need
        """All the attributes of `owner` count as read."""

    def note_hook(self, node: TapeNode) -> None:  # noqa: B027 - only a watched call minds
        """The node gets a hook, or is asked to keep its gradient."""

    def interrupt(self, why: str) -> None:  # noqa: B027 - a composite's own work has no values to wait for
        """Work is about to run at once, which what was recorded must precede."""

    def before_backward(self, running: Collection[TapeNode], *, spends: bool) -> None:
        self._known.clear()  # sharing a forward value would keep it in memory where a formula chose to recompute it

    def run(self, primitive: Primitive, *operands: Value | Number) -> tuple[Value, ...]:
        key = (primitive, *[operand if type(operand) is Value else repr(operand) for operand in operands])
        results = self._known.get(key)
        if results is None:
            node = make_node(primitive, *operands)
            source = operands[0] if isinstance(primitive, Reshape | Broadcast) else None
            if isinstance(source, Value) and source.spec == node.results[0].spec:
                return (source,)
            self.nodes.append(node)
            results = self._known[key] = node.results
        return results

    def apply(self, primitive: Primitive, operands: Sequence[Any], backend: Backend) -> list[Storage]:
        self.use_backend(backend)
        values = [self.read(operand) if isinstance(operand, Tensor) else operand for operand in operands]
        return list(map(self.new_storage, self.run(primitive, *values)))

    def copy(self, tensor: Any, view: Reshape | None) -> Storage:
        value = self.read(tensor)
        return self.new_storage(value if view is None else self.run(view, value)[0])

    def lend(self, storage: Storage) -> Storage:
        return self.new_storage(self.read_storage(storage))

    def assign(self, tensor: Any, value: Tensor) -> bool:
        """Whether the write was taken. If not, it is for the caller to do at once."""
        self.write(tensor, self.read(value))
        return True

    def _after_write(self, tensor: Tensor, value: Value) -> Value:
        """All of the tensor's storage, with `value` where the tensor lies."""
        storage = tensor._storage
        old = self.read_storage(storage)
        value, region = locate_write(self.run, old, storage.spec, tensor._view, value)
        return value if region is None else with_region(self.run, old, storage.spec, region, value)
