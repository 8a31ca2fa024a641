"""`backward` and `grad`: their arguments, checked and handed to the engine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from minidl.autograd.engine import run_backward
from minidl.autograd.modes import ModeChange
from minidl.autograd.rules import filled
from minidl.autograd.tape import Edge, Leaf
from minidl.core.errors import ShapeError
from minidl.tensor.declaration import Tensor


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def _edges(name: str, label: str, tensors: tuple[Tensor, ...]) -> list[Edge]:
    if not tensors:
        raise ValueError(f"{name}: {label} must hold at least one tensor")
    edges = []
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: {label} takes tensors, got {type(tensor).__name__}")
        edge = tensor._history()
        if edge is None:
            raise RuntimeError(
                f"{name}: element {position} of {label} does not require grad and does not have a grad_fn"
            )
        edges.append(edge)
    return edges


def _seeds(name: str, label: str, outputs: Any, grads: Any) -> list[tuple[Edge, Tensor]]:
    outputs = _as_tuple(outputs)
    edges = _edges(name, label, outputs)
    grads = (None,) * len(outputs) if grads is None else _as_tuple(grads)
    if len(grads) != len(outputs):
        raise ValueError(f"{name}: got {len(outputs)} {label} and {len(grads)} gradients for them")
    seeds = []
    for output, edge, seed in zip(outputs, edges, grads, strict=True):
        if seed is None:
            if output.numel() != 1:
                raise ShapeError(
                    f"{name}: grad can be implicitly created only for scalar outputs, got shape {output.shape}; "
                    "reduce it, or pass a gradient of that shape"
                )
            seed = filled(output, output.shape, 1)
        elif not isinstance(seed, Tensor):
            raise TypeError(f"{name}: a gradient must be a tensor or None, got {type(seed).__name__}")
        elif seed.shape != output.shape or seed._backend is not output._backend:
            raise ShapeError(
                f"{name}: an output of shape {output.shape} on {output.device} needs a gradient like it, "
                f"got {seed.shape} on {seed.device}"
            )
        seeds.append((edge, seed._cast(output.dtype)))
    return seeds


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Adds the gradients of `tensors` to the `.grad` of every leaf behind them, or of `inputs` only."""
    seeds = _seeds("backward", "tensors", tensors, grad_tensors)
    retain_graph = create_graph if retain_graph is None else retain_graph
    endings: dict[Any, Any] = {}
    with ModeChange(after_backward=endings):
        if inputs is None:
            run_backward(seeds, retain_graph=retain_graph, create_graph=create_graph)
        else:
            _accumulate_into(inputs, seeds, retain_graph, create_graph)
    for ending in endings.values():
        ending()


def _accumulate_into(inputs: Any, seeds: list[tuple[Edge, Tensor]], retain_graph: bool, create_graph: bool) -> None:
    chosen = tuple({id(tensor): tensor for tensor in _as_tuple(inputs)}.values())
    targets = _edges("backward", "inputs", chosen)
    grads = run_backward(seeds, targets, retain_graph=retain_graph, create_graph=create_graph)
    with ModeChange(grad_enabled=create_graph):
        for tensor, (node, _), found in zip(chosen, targets, grads, strict=True):
            if isinstance(node, Leaf):
                node.backward((found,), ())
            elif found is not None and not tensor.retains_grad:
                tensor._accumulate(found)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradients of `outputs` with respect to `inputs`, and leaves every `.grad` alone."""
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported; use backward to fill .grad")
    seeds = _seeds("grad", "outputs", outputs, grad_outputs)
    chosen = _as_tuple(inputs)
    retain_graph = create_graph if retain_graph is None else retain_graph
    grads = run_backward(seeds, _edges("grad", "inputs", chosen), retain_graph=retain_graph, create_graph=create_graph)
    results = []
    with ModeChange(grad_enabled=create_graph):
        for position, (tensor, found) in enumerate(zip(chosen, grads, strict=True)):
            if found is None and materialize_grads:
                found = filled(tensor, tensor.shape, 0)
            elif found is None and not allow_unused:
                raise RuntimeError(
                    f"grad: input {position} appears to not have been used in the graph; "
                    "pass allow_unused=True to get None for it"
                )
            results.append(None if found is None else found._lazy_copy(found._strides_of_copy()))
    return tuple(results)
