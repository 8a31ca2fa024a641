"""From a trace to a graph. What depends on neither the input nor the batch size is computed now."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.core import primitives
from minidl.core.registry import EMBEDDED, get_backend
from minidl.onnx import arithmetic, movement, windows
from minidl.onnx.batches import varies
from minidl.onnx.graph import Array, Graph, Inexpressible
from minidl.onnx.trace import Step, Trace, host_values, refusal
from minidl.tensor.storage import Storage

_SMALL = 4096  # elements; a larger constant is not made from smaller ones

_RULES: dict[type, Callable[..., Any]] = {
    primitives.Pointwise: arithmetic.pointwise,
    primitives.Reduce: arithmetic.reduce,
    primitives.Iota: movement.iota,
    primitives.Reshape: movement.reshape,
    primitives.Permute: movement.permute,
    primitives.Broadcast: movement.broadcast,
    primitives.Slice: movement.sliced,
    primitives.Pad: movement.pad,
    primitives.Concat: movement.concat,
    primitives.Gather: movement.gather,
    primitives.Scatter: movement.scatter,
    primitives.Sort: movement.sort,
    primitives.Matmul: lambda graph, _, left, right: graph.add("MatMul", left.name, right.name),
    primitives.Conv: windows.conv,
    primitives.ConvInputGrad: windows.conv_transpose,
    primitives.MaxPool: windows.max_pool,
}


def _folded(step: Step, known: dict[str, tuple[np.ndarray, str]]) -> dict[str, tuple[np.ndarray, str]]:
    """The step's results, each with the name of its first operand, if they are worth storing."""
    names = [operand for operand in step.operands if isinstance(operand, str)]
    if not all(name in known for name in names) or varies(step):
        return {}
    if step.specs[0].size > max(_SMALL, sum(known[name][0].size for name in names)):
        return {}
    operands = [known[operand][0] if isinstance(operand, str) else operand for operand in step.operands]
    results = get_backend(EMBEDDED).run(step.primitive, *operands)
    label = known[names[0]][1] if names else "constant"
    return {name: (np.asarray(values), label) for name, values in zip(step.results, results, strict=True)}


def _prune(graph: Graph) -> None:
    needed, nodes = {array.name for array in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            # A runtime fuses a pool only if it has no indices.
            nodes.append(node if node.outputs[-1] in needed else node._replace(outputs=node.outputs[:1]))
            needed.update(node.inputs)
    graph.nodes = nodes[::-1]
    graph.initializers = {name: values for name, values in graph.initializers.items() if name in needed}


def translate(
    trace: Trace, opset: int, input_names: Sequence[str], output_names: Sequence[str], labels: dict[Storage, str]
) -> Graph:
    arrays = {key: Array(name, *spec) for (key, spec), name in zip(trace.inputs.items(), input_names, strict=True)}
    graph = Graph(opset, list(arrays.values()), output_names)
    known = {name: (host_values(each), labels.get(each, "constant")) for name, each in trace.constants.items()}

    def array(operand: Any) -> Any:
        if isinstance(operand, str) and operand not in arrays:
            arrays[operand] = graph.initializer(*known[operand])
        return arrays.get(operand, operand)

    for step, line in zip(trace.steps, trace.lines, strict=True):
        if folded := _folded(step, known):
            known |= folded
            continue
        try:
            if type(step.primitive) not in _RULES:
                raise Inexpressible(step.primitive.name)
            results = _RULES[type(step.primitive)](graph, step.primitive, *map(array, step.operands))
        except Inexpressible as error:
            raise refusal(f"there is no translation of {error}", line) from None
        results = [results] if isinstance(results, str) else results
        for key, name, spec in zip(step.results, results, step.specs, strict=True):
            arrays[key] = Array(name, *spec)
    for name, key in zip(output_names, trace.outputs, strict=True):
        graph.output(name, array(key))
    _prune(graph)
    return graph
