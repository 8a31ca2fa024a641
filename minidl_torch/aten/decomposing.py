"""The operators that PyTorch should spell out in simpler ones, before minidl sees a graph."""

from collections.abc import Callable
from typing import Any

from torch._decomp import get_decompositions

from minidl_torch.aten.table import overloads

# Named one by one: PyTorch's own core table splits the CPU attention's forward and not its backward, which then gives
# wrong gradients.
_DECOMPOSED = """
    cudnn_batch_norm cudnn_batch_norm_backward
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For AOTAutograd."""
    return dict(get_decompositions(overloads(_DECOMPOSED)))
