"""The pass on Dynamo's graph, before AOTAutograd differentiates it."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional as F

_ADAPTIVE_POOLS = {F.adaptive_avg_pool1d: 1, F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}


def _arguments(input: Node, output_size: Any) -> tuple[Node, Any]:
    return input, output_size


def _global_pool_as_mean(node: Node, rank: int) -> None:
    """ATen takes the mean too, and then restrides a channels-last one with `as_strided`, which minidl leaves to it."""
    input, size = _arguments(*node.args, **node.kwargs)
    sizes = size if isinstance(size, list | tuple) else [size] * rank
    example = input.meta.get("example_value")
    if example is None or example.ndim != rank + 2 or not example.is_floating_point():
        return
    if len(sizes) == rank and all(isinstance(each, int) and each == 1 for each in sizes):
        node.target, node.args, node.kwargs = torch.mean, (input, tuple(range(2, rank + 2)), True), {}


def rewrite(gm: GraphModule) -> None:
    """Changes the graph in place, with the bodies of checkpoints and of users' functions."""
    for module in gm.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if node.op == "call_function" and node.target in _ADAPTIVE_POOLS:
                    _global_pool_as_mean(node, _ADAPTIVE_POOLS[node.target])
                elif str(node.target) == "minidl.convolution.default":  # a converted layer's, with ATen's arguments
                    node.target = torch.convolution
            module.recompile()
