"""From an FX graph of supported nodes to a minidl program."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from minidl.core.program import Program, Value, Write
from minidl.core.spec import Spec
from minidl.tracing.programs import needed_nodes
from minidl_torch.aten.fakes import DTYPES, Symbols, tensors_in
from minidl_torch.aten.outputs import Step, find_sources, view_steps
from minidl_torch.aten.table import Precisions, Unsupported, aten, precisions
from minidl_torch.aten.tracing import NodeTracer


class Output(NamedTuple):
    """One output of the graph: a program's result or a graph's input by position, or a constant; and views of it."""

    kind: Literal["result", "input", "constant"]
    value: Any
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True, eq=False)
class Translation:
    """It holds for inputs of the same shapes and numbers, whatever their strides, and for the same `precisions()`.

    The program takes the graph's inputs at `arguments`, then `constants`, and last the seed if `takes_seed`.
    """

    program: Program
    arguments: tuple[int, ...]
    constants: tuple[torch.Tensor, ...]  # some are on the host, for the caller to move to the device once
    takes_seed: bool  # two int64, drawn anew for each call
    strides: tuple[tuple[int, ...] | None, ...]  # what each of the program's outputs must have, or None for any
    outputs: tuple[Output, ...]

    def assemble(self, inputs: Sequence[Any], results: Sequence[torch.Tensor]) -> list[Any]:
        """The graph's outputs, from its inputs and the program's results."""
        outputs = []
        for kind, value, steps in self.outputs:
            output = results[value] if kind == "result" else inputs[value] if kind == "input" else value
            for function, args, kwargs in steps:
                output = function(output, *args, **kwargs)
            outputs.append(output)
        return outputs


def translate(
    gm: GraphModule, inputs: Sequence[Any], free: Collection[int] = (), precision: Precisions | None = None
) -> Translation:
    """`inputs` are tensors, of which only shapes and dtypes are read, and plain numbers.

    The outputs at the positions `free` may have any strides. A single output counts as a list of one.
    """
    placeholders = list(gm.graph.find_nodes(op="placeholder"))
    symbols = Symbols([node.meta.get("val") for node in placeholders], inputs)
    tracer = NodeTracer(_device_type(gm), precision or precisions(), symbols)
    on_entry = dict(zip(placeholders, map(_stand_in, inputs), strict=True))
    env, constants = dict(on_entry), {}
    with tracer.active():
        for node in gm.graph.nodes:
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(gm)
                env[node] = _stand_in(constant)
                constants[env[node]] = constant
            elif node.op == "call_function":
                try:
                    env[node] = tracer.run_node(node, env.__getitem__)
                except Unsupported as refusal:
                    raise NotImplementedError(f"minidl cannot run {node.target} on these inputs: {refusal}") from None
                if node.target is aten.copy_.default:
                    env[node.args[0]] = env[node]
    constants |= {value: _from_numpy(storage.buffer) for storage, value in tracer.captured.items()}
    writes = [Write(value, env[node]) for node, value in on_entry.items() if isinstance(value, Value)]
    writes = [write for write in writes if write.source is not write.target]

    outputs, exact = _outputs(gm, placeholders, env, free)
    results = [env[node] for node in exact]
    strides = [symbols.strides(node.meta["val"], env[node].spec.shape) if exact[node] else None for node in exact]
    nodes = needed_nodes(tracer.nodes, [*results, *(write.source for write in writes)])
    used = {*results, *(value for write in writes for value in write)}.union(*(node.operands for node in nodes))
    arguments = {at: value for at, value in enumerate(on_entry.values()) if isinstance(value, Value) and value in used}
    constants = {value: tensor for value, tensor in constants.items() if value in used}
    seed = [tracer.seed] if tracer.seed in used else []
    program = Program(
        (*arguments.values(), *constants, *seed), nodes, tuple(results), tuple(writes), frozenset(constants)
    )
    return Translation(program, tuple(arguments), tuple(constants.values()), bool(seed), tuple(strides), outputs)


def _device_type(gm: GraphModule) -> str:
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return next((fake.device.type for node in calls for fake in tensors_in(node.meta.get("val"))), "cpu")


def _stand_in(given: Any) -> Any:
    return Value(Spec(tuple(given.shape), DTYPES[given.dtype])) if isinstance(given, torch.Tensor) else given


def _from_numpy(table: np.ndarray) -> torch.Tensor:
    if table.dtype.name == "bfloat16":
        return torch.from_numpy(table.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(table)


def _outputs(
    gm: GraphModule, placeholders: list[Node], env: dict[Node, Any], free: Collection[int]
) -> tuple[tuple[Output, ...], dict[Node, bool]]:
    """The graph's outputs; and the nodes that the program must give, each with whether its strides matter."""
    returned: Any = gm.graph.output_node().args[0]
    returned = returned if isinstance(returned, list | tuple) else [returned]
    tensors = {at: node for at, node in enumerate(returned) if isinstance(node, Node) and isinstance(env[node], Value)}
    sources = find_sources(tensors, free)
    positions = {node: at for at, node in enumerate(placeholders)}
    numbers: dict[Node, int] = {}
    outputs, exact = [], set()
    for at, node in enumerate(returned):
        if at not in sources:
            outputs.append(Output("constant", env[node] if isinstance(node, Node) else node))
            continue
        base, steps = sources[at].base, view_steps(sources[at].views, env.__getitem__)
        if base in positions:
            outputs.append(Output("input", positions[base], steps))
            continue
        outputs.append(Output("result", numbers.setdefault(base, len(numbers)), steps))
        if at not in free:
            exact.add(base)
    return tuple(outputs), {node: node in exact for node in numbers}
