"""What a backend provides: six methods on buffers that the core never looks inside."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core.primitives import Check, Permute, Pointwise, Primitive, Reshape, Slice, View
from minidl.core.program import Program, Value

Buffer = Any
Executable = Callable[..., tuple[Buffer, ...]]

# The core holds work back in a compiled call. Each of these hands a thread's over, and is told what for.
holders: list[Callable[[str], None]] = []


def release_held_work(what: str) -> None:
    """For a backend's own objects, such as an event, that must come after all that the user's code has done so far."""
    for release in holders:
        release(what)


class Backend(ABC):
    name: str
    device_type: str = "cpu"  # what `tensor.device.type` says
    runs_checks: bool = False  # whether `run` and `compile` take `Check`; for any other the core stands in
    runs_attention: bool = False  # whether they take `Attention` and its gradient; any other gets their compositions
    runs_resampling: bool = False  # likewise for `Resample`

    @property
    def takes_checks_in_programs(self) -> bool:
        return self.runs_checks or type(self).compile is Backend.compile

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Buffer:
        """A buffer with the array's values. A host backend may share the array's memory."""

    @abstractmethod
    def to_host(self, buffer: Buffer) -> np.ndarray:
        """The buffer's values, once they are computed. A host backend may share the buffer's memory."""

    @abstractmethod
    def run(self, primitive: Primitive, *operands: Buffer) -> tuple[Buffer, ...]:
        """Runs a primitive on operands that its `infer` has accepted."""

    @abstractmethod
    def write(self, target: Buffer, source: Buffer, region: Slice | None = None) -> None:
        """Copies `source` into `target`, or into its `region`. Dtypes and shapes agree; the two may overlap."""

    def compile(self, program: Program) -> Executable:
        """Returns a function from the program's input buffers to its output buffers."""
        return Interpreter(self, program)

    def synchronize(self) -> None:  # noqa: B027 - a backend that never runs ahead has nothing to wait for
        """Waits until all work given so far is done, and raises what its checks found."""


class Interpreter:
    """Runs a program one primitive at a time, and drops each buffer after its last use."""

    def __init__(self, backend: Backend, program: Program) -> None:
        self.backend, self.program = backend, program
        kept = (*program.outputs, *(write.source for write in program.writes))
        last_use = {
            value: step
            for step, node in enumerate(program.nodes)
            for value in (*node.operands, *node.results)
            if isinstance(value, Value)
        }
        dropped: list[list[Value]] = [[] for _ in program.nodes]
        for value in last_use.keys() - {*kept, *program.inputs}:
            dropped[last_use[value]].append(value)
        self.steps = [(*node, dead) for node, dead in zip(program.nodes, dropped, strict=True)]
        # What leaves the program must not change when an input, or another output, is written. So each takes memory
        # that a node made and no other has taken, or else is copied.
        makers = (node for node in program.nodes if not isinstance(node.primitive, View | Check))
        free = {value for node in makers for value in node.results}
        rearranged = {
            node.results[0]: node.operands[0] for node in program.nodes if isinstance(node.primitive, Reshape | Permute)
        }
        self.kept: list[tuple[Value, Primitive | None]] = []
        for value in kept:
            owner: Any = value
            while owner in rearranged:
                owner = rearranged[owner]
            self.kept.append((value, None if owner in free else Pointwise("cast", value.spec.dtype)))
            free.discard(owner)

    def __call__(self, *inputs: Buffer) -> tuple[Buffer, ...]:
        run, program = self.backend.run, self.program
        buffers: dict[Any, Buffer] = dict(zip(program.inputs, inputs, strict=True))
        for primitive, operands, results, dropped in self.steps:
            if type(primitive) is Check:
                primitive.verify(*[self.backend.to_host(buffers[operand]) for operand in operands])
                buffers[results[0]] = buffers[operands[0]]
            else:  # a number is no key of `buffers`, so it stands for itself
                buffers.update(zip(results, run(primitive, *map(buffers.get, operands, operands)), strict=True))
            for value in dropped:
                del buffers[value]
        kept = [buffers[value] if copy is None else run(copy, buffers[value])[0] for value, copy in self.kept]
        if program.atomic:
            self.backend.synchronize()
        for write, source in zip(program.writes, kept[len(program.outputs) :], strict=True):
            self.backend.write(buffers[write.target], source)
        return tuple(kept[: len(program.outputs)])
