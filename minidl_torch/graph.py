"""An ATen graph as a function that runs its pieces in turn."""

import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidl_torch.pieces import cut, with_promised_strides
from minidl_torch.region import Hints, Region


def inputs_of(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))


def outputs_of(gm: GraphModule) -> list[Any]:
    """Nodes, and constants such as None."""
    return list(gm.graph.output_node().args[0])


def _in_pytorch(module: GraphModule, inputs: list[Any]) -> list[Any]:
    return module.forward(*inputs)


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
        self.steps: list[tuple[Callable[[list[Any]], list[Any]], list[int], list[int]]] = []
        for piece in pieces:
            taken, made, module = piece.inputs(), piece.outputs(), piece.module(gm)
            free = {at for at, node in enumerate(made) if node not in exact}
            hints = Hints(
                {at for at, node in enumerate(taken) if node.name in resident},
                free,
                {at: like[made[at]] for at in free if made[at] in like},
                replay,
            )
            run = Region(module, piece.device, hints) if piece.is_ours else partial(_in_pytorch, module)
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
