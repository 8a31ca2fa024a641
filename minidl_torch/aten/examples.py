"""Reading the example values with which Dynamo describes its graph."""

from typing import Any

from torch.fx import Graph, Node

from minidl_torch.aten.support import why_not_tensors
from minidl_torch.internals import FakeTensor


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_plain(value: Any) -> bool:
    """A float tensor that minidl could take: no subclass, and none that `torch.func` has wrapped."""
    return type(value) is FakeTensor and value.is_floating_point() and why_not_tensors([value]) is None


def has_tangents(graph: Graph) -> bool:
    """Whether it takes forward-mode derivatives."""
    return any("_make_dual" in str(node.target) for node in graph.nodes)
