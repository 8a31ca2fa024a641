"""Runs minidl's programs on PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from minidl.core.program import Program
from minidl_torch.execution.card import Card, Rehearsal
from minidl_torch.execution.host import HostExecutable
from minidl_torch.execution.request import Request
from minidl_torch.execution.routine import CardExecutable
from minidl_torch.execution.stash import Place, Stash
from minidl_torch.execution.tensors import Strides, stand_in

__all__ = ["Executable", "Place", "Rehearsal", "Stash", "Strides", "executable", "stand_in"]


class Executable(Protocol):
    def __call__(self, inputs: list[torch.Tensor]) -> list[Any]:
        """May empty the list as it goes, so that an input which nobody else holds is freed after its last use."""

    def rehearse(self, inputs: list[torch.Tensor], rehearsal: Rehearsal) -> list[Any]:
        """Gets ready for inputs in these strides, and returns meta tensors in the outputs'. It runs nothing."""


def card_of(device: torch.device) -> Card | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f"minidl runs on 'cpu' and 'cuda' tensors, got {device}")
    from minidl_torch.execution.cuda import cuda_card

    return cuda_card(torch.cuda.current_device() if device.index is None else device.index)


def executable(
    program: Program,
    device: torch.device,
    strides: Sequence[Strides | None] | None = None,
    replay: bool = False,
    stashed: int | None = None,
    places: tuple[Place, ...] = (),
) -> Executable:
    """The program as a function of tensors on `device`, which have its inputs' shapes and dtypes, and any strides.

    Outputs are new tensors with no history. Each has its `strides`, which must not overlap, or ours where those are
    None. With `replay`, a card's launches are recorded as CUDA graphs. `Request` explains the rest.
    """
    wanted = tuple(None if each is None else tuple(each) for each in strides or [None] * len(program.outputs))
    request, card = Request(program, wanted, replay, stashed, places), card_of(device)
    return HostExecutable(request) if card is None else CardExecutable(card, request)
