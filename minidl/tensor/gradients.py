"""The part of Tensor that faces autograd: `requires_grad`, `.grad`, `.data`, hooks and `backward`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

from minidl.autograd.functional import backward
from minidl.autograd.modes import modes
from minidl.autograd.tape import Edge, Leaf, Node, RemovableHandle
from minidl.core.errors import DTypeError, ShapeError, type_name
from minidl.tensor.aliasing import Aliasing
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage, VersionCounter
from minidl.tensor.strides import Strides, is_dense


class Differentiable(Aliasing):
    _leaf: Leaf | None = None  # kept while the tensor is frozen, for its hooks
    _grad: Tensor | Storage | None = None  # a compiled step leaves a storage, which becomes a tensor when asked for

    @property
    def requires_grad(self) -> bool:
        return self._history() is not None

    @requires_grad.setter
    def requires_grad(self: Any, wanted: bool) -> None:
        if not isinstance(wanted, bool):
            raise TypeError(f"requires_grad must be a bool, got {wanted!r}")
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be changed on leaf tensors only; use detach() to drop a history")
        if not self._spec.dtype.is_floating_point:
            raise DTypeError(f"only floating point tensors can require gradients, got {self._spec.dtype.name}")
        if modes.tracer is not None:
            modes.tracer.before_change(self)
        if wanted and self._leaf is None:
            self._leaf = Leaf(self)
            self._storage.pinned = True
        self._edge, self._base, self._untracked = (self._leaf, 0) if wanted else None, None, False

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        edge = self._history()
        return None if edge is None or type(edge[0]) is Leaf else edge[0]

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def grad(self: Any) -> Any:
        if modes.tracer is not None:
            modes.tracer.note_grad(self, read=True)
        if type(self._grad) is Storage:
            self._grad = self._grad.lend().tensor()._restride(self._grad_strides())
        return self._grad

    @grad.setter
    def grad(self: Any, grad: Tensor | None) -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f"grad must be a tensor or None, got {type_name(grad)}")
            if grad._spec != self._spec or grad._storage.backend is not self._storage.backend:
                raise ShapeError(
                    f"the grad of a {self.dtype.name} tensor of shape {self.shape} on {self.device} must be like it, "
                    f"got {grad.dtype.name} of shape {grad.shape} on {grad.device}"
                )
        if modes.tracer is not None:
            modes.tracer.note_grad(self, read=False)
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _grad_strides(self) -> Strides | None:
        """A leaf's gradient is laid out like the leaf, unless that has gaps."""
        strides = (self._view or self._storage).strides
        return strides if strides is not None and self._leaf and is_dense(self._spec.shape, strides) else None

    def _accumulate(self, grad: Tensor) -> None:
        total = self.grad
        if total is None:
            self.grad = grad._lazy_copy(self._grad_strides())
        elif modes.grad_enabled:
            self.grad = total + grad
        else:
            total._assign(total + grad)

    @property
    def data(self) -> Tensor:
        """The same memory, with no history and a version counter of its own, so autograd doesn't see writes."""
        return self._alias(counter=VersionCounter())

    @data.setter
    def data(self: Any, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise TypeError(f"data must be a tensor, got {type_name(source)}")
        if self.requires_grad and not source.dtype.is_floating_point:
            raise DTypeError(f"a tensor that requires grad needs floating point data, got {source.dtype.name}")
        if source._storage is self._storage and source._view is self._view:
            return
        if modes.tracer is not None:
            modes.tracer.before_change(self)
        self._storage.outdate_traces()
        if self._counter is self._storage:  # or the counter would keep the old memory alive
            self._counter = source._storage
        self._storage, self._view, self._spec = source._storage, source._view, source._spec
        self._viewed, self._base = source._viewed, None
        if self._leaf is not None:
            self._storage.pinned = True

    @property
    def _version(self) -> int:
        return self._counter.version

    def detach(self) -> Tensor:
        """The same memory and version counter, with no history."""
        return self._alias()

    def detach_(self: Any) -> Tensor:
        if modes.tracer is not None:
            modes.tracer.before_change(self)
        self._edge = self._base = None
        return self

    def backward(
        self: Any,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensor | Iterable[Tensor] | None = None,
    ) -> None:
        """Adds this tensor's gradient to the `.grad` of every leaf that it was computed from."""
        backward(self, (gradient,), retain_graph, create_graph, inputs)

    def _hooked_history(self, name: str) -> Edge:
        edge = self._history()
        if edge is None:
            raise RuntimeError(f"{name}: the tensor does not require grad")
        if modes.tracer is not None:
            modes.tracer.note_hook(edge[0])
        return edge

    def _add_hook(self, hooks: dict[int, Any], hook: Any) -> RemovableHandle:
        outdate = self._storage.outdate_traces if self.is_leaf else None
        handle = RemovableHandle(hooks, outdate)
        hooks[handle.id] = hook
        if outdate is not None:
            outdate()
        return handle

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Calls `hook` with this tensor's gradient. What it returns, if anything, replaces the gradient."""
        node, index = self._hooked_history("register_hook")
        if node.hooks is None:
            node.hooks = {}
        return self._add_hook(node.hooks, (index, hook))

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Calls `hook` with this leaf, as soon as a backward pass has updated its `.grad`."""
        node, _ = self._hooked_history("register_post_accumulate_grad_hook")
        if not isinstance(node, Leaf):
            raise RuntimeError("register_post_accumulate_grad_hook: the tensor must be a leaf; use register_hook")
        return self._add_hook(node.after_hooks, hook)

    def retain_grad(self: Any) -> None:
        """Makes backward fill `.grad` although this tensor is not a leaf."""
        node, index = self._hooked_history("retain_grad")
        if not isinstance(node, Leaf):
            node.retained = {**(node.retained or {}), index: weakref.ref(self)}

    @property
    def retains_grad(self) -> bool:
        edge = self._history()
        return edge is not None and edge[1] in (edge[0].retained or ())


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad = parameter.grad.detach().zero_()
