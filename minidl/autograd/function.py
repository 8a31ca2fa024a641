"""Operations whose backward is written by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minidl.autograd.anomaly import note_origin
from minidl.autograd.modes import modes, no_grad
from minidl.autograd.rules import filled, sum_to
from minidl.autograd.tape import Barrier, Edge, Gradients, Node, Saved
from minidl.core.errors import ShapeError
from minidl.core.spec import Spec, broadcast_shapes
from minidl.core.switches import switches
from minidl.tensor.declaration import Tensor


class FunctionCtx:
    """What `forward` leaves for `backward`. It takes any other attribute too."""

    needs_input_grad: tuple[bool, ...] = ()
    saved_tensors: tuple[Any, ...] = ()
    _dirty: tuple[Tensor, ...] = ()
    _non_differentiable: tuple[Tensor, ...] = ()
    _materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"save_for_backward: takes tensors or None, got {type(tensor).__name__}")
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize_grads = value

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...


class FunctionNode(Node):
    def __init__(
        self, function: type[Function], ctx: FunctionCtx, edges: Sequence[Edge | None], args: Sequence[Any]
    ) -> None:
        super().__init__(edges)
        self.function, self.ctx = function, ctx
        self.specs = [arg._spec if isinstance(arg, Tensor) else None for arg in args]
        self.result_specs: list[Spec | None] = []
        # For each saved tensor, its history: the number of a result, of an operand, or neither.
        self.origins: list[tuple[int | None, int | None]] = []

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def record(self, args: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """Gives the results this node as their history, and saves what the context asked for."""
        ctx = self.ctx
        self.result_count = len(results)
        self.result_specs = [result._spec if isinstance(result, Tensor) else None for result in results]
        constant, dirty = set(map(id, ctx._non_differentiable)), set(map(id, ctx._dirty))
        operand_numbers = {id(arg): index for index, arg in enumerate(args)}
        result_numbers, recorded = {}, []
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and result.dtype.is_floating_point and id(result) not in constant:
                if id(result) in dirty:
                    result._check_writable()
                    result._rebase((self, index))
                    result_numbers[id(result)] = index
                else:
                    if id(result) not in operand_numbers:
                        result_numbers[id(result)] = index
                    result = result._alias((self, index))
            elif isinstance(result, Tensor) and result.requires_grad:
                result = result.detach()
            recorded.append(result)
        tensors = ctx.saved_tensors
        self.saved = {index: Saved(tensor) for index, tensor in enumerate(tensors) if tensor is not None}
        self.origins = [(result_numbers.get(id(tensor)), operand_numbers.get(id(tensor))) for tensor in tensors]
        ctx.saved_tensors = ctx._dirty = ctx._non_differentiable = ()
        if switches.detect_anomaly:
            note_origin(self, recorded)
        return tuple(recorded)

    def _unpack(self, index: int) -> Tensor | None:
        if not self.saved or index not in self.saved:
            return None
        result, operand = self.origins[index]
        edge = (self, result) if result is not None else None if operand is None else self.edges[operand]
        return self.saved[index].unpack(self, edge)

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        ctx = self.ctx
        if ctx._materialize_grads and len(grads) > 1:
            like = next(grad for grad in grads if grad is not None)
            grads = [
                filled(like, spec.shape, 0, spec.dtype) if grad is None and spec is not None else grad
                for grad, spec in zip(grads, self.result_specs, strict=True)
            ]
        ctx.saved_tensors, ctx.needs_input_grad = tuple(map(self._unpack, range(len(self.origins)))), tuple(needed)
        try:
            returned = self.function.backward(ctx, *grads)
        finally:
            ctx.saved_tensors = ()
        results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if len(results) < len(needed) or any(extra is not None for extra in results[len(needed) :]):
            raise RuntimeError(f"{self.name()}: must return {len(needed)} gradients, got {len(results)}")
        return [self._checked(results[at], at) if need else None for at, need in enumerate(needed)]

    def _checked(self, grad: Any, position: int) -> Tensor | None:
        spec = self.specs[position]
        if grad is None or spec is None:
            return None
        if not isinstance(grad, Tensor):
            raise TypeError(f"{self.name()}: gradient {position} must be a tensor or None, got {type(grad).__name__}")
        if grad._spec != spec and broadcast_shapes(self.name(), grad.shape, spec.shape) != grad.shape:
            raise ShapeError(f"{self.name()}: gradient {position} must have shape {spec.shape}, got {grad.shape}")
        return sum_to(grad, spec)


class Function:
    """Subclass it with static `forward(ctx, ...)` and `backward(ctx, *grads)` methods, and call `apply`."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None  # if given, `forward` takes no context

    @classmethod
    def apply(cls, *args: Any) -> Any:
        recording = modes.grad_enabled
        edges = [arg._history() if recording and isinstance(arg, Tensor) else None for arg in args]
        ctx = FunctionCtx()
        ctx.needs_input_grad = tuple([edge is not None for edge in edges])
        modes.grad_enabled = False
        try:
            if cls.setup_context is None:
                returned = cls.forward(ctx, *args)
            else:
                returned = cls.forward(*args)
                cls.setup_context(ctx, args, returned)
        finally:
            modes.grad_enabled = recording
        if not any(edges):
            return returned
        node = FunctionNode(cls, ctx, edges, args)
        return node.record(args, returned) if isinstance(returned, tuple) else node.record(args, (returned,))[0]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that cannot be differentiated, so that trying to is an error and not a wrong answer."""

    def refusal() -> Exception:
        return RuntimeError(f"{backward.__qualname__} is marked @once_differentiable and was differentiated twice")

    @functools.wraps(backward)
    def call(ctx: FunctionCtx, *grads: Any) -> Any:
        with no_grad():
            returned = backward(ctx, *grads)
        edges = [tensor._history() for tensor in (*grads, *ctx.saved_tensors) if isinstance(tensor, Tensor)]
        if not modes.grad_enabled or not any(edges):
            return returned
        results = returned if isinstance(returned, tuple) else (returned,)
        return tuple(
            item._alias((Barrier(refusal, edges), 0)) if isinstance(item, Tensor) else item for item in results
        )

    return call
