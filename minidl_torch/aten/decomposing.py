"""The operators that PyTorch should spell out in simpler ones, before minidl sees a graph."""

from collections.abc import Callable
from typing import Any

from minidl_torch.aten import attention
from minidl_torch.aten.table import overloads
from minidl_torch.internals import get_decompositions

# Named one by one: PyTorch's own core table splits the CPU attention's forward and not its backward, which then gives
# wrong gradients.
_DECOMPOSED = """
    cudnn_batch_norm cudnn_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward log_sigmoid_forward
    log_sigmoid_backward
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For AOTAutograd."""
    return dict(get_decompositions(overloads(_DECOMPOSED))) | attention.decompositions()
