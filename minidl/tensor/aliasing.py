"""The part of Tensor that knows storage: reading, views, copies and the one in-place write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minidl.autograd.modes import enable_grad, modes
from minidl.autograd.nodes import ViewNode, WriteNode
from minidl.autograd.tape import Edge, Leaf
from minidl.core.backend import Backend, Buffer
from minidl.core.errors import ShapeError
from minidl.core.primitives import Pointwise, Reshape
from minidl.core.spec import Shape, Spec
from minidl.tensor import view_rules
from minidl.tensor.declaration import Tensor, TensorBase
from minidl.tensor.layouts import Layout
from minidl.tensor.steps import read
from minidl.tensor.storage import Storage, VersionCounter
from minidl.tensor.strides import Strides
from minidl.tensor.views import ViewChain, empty_chain, extended, locate_write, steps_between

# An in-place operation is a few nodes. Looking no further back keeps a long run of them linear in time.
_NODES_OF_ONE_OPERATION = 16


class ReadOnlyError(RuntimeError, ValueError):
    """A write to memory that its owner lent for reading."""


def mixed_backends(name: str, first: Backend, second: Backend) -> RuntimeError:
    return RuntimeError(
        f"{name}: expected all tensors to be on the same device, got backends {first.name!r} and {second.name!r}; "
        f"move one with .to({first.name!r})"
    )


def _preserve_operands(edge: Edge, storage: Storage, old: Edge | None) -> bool:
    """Lets the operation that made a new value keep the old one, as `x.mul_(y)` must for the gradient of y.

    Returns whether the new value was seen to come from the old one.
    """
    edges, oldest = [edge], -1 if old is None else old[0].sequence
    for node, _ in edges:
        if node.sequence > oldest:
            for saved in node.saved.values() if node.saved else ():
                if saved.storage is storage:
                    saved.preserve()
            if len(edges) < _NODES_OF_ONE_OPERATION:
                edges.extend(filter(None, node.edges))
    return old in edges


class Aliasing(TensorBase):
    _storage: Storage
    _view: ViewChain | None
    _counter: VersionCounter
    _edge: Edge | None  # of a view, read it through `_history`
    _base: Tensor | None  # of a view, the tensor whose history a write changes
    _base_edge: Edge | None = None  # the base's history when `_edge` was derived from it
    _untracked = False  # a view made while no gradients were recorded
    _viewed: tuple[int, Buffer] = (-1, None)  # a view's buffer, and the storage's `changes` when it was made

    @property
    def _backend(self) -> Backend:
        return self._storage.backend

    @property
    def _chain(self) -> ViewChain:
        return self._view or empty_chain(self._spec.shape, self._storage.strides)

    @property
    def _layout(self) -> Layout:
        return self._chain.layout

    @property
    def _strides(self) -> Strides | None:
        """Those that PyTorch would have, or None for row-major."""
        return (self._view or self._storage).strides

    def _restride(self: Any, strides: Strides | None) -> Tensor:
        """Sets the strides of a new result, whose memory the caller alone has seen."""
        if self._view is None:
            self._storage.strides = strides
        elif self._view.strides != strides:
            self._view = self._view.restrided(strides)
        return self

    def _buffer(self) -> Buffer:
        """The present values, outside a trace. They must not be written."""
        storage, chain = self._storage, self._view
        if chain is None:
            return storage.buffer
        # The backend's view may have been a copy, and another library's writes are not counted.
        if self._viewed[0] != storage.changes or (chain.may_copy and storage.shared):
            self._viewed = storage.changes, chain.read(storage.backend.run, storage.buffer)
        return self._viewed[1]

    def _root(self: Any) -> Tensor:
        root = self
        while root._base is not None:  # more than one step only after `_become`
            root = root._base
        return root

    def _history(self) -> Edge | None:
        """Where this tensor's gradient goes. A view follows its base through writes."""
        if self._base is None:
            return self._edge
        base = self._root()
        if base._edge is not self._base_edge and not self._untracked:
            assert self._view is not None
            source = self._base_edge = base._edge
            self._edge = source and (ViewNode(source, *steps_between(base._view, self._view)), 0)
        return self._edge

    def _alias(self, edge: Edge | None = None, counter: VersionCounter | None = None) -> Tensor:
        """A tensor on the same memory, with a history of its own."""
        alias = self._storage.tensor(self._view, self._spec, counter or self._counter, edge)
        if self._view is not None:
            alias._viewed = self._viewed
        return alias

    def _take_view(self: Any, rule: Callable[..., view_rules.Plan], *arguments: Any) -> Tensor:
        """The view that a rule of `view_rules` describes. A reshape is a copy only if no layout can express it."""
        storage, tracer = self._storage, modes.tracer
        chain = extended(self._view or empty_chain(self._spec.shape, storage.strides), rule, *arguments)
        if chain is None:
            return self._reshaped_copy(*arguments)
        source = self._history()
        edge = (ViewNode(source, chain.added), 0) if source is not None and modes.grad_enabled else None
        result = storage.tensor(chain, Spec(chain.layout.shape, self._spec.dtype), self._counter, edge)
        base = result._base = self._root()
        result._base_edge, result._untracked = base._edge, self._untracked or not modes.grad_enabled
        if tracer is None:
            result._viewed = storage.changes, read(storage.backend.run, chain.added, self._buffer())
        else:
            tracer.note_view(self, result)
        return result

    def _reshape(self, shape: Shape) -> Tensor:
        """A view just where PyTorch's `reshape` gives one."""
        chain = extended(self._chain, view_rules.reshaped, shape)
        if chain is None or chain.strays:
            return self._reshaped_copy(shape)
        return self._take_view(view_rules.reshaped, shape)

    def _reshaped_copy(self, shape: Shape) -> Tensor:
        view = Reshape(shape)
        source = self._history() if modes.grad_enabled else None
        copy = self._copy_of_view(view, Spec(shape, self._spec.dtype))
        return copy.tensor(edge=source and (ViewNode(source, ((view, self._spec.shape),)), 0))

    def _become(self: Any, make_view: Callable[[Tensor], Tensor]) -> Tensor:
        """Turns this tensor into a view of itself, as `unsqueeze_` does."""
        if modes.tracer is not None:
            modes.tracer.before_change(self)
        edge = self._history()
        is_leaf = edge is not None and type(edge[0]) is Leaf
        if is_leaf and modes.grad_enabled:
            self._check_writable()
        former = self._alias(edge)
        former._base, former._base_edge, former._untracked = self._base, self._base_edge, self._untracked
        with enable_grad():
            view = make_view(former)
        self._view, self._spec, self._viewed = view._view, view._spec, view._viewed
        if view is not former and not is_leaf:
            self._edge, self._base, self._base_edge = view._edge, view._base, view._base_edge
        self._storage.outdate_traces()
        return self

    def _copy_of_view(self: Any, view: Reshape | None, spec: Spec) -> Storage:
        storage, tracer = self._storage, modes.tracer
        if tracer is not None:
            return tracer.copy(self, view)
        backend = storage.backend
        buffer = self._buffer() if view is None else backend.run(view, self._buffer())[0]
        if storage.shared or spec.size < storage.spec.size:  # a small copy must not keep a large buffer alive
            return Storage(backend, spec, backend.run(Pointwise("cast", spec.dtype), buffer)[0])
        copy = Storage(backend, spec, buffer)
        copy.join(storage, writable=self._view is None or not self._view.broadcasts)
        return copy

    def _lazy_copy(self, strides: Strides | None = None) -> Tensor:
        """A differentiable copy that moves no data until it, or the original, is written."""
        source = self._history() if modes.grad_enabled else None
        storage = self._storage
        copy = (
            storage.lend()
            if self._view is None and not storage.shared and modes.tracer is None
            else self._copy_of_view(None, self._spec)
        )
        if copy.strides is not strides:
            copy.strides = strides
        return copy.tensor(edge=source and (ViewNode(source, ()), 0))

    def _check_writable(self) -> None:
        """Refuses a write that autograd could not follow."""
        root = self._root()
        if root._edge is not None and type(root._edge[0]) is Leaf:
            raise RuntimeError(
                f"{'a' if root is self else 'a view of a'} leaf Variable that requires grad is being used in an "
                "in-place operation; write under minidl.no_grad(), or to a clone"
            )
        if self._untracked and root._edge is not None:
            raise RuntimeError(
                "a view that was made under no_grad is being written with gradients on; "
                "make the view and the write in the same mode"
            )

    def _rebase(self: Any, value: Edge | None, *, from_old: bool = True) -> None:
        """Records that this tensor now holds a value with that history, which may have come from its old one."""
        root = self._root()
        old = root._edge
        if modes.tracer is not None:
            modes.tracer.before_rebase(root)
        steps = ((), ()) if root is self else steps_between(root._view, self._view)
        # Where nothing is left of the old value, its gradient is zeros, which are not worth adding to the true one.
        replaced = from_old and (root is self or self._view.rearranges)
        node = WriteNode(None if replaced else old, value, *steps)
        root._edge, self._untracked = (node, 0), False
        if old is not None and old[0].retained and old[1] in old[0].retained:
            node.retained = {0: old[0].retained.pop(old[1])}

    def _assign(self: Any, value: Tensor) -> None:
        """Writes `value`, which has this tensor's shape and dtype, in place."""
        storage, chain, tracer = self._storage, self._view, modes.tracer
        if storage.write_refusal:
            raise ReadOnlyError(storage.write_refusal)
        if value._spec != self._spec:
            raise ShapeError(f"an in-place write to a tensor of {self._spec} needs a value like it, got {value._spec}")
        if value._storage.backend is not storage.backend:
            raise mixed_backends("in-place write", storage.backend, value._storage.backend)
        if chain is not None and chain.overlaps:
            raise RuntimeError(
                f"cannot write to an expanded tensor of shape {self._spec.shape}: more than one element of it refers "
                "to a single memory location; clone() it first"
            )
        old = new = None
        if modes.grad_enabled:
            old, new = self._root()._edge, value._history()
        recorded, from_old = old is not None or new is not None, False
        if recorded:
            self._check_writable()
            from_old = new is not None and _preserve_operands(new, storage, old)
        if 0 in self._spec.shape or (tracer is not None and tracer.assign(self, value)):
            pass
        elif chain is None and value._view is None:
            storage.take_values(value._storage.buffer, value._storage)
        else:
            buffer, region = locate_write(storage.backend.run, storage.buffer, storage.spec, chain, value._buffer())
            if (chain is None or chain.rearranges) and (value._view is None or value._view.rearranges):
                storage.take_values(buffer, value._storage)
            else:
                storage.write(buffer, region)
        self._counter.version += 1
        if recorded:
            self._rebase(new, from_old=from_old)
