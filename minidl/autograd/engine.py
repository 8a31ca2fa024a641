"""Runs a recorded graph backward."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from minidl.autograd.anomaly import checked_backward
from minidl.autograd.modes import ModeChange, modes
from minidl.autograd.tape import Edge, Leaf, Node
from minidl.core.errors import ShapeError
from minidl.core.switches import switches
from minidl.tensor.declaration import Tensor


def reachable(roots: Iterable[Edge], floor: int = -1) -> list[Node]:
    """The nodes behind `roots`, oldest first. Nodes older than `floor` are listed but not looked behind."""
    seen = {node for node, _ in roots}
    found = list(seen)
    for node in found:
        if node.sequence >= floor:
            for edge in node.edges:
                if edge is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    found.append(edge[0])
    return sorted(found, key=attrgetter("sequence"))


def _schedule(nodes: list[Node]) -> list[Node]:
    """Puts each leaf next to its oldest user, so that its gradient is final, and its hooks run, as early as can be."""
    order: dict[Node, None] = {}
    for node in nodes:
        if type(node) is not Leaf:
            for edge in node.edges:
                if edge is not None and type(edge[0]) is Leaf:
                    order[edge[0]] = None
            order[node] = None
    return list(order | dict.fromkeys(nodes))


def _leading_to(nodes: list[Node], targets: set[Node], floor: int) -> set[Node]:
    """The nodes that must run for the targets to get their gradients."""
    running: set[Node] = set()
    for node in nodes:
        if node.sequence >= floor and any(edge and (edge[0] in targets or edge[0] in running) for edge in node.edges):
            running.add(node)
    return running


def _run_hooks(node: Node, grads: list[Tensor | None]) -> None:
    for index, hook in tuple(node.hooks.values()) if node.hooks else ():
        grad = grads[index]
        if grad is not None and (changed := hook(grad)) is not None:
            if not isinstance(changed, Tensor) or changed._spec != grad._spec:
                given = changed._spec if isinstance(changed, Tensor) else changed
                raise ShapeError(f"a gradient hook must return None or a tensor of {grad._spec}, got {given!r}")
            grads[index] = changed
    for index, reference in node.retained.items() if node.retained else ():
        tensor, grad = reference(), grads[index]
        if tensor is not None and grad is not None:
            tensor._accumulate(grad)


def run_backward(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Sequence[Edge] | None = None,
    *,
    retain_graph: bool,
    create_graph: bool,
    floor: int = -1,
) -> list[Tensor | None]:
    """Returns the gradients at `targets`, or with no targets adds every leaf's gradient to its `.grad`.

    Nodes older than `floor` belong to an enclosing graph: they may be targets, but neither they nor their hooks run.
    """
    nodes = reachable([edge for edge, _ in seeds], floor)
    if modes.tracer is None and (runner := next(filter(None, map(attrgetter("runner"), nodes)), None)):
        options = {"retain_graph": retain_graph, "create_graph": create_graph}
        return runner(lambda: run_backward(seeds, targets, **options, floor=floor))
    found: dict[Node, list[Tensor | None]] = {node: [None] * node.result_count for node, _ in targets or ()}
    running = set(nodes) if targets is None else _leading_to(nodes, set(found), floor)
    wanted = running if targets is None else running | found.keys()
    for node in running:
        if node.released:
            raise RuntimeError(
                f"backward: trying to go through the graph a second time, but {node.name()} has freed its saved "
                "tensors; pass retain_graph=True to the first call"
            )
    if modes.tracer is not None:
        modes.tracer.before_backward(running, spends=not retain_graph)
    checks = switches.detect_anomaly
    pending: dict[Node, list[Tensor | None]] = {}

    def send(edge: Any, grad: Tensor) -> None:
        node, index = edge
        grads = pending.get(node)
        if grads is None:
            grads = pending[node] = [None] * node.result_count
        earlier = grads[index]
        grads[index] = grad if earlier is None else earlier + grad

    def visit(node: Node, grads: list[Tensor | None]) -> None:
        if (node.hooks or node.retained) and node.sequence >= floor:
            _run_hooks(node, grads)
        if node in found:
            found[node] = grads
        if node not in running:
            return
        edges = node.edges
        if not edges:
            node.backward(grads, ())
            return
        needed = [edge is not None and edge[0] in wanted for edge in edges]
        results = checked_backward(node, grads, needed, inner=floor >= 0) if checks else node.backward(grads, needed)
        for at, grad in enumerate(results):
            if grad is not None and needed[at]:
                send(edges[at], grad)
        if node.saved and not retain_graph:
            node.saved, node.released = None, True

    with ModeChange(grad_enabled=create_graph, autocast=()):
        for seed in seeds:
            send(*seed)
        for node in reversed(_schedule(nodes)):
            if node in pending:
                visit(node, pending.pop(node))
    return [found[node][index] for node, index in targets or ()]
