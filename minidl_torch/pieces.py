"""Cuts an ATen graph into regions, which minidl runs, and the pieces between them, which PyTorch runs."""

import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from minidl_torch.aten import why_unsupported
from minidl_torch.aten.fakes import tensors_in
from minidl_torch.aten.outputs import is_view
from minidl_torch.internals import writes_to_an_argument


@dataclass(eq=False)
class Piece:
    is_ours: bool
    device: torch.device | None = None  # of a region's results; one that only works out sizes has none
    nodes: list[Node] = field(default_factory=list)

    def inputs(self) -> list[Node]:
        inside = set(self.nodes)
        used = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        return [node for node in used if node not in inside and node.op != "get_attr"]

    def outputs(self) -> list[Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]

    def module(self, root: GraphModule) -> GraphModule:
        """From `inputs` to `outputs`. It has its own references to the constants that it uses."""
        graph, copies = Graph(), {}
        for node in self.inputs():
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in self.nodes:
            for constant in node.all_input_nodes:
                if constant not in copies:
                    copies[constant] = graph.node_copy(constant)
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.outputs()])
        return GraphModule(root, graph)


def calls_of(gm: GraphModule) -> list[Node]:
    return [node for node in gm.graph.nodes if node.op.startswith("call_")]


def unsupported_nodes(gm: GraphModule) -> dict[Node, str]:
    """Each with the reason."""
    return {node: reason for node in calls_of(gm) if (reason := why_unsupported(node))}


def with_promised_strides(gm: GraphModule, unsupported: Collection[Node], visible: Iterable[Node]) -> set[Node]:
    """The nodes whose strides matter: PyTorch's operators, or the code after the graph, see them or a view of them."""
    found = set(visible)
    for node in reversed(gm.graph.nodes):
        if node in unsupported:
            found.update(node.all_input_nodes)
        elif node in found and node.op == "call_function" and is_view(node):
            found.add(node.all_input_nodes[0])
    return found


class _Cutter:
    """Takes nodes in order. One region is open, and PyTorch's nodes go before it if they can, and else wait after it.

    So it ends only when a node of ours needs one that waits. Moving nodes any further would undo the order in which
    the partitioner has put each recomputed value next to its use.
    """

    def __init__(self) -> None:
        self.pieces = [Piece(False), Piece(True), Piece(False)]
        self.homes: dict[Node, Piece] = {}
        self.ordered = False  # whether the open region, or a node that waits, writes to an input

    def end_region(self) -> None:
        self.pieces += [Piece(True), Piece(False)]
        self.ordered = False

    def add(self, node: Node, is_ours: bool) -> None:
        sources = [self.homes.get(source) for source in node.all_input_nodes]
        writes = writes_to_an_argument(node.target)
        before, region, waiting = self.pieces[-3:]
        if node.target is operator.getitem and sources[0]:
            home = sources[0]
        elif is_ours:
            device = next((tensor.device for tensor in tensors_in(node.meta.get("val"))), None)
            is_elsewhere = device and region.device and device != region.device
            if is_elsewhere or waiting in sources or (waiting.nodes and (writes or self.ordered)):
                self.end_region()
            home = self.pieces[-2]
            home.device = home.device or device
        else:  # PyTorch's nodes keep their order, since they may draw random numbers
            home = waiting if waiting.nodes or region in sources or writes or self.ordered else before
        self.ordered |= writes
        home.nodes.append(node)
        self.homes[node] = home


def cut(gm: GraphModule, unsupported: Mapping[Node, str]) -> list[Piece]:
    cutter = _Cutter()
    for node in calls_of(gm):
        cutter.add(node, node not in unsupported)
    return [piece for piece in cutter.pieces if piece.nodes]
