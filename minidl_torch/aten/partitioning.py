"""What a forward graph saves, and what its backward graph computes again."""

from collections.abc import Sequence
from typing import Any

from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`."""
    return min_cut_rematerialization_partition(joint, inputs, **options)
