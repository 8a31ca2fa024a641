"""The recorded graph: nodes, the edges between them, and the tensors that they keep for backward."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from minidl.autograd.modes import modes
from minidl.tensor.declaration import Tensor

Edge = tuple["Node", int]  # a node, and which of its results
Gradients = Sequence[Tensor | None]

# Edges always lead to nodes with lower numbers, so sorting by number orders a graph with no recursion.
next_sequence = itertools.count().__next__


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    return isinstance(obj, Tensor)


class RemovableHandle:
    """The key of a hook in a dict of hooks."""

    def __init__(self, hooks: dict[int, Any], on_remove: Callable[[], None] | None = None) -> None:
        self.id = next_sequence()
        self._hooks, self._on_remove = hooks, on_remove

    def remove(self) -> None:
        if self._hooks.pop(self.id, None) is not None and self._on_remove is not None:
            self._on_remove()

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Saved:
    """A tensor's values, kept for backward. It holds no history, so a node that saves its result forms no cycle."""

    __slots__ = ("counter", "spec", "storage", "version", "view")

    def __init__(self, tensor: Tensor, strict: bool = True) -> None:
        """What eager code saves is `strict`, and must not change before backward. What only a trace keeps may."""
        self.storage, self.view, self.spec = tensor._storage, tensor._view, tensor._spec
        self.counter = counter = tensor._counter
        self.version = counter.version
        if not strict:
            self.preserve()

    def preserve(self) -> None:
        """Keeps the present values, whatever is written to the tensor from now on."""
        if self.counter.version == self.version:
            self.storage = self.counter = self.storage.lend()
            self.version = 0

    def unpack(self, node: Node, edge: Edge | None) -> Tensor:
        if self.counter.version != self.version:
            raise RuntimeError(
                f"backward: a {self.spec.dtype.name} tensor of shape {self.spec.shape} that {node.name()} needs has "
                f"been modified by an inplace operation (it is at version {self.counter.version}, and was saved at "
                f"{self.version}); change a clone of it, or change it after backward"
            )
        return self.storage.tensor(self.view, self.spec, self.counter, edge if edge and modes.grad_enabled else None)


class Node:
    """One recorded operation. `edges` has an entry for each operand: where its gradient goes, or None."""

    edges: Sequence[Edge | None] = ()
    result_count = 1
    saved: dict[Any, Saved] | None = None
    released = False
    hooks: dict[int, tuple[int, Callable[[Tensor], Tensor | None]]] | None = None  # each with the result it is on
    retained: dict[int, weakref.ref[Tensor]] | None = None  # results that asked for `retain_grad`
    origin: Any = None  # where it was recorded, if anomaly detection was on
    runner: Callable[[Callable[[], Any]], Any] | None = None  # runs any backward pass that comes here, to fuse it

    def __init__(self, edges: Sequence[Edge | None]) -> None:
        self.edges = edges
        self.sequence = next_sequence()

    def name(self) -> str:
        return type(self).__name__

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        """The operands' gradients, from those of the results. Only those marked in `needed` are used."""
        raise NotImplementedError

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class Leaf(Node):
    """Where the gradient of a tensor with no history ends up."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(())
        self.tensor = weakref.ref(tensor)
        self.after_hooks: dict[int, Callable[[Tensor], None]] = {}

    def name(self) -> str:
        return "AccumulateGrad"

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        tensor, (grad,) = self.tensor(), grads
        if tensor is not None and grad is not None and tensor._edge is not None:
            tensor._accumulate(grad)
            for hook in tuple(self.after_hooks.values()) if self.after_hooks else ():
                hook(tensor)
        return ()


class Barrier(Node):
    """A point that gradients cannot pass, with the reason."""

    def __init__(self, error: Callable[[], Exception], edges: Sequence[Edge | None] = ()) -> None:
        super().__init__(edges)
        self.error = error

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        raise self.error()
