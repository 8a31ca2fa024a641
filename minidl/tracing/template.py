"""The tape that a trace recorded, kept with program values where it had saved tensors.

Backward fills it with the real tensors, and runs the ordinary engine on it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from minidl.autograd.engine import reachable, run_backward
from minidl.autograd.function import FunctionNode
from minidl.autograd.modes import modes, no_grad
from minidl.autograd.nodes import PrimitiveNode, ViewNode
from minidl.autograd.tape import Edge, Gradients, Node, Saved, next_sequence
from minidl.core.primitives import Pointwise, Reduce
from minidl.core.program import Value
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tracing.programs import live_nodes, values_to_keep
from minidl.tracing.tracer import Tracer


def _converted(item: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_converted(part, kind, convert) for part in item)
    return convert(item) if isinstance(item, kind) else item


def _copy_tape(
    nodes: Sequence[Node],
    roots: Sequence[Edge | None],
    outside: dict[Edge, Edge],
    convert_saved: Callable[[Any], Any],
    convert_attribute: Callable[[Any], Any],
) -> tuple[list[Node], list[Edge | None]]:
    copies: dict[Node, Node] = {}

    def moved(edge: Edge | None) -> Edge | None:
        if edge is None:
            return None
        return (copies[edge[0]], edge[1]) if edge[0] in copies else outside.get(edge)

    for node in nodes:
        twin = copy.copy(node)
        twin.sequence, twin.edges, twin.retained = next_sequence(), [moved(edge) for edge in node.edges], None
        twin.saved = {key: convert_saved(saved) for key, saved in (node.saved or {}).items()}
        if isinstance(twin, FunctionNode):
            twin.ctx = copy.copy(twin.ctx)
            vars(twin.ctx).update({name: convert_attribute(item) for name, item in vars(twin.ctx).items()})
        copies[node] = twin
    return list(copies.values()), [moved(root) for root in roots]


class Storing(Node):
    """A node that knows which of its saved tensors its backward pass needs in memory, and not as a formula."""

    def stored_keys(self) -> Iterable[Any]:
        raise NotImplementedError


def _stored(node: Node) -> Iterable[Any]:
    saved = node.saved or {}
    if isinstance(node, Storing):
        return [saved[key] for key in node.stored_keys()]
    return (
        saved.values() if isinstance(node, PrimitiveNode) and not isinstance(node.primitive, Pointwise | Reduce) else ()
    )


class Template:
    """The tape behind a trace's outputs. `outside` are the edges by which gradients leave it.

    `at_hand` are the values that are in memory anyway.
    """

    def __init__(
        self, tracer: Tracer, is_outside: Callable[[Node], bool], outputs: Sequence[Tensor], at_hand: Collection[Value]
    ) -> None:
        roots = [output._history() for output in outputs]
        behind = reachable([root for root in roots if root], tracer.floor)
        dead: set[Node] = set()  # the trace ran backward through these itself
        useful = set(filter(is_outside, behind))
        inner = [node for node in behind if node not in useful]
        for node in inner:
            sources = [edge[0] for edge in node.edges if edge]
            if node.released or not dead.isdisjoint(sources):
                dead.add(node)
            elif not useful.isdisjoint(sources):
                useful.add(node)
        roots = [root if root and root[0] in useful else None for root in roots]
        inner = [node for node in reachable([root for root in roots if root], tracer.floor) if node in useful]
        inner = [node for node in inner if not is_outside(node)]
        edges = [*roots, *(edge for node in inner for edge in node.edges)]
        self.outside = list({edge: None for edge in edges if edge and is_outside(edge[0])})
        self.saved: list[tuple[Value, Saved]] = []  # what the nodes had saved
        needed: dict[Value, None] = {}

        def value_of(tensor: Tensor) -> Value:
            value = tracer.read(tensor)
            needed[value] = None
            return value

        def freeze(saved: Saved) -> Value | Saved:
            if saved.counter.version != saved.version:
                return saved  # stays, to raise its error if backward ever asks for it
            value = value_of(saved.storage.tensor(saved.view, saved.spec))
            self.saved.append((value, saved))
            return value

        self._exits = [(Node(()), 0) for _ in self.outside]
        exits: dict[Edge, Edge] = dict(zip(self.outside, self._exits, strict=True))
        self._nodes, self.roots = _copy_tape(
            inner, roots, exits, freeze, lambda item: _converted(item, Tensor, value_of)
        )
        self.has_hooks = any(node.hooks for node in inner)
        self.stored: set[Any] = {value for node in self._nodes for value in _stored(node)}
        self.kept = values_to_keep(tracer.nodes, needed, self.stored, at_hand)
        self._recomputed = live_nodes(tracer.nodes, needed, set(self.kept))

    def release(self) -> None:
        """Lets go of the traced call's own tensors and nodes."""
        self.saved, self.outside = [], []

    def backward(self, kept: Sequence[Tensor], grads: Gradients, edges: Sequence[Edge | None]) -> list[Tensor | None]:
        """The gradients along `edges`, which take the place of `outside`."""
        seeds = [(at, grad) for at, grad in enumerate(grads) if grad is not None]
        known = dict(zip(self.kept, kept, strict=True))
        with no_grad():
            for primitive, operands, results in self._recomputed:
                given = [known[operand] if isinstance(operand, Value) else operand for operand in operands]
                known.update(zip(results, apply(primitive, *given, backend=seeds[0][1]._backend), strict=True))
        # Each exit gets a node of its own, since one tensor may have been passed twice.
        exits = {old: (ViewNode(edge, ()), 0) for old, edge in zip(self._exits, edges, strict=True) if edge}
        floor = next_sequence()
        _, roots = _copy_tape(
            self._nodes,
            self.roots,
            dict(exits.items()),
            lambda value: Saved(known[value]) if isinstance(value, Value) else value,
            lambda item: _converted(item, Value, known.__getitem__),
        )
        known.clear()
        return run_backward(
            [(root, grad) for at, grad in seeds if (root := roots[at])],
            [exits.get(old, old) for old in self._exits],
            retain_graph=modes.grad_enabled,
            create_graph=modes.grad_enabled,
            floor=floor,
        )
