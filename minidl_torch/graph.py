"""An ATen graph as a function that runs its pieces in turn."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidl_torch.aten.fakes import SYMBOLIC, tensors_in
from minidl_torch.execution import Rehearsal, stand_in
from minidl_torch.pieces import cut, with_promised_strides
from minidl_torch.region import Hints, Region


def inputs_of(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))


def outputs_of(gm: GraphModule) -> list[Any]:
    """Nodes, and constants such as None."""
    return list(gm.graph.output_node().args[0])


def has_fixed_sizes(gm: GraphModule) -> bool:
    values = [node.meta.get("val") for node in gm.graph.nodes]
    tensors = [tensor for value in values for tensor in tensors_in(value) if tensor.layout == torch.strided]
    numbers = [*values, *(number for tensor in tensors for number in (*tensor.shape, *tensor.stride()))]
    return not any(isinstance(number, SYMBOLIC) for number in numbers)


def stand_in_for(node: Node) -> Any:
    """What PyTorch promises that the node will be, in a graph of fixed sizes."""
    fake = node.meta.get("val")
    is_plain = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return stand_in(fake.shape, fake.stride(), fake.dtype) if is_plain else fake


class _InPyTorch:
    def __init__(self, gm: GraphModule) -> None:
        self.gm = gm

    def __call__(self, inputs: list[Any]) -> list[Any]:
        return self.gm.forward(*inputs)

    def rehearse(self, inputs: list[Any], rehearsal: Rehearsal) -> list[Any]:
        return list(map(stand_in_for, outputs_of(self.gm)))


class CompiledGraph:
    """Values have numbered slots: the inputs, the constants among the outputs, and then each piece's outputs."""

    def __init__(
        self,
        gm: GraphModule,
        unsupported: Mapping[Node, str],
        visible: Collection[Node],
        resident: Collection[str],
        like: Mapping[Node, torch.Tensor],
        replay: bool,
        freezing: bool = False,
    ) -> None:
        """Only the `visible` outputs must have the strides that PyTorch promised. `resident` names inputs."""
        exact, outputs = with_promised_strides(gm, unsupported, visible), outputs_of(gm)
        slots: dict[Any, int] = {node: at for at, node in enumerate(inputs_of(gm))}
        self.constants: list[Any] = []
        for at, output in enumerate(outputs):
            if not isinstance(output, Node) or output.op == "get_attr":
                self.constants.append(operator.attrgetter(output.target)(gm) if isinstance(output, Node) else output)
                outputs[at], slots[at] = at, len(slots)
        pieces = cut(gm, unsupported)
        last_uses = {node: piece for piece in pieces for node in piece.inputs()} | dict.fromkeys(outputs)
        self.steps: list[tuple[Region | _InPyTorch, list[int], list[int]]] = []
        for piece in pieces:
            taken, made, module = piece.inputs(), piece.outputs(), piece.module(gm)
            free = {at for at, node in enumerate(made) if node not in exact}
            hints = Hints(
                {at for at, node in enumerate(taken) if node.name in resident},
                free,
                {at: like[made[at]] for at in free if made[at] in like},
                replay,
                freezing=freezing,
            )
            run = Region(module, piece.device, hints) if piece.is_ours else _InPyTorch(module)
            done = [slots[node] for node in taken if last_uses[node] is piece]
            self.steps.append((run, [slots[node] for node in taken], done))
            slots.update({node: at for at, node in enumerate(made, len(slots))})
        self.outputs = [slots[output] for output in outputs]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties the list, and holds no value past its last use."""
        values = inputs + self.constants
        inputs.clear()
        for run, taken, done in self.steps:
            arguments = [values[slot] for slot in taken]
            for slot in done:
                values[slot] = None
            values += run(arguments)
        return [values[slot] for slot in self.outputs]

    def rehearse(self, inputs: list[Any], rehearsal: Rehearsal) -> list[Any]:
        """Gets every region ready for such inputs, and returns stand-ins for the outputs. Sizes must be fixed."""
        values = inputs + self.constants
        for piece, taken, _ in self.steps:
            values += piece.rehearse([values[slot] for slot in taken], rehearsal)
        return [values[slot] for slot in self.outputs]
