"""Where each output of a graph comes from. One that is a view of an input, or of another output, stays a view."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from minidl_torch.aten.fakes import is_dense
from minidl_torch.aten.table import aten

Step = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Source(NamedTuple):
    """An output is the tensor of `base`, seen through `views`. Those are nodes, and the first is applied first."""

    base: Node
    views: tuple[Node, ...]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, aten.copy_.default)


def source_of(node: Node) -> Source:
    views = []
    while node.op == "call_function" and is_view(node):
        if node.target is not aten.copy_.default:  # which gives its target
            views.append(node)
        node = node.all_input_nodes[0]
    return Source(node, tuple(reversed(views)))


def find_sources(outputs: dict[int, Node], free: Collection[int]) -> dict[int, Source]:
    """For tensors, by position. A view is itself the program's output if it is dense and has its memory to itself."""
    sources = {node: source_of(node) for node in outputs.values()}
    sharers = Counter(source.base for source in sources.values())
    exact = {node for at, node in outputs.items() if at not in free}
    for node, (base, views) in sources.items():
        if views and base.op == "call_function" and sharers[base] == 1:
            fake = node.meta["val"]
            if is_dense(fake) or (node not in exact and 0 not in map(_plain, fake.stride())):
                sources[node] = Source(node, ())
    return {at: sources[node] for at, node in outputs.items()}


def _plain(stride: Any) -> int | None:
    return stride if isinstance(stride, int) else None


def view_steps(views: Sequence[Node], lookup: Callable[[Node], Any]) -> tuple[Step, ...]:
    """Calls that take the views of a real tensor. One with minidl's strides may need a copy for `view`."""
    steps: list[Step] = []
    for node in views:
        reshapes = node.target in (aten.view.default, aten._unsafe_view.default)
        function: Any = torch.reshape if reshapes else node.target
        steps.append((function, tuple(map_arg(node.args[1:], lookup)), dict(map_arg(node.kwargs, lookup))))
    return tuple(steps)
