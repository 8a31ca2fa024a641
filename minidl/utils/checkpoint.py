"""Saving memory by computing part of a forward pass again during backward."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

from minidl.autograd.engine import reachable, run_backward
from minidl.autograd.modes import ModeChange, modes
from minidl.autograd.tape import Edge, Gradients, Node, Saved, next_sequence
from minidl.core.primitives import Concat
from minidl.core.registry import current_backend
from minidl.namespaces import missing_names
from minidl.ops.generator import replayable_draws
from minidl.tensor import Tensor, apply
from minidl.tracing import is_tracing
from minidl.tracing.declarations import has_values
from minidl.tracing.trees import flatten, unflatten

__all__ = ["checkpoint", "checkpoint_sequential"]


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten(value, tensors)
    return tensors


def _opaque(tensor: Tensor) -> Tensor:
    """A copy with the same history that fusion cannot see through, or it would keep the first call's results."""
    if not tensor.ndim or type(tensor) is not Tensor:
        return tensor
    (copy,) = apply(Concat(0, opaque=True), tensor.detach())
    return copy._restride(tensor._strides_of_copy())._alias(tensor._history())


class CheckpointBackward(Node):
    """Stands for all the nodes that one call recorded, which are numbered from `floor`, and records them again."""

    def __init__(self, call: Callable[[], Any], floor: int, roots: list[Edge]) -> None:
        inner = [node for node in reachable(roots, floor) if node.sequence >= floor]
        outer = [edge for node in inner for edge in node.edges if edge is not None and edge[0].sequence < floor]
        super().__init__(list(dict.fromkeys(outer)))
        self.call: Any = call
        self.floor = floor

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        for saved in (self.saved or {}).values():
            saved.unpack(self, None)  # raises if an argument was changed since the first call
        edges = [output._history() for output in _tensors_in(self.call())]
        seeds: Any = [(edge, grad) for edge, grad in zip(edges, grads, strict=True) if grad is not None]
        targets: Any = [edge for edge, wanted in zip(self.edges, needed, strict=True) if wanted]
        higher = modes.grad_enabled
        found = iter(run_backward(seeds, targets, retain_graph=higher, create_graph=higher, floor=self.floor))
        return [next(found) if wanted else None for wanted in needed]

    def release(self) -> None:
        self.call, self.saved, self.released = None, None, True


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, of which backward keeps only the arguments, and runs the rest again.

    It always works as PyTorch's `use_reentrant=False` does.
    """
    if not modes.grad_enabled or not has_values():
        return function(*args, **kwargs)
    recording = ModeChange(grad_enabled=True, autocast=modes.autocast)
    tensors: list[Tensor] = []
    given = flatten((args, kwargs), tensors)
    backend = tensors[0]._backend if tensors else current_backend()
    draws = replayable_draws(backend) if preserve_rng_state else nullcontext

    def again() -> Any:
        with recording, draws():
            if not is_tracing():
                return function(*args, **kwargs)
            copied_args, copied_kwargs = unflatten(given, map(_opaque, tensors))
            return function(*copied_args, **copied_kwargs)

    arguments = dict(enumerate(map(Saved, tensors)))
    outputs: list[Tensor] = []
    floor = next_sequence()
    structure = flatten(function(*args, **kwargs), outputs)
    made = {at: edge for at, item in enumerate(outputs) if (edge := item._history()) and edge[0].sequence >= floor}
    node = CheckpointBackward(again, floor, list(made.values()))
    node.result_count, node.saved = len(outputs), arguments
    return unflatten(structure, (item._alias((node, at)) if at in made else item for at, item in enumerate(outputs)))


def _in_turn(functions: Iterable[Callable[[Any], Any]], input: Any) -> Any:
    return reduce(lambda value, function: function(value), functions, input)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Runs a `Sequential`, or a list of layers, in equal segments, of which all but the last are checkpoints."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: segments must be from 1 to {len(layers)}, got {segments}")
    length = len(layers) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        segment = partial(_in_turn, layers[start : start + length])
        input = checkpoint(segment, input, preserve_rng_state=preserve_rng_state)
    return _in_turn(layers[last:], input)


__getattr__ = missing_names(globals())
