"""Runs minidl's programs on PyTorch's tensors."""

from collections.abc import Callable, Sequence

import torch

from minidl.core.program import Program
from minidl_torch.execution.host import HostExecutable
from minidl_torch.execution.tensors import Strides

__all__ = ["Executable", "Strides", "executable"]

# It empties the list of inputs as it goes, so that one which nobody else holds is freed after its last use.
Executable = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def executable(program: Program, device: torch.device, strides: Sequence[Strides | None] | None = None) -> Executable:
    """The program as a function of tensors on `device`, which have its inputs' shapes and dtypes, and any strides.

    Outputs are new tensors with no history. Each has its `strides`, which must not overlap, or ours where those are
    None. On a card, float32 products follow PyTorch's TF32 switches at each call, whatever the program's precisions.
    """
    wanted = [None] * len(program.outputs) if strides is None else list(strides)
    return HostExecutable(program, wanted)
