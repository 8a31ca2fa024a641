"""The pass on Dynamo's graph, before AOTAutograd differentiates it."""

from torch.fx import GraphModule


def rewrite(gm: GraphModule) -> None:
    """Changes the graph in place."""
