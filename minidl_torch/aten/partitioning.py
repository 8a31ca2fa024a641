"""What a forward graph saves, and what its backward graph computes again."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from minidl_torch.aten import attention, saving
from minidl_torch.internals import functorch_settings, min_cut_partition


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`. PyTorch's own makes the cut, once the graph suits minidl's kernels."""
    for apply_pass in (*saving.PASSES, attention.save_noise):
        apply_pass(joint.graph)
    # CSE would import all of Inductor, for a second or two. Our kernels compute a value again
    # however far apart its uses lie.
    with functorch_settings(cse=False, ban_recompute_used_far_apart=False):
        return min_cut_partition(joint, inputs, **options)
