"""A program, and how its caller wants it run."""

from typing import NamedTuple

from minidl.core.program import Program
from minidl_torch.execution.stash import Place
from minidl_torch.execution.tensors import Strides


class Request(NamedTuple):
    program: Program
    strides: tuple[Strides | None, ...]  # of each output
    replay: bool = False
    # So many of the last outputs are returned as the bundles that hold them, and then the `Stash` that says where.
    stashed: int | None = None
    places: tuple[Place, ...] = ()  # the last inputs are not passed, but lie there in the others

    @property
    def passed(self) -> int:
        return len(self.program.inputs) - len(self.places)

    @property
    def returned(self) -> int:
        return len(self.program.outputs) - (self.stashed or 0)
