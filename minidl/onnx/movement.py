"""Views, padding and indexing in ONNX's operators."""

from typing import Any

import numpy as np

from minidl.core import primitives
from minidl.core.primitives.base import with_size
from minidl.onnx.arithmetic import working_dtype
from minidl.onnx.batches import varies
from minidl.onnx.graph import Array, Graph, Inexpressible

_BEFORE_THE_START = -(2**63)


def iota(graph: Graph, primitive: primitives.Iota) -> str:
    return graph.add("Range", *map(graph.number, (0, primitive.size, 1)))


def reshape(graph: Graph, primitive: primitives.Reshape, source: Array) -> str:
    return source.name if primitive.shape == source.shape else graph.reshape(source.name, primitive.shape)


def permute(graph: Graph, primitive: primitives.Permute, source: Array) -> str:
    order = list(primitive.order)
    return source.name if order == sorted(order) else graph.add("Transpose", source.name, perm=order)


def _expanded(graph: Graph, source: Array, shape: tuple[Any, ...]) -> str:
    return source.name if shape == source.shape else graph.add("Expand", source.name, graph.integers(shape))


def broadcast(graph: Graph, primitive: primitives.Broadcast, source: Array) -> str:
    return _expanded(graph, source, primitive.shape)


def sliced(graph: Graph, primitive: primitives.Slice, source: Array) -> str:
    """A negative step takes its range first, since to ONNX an end of -1 is the last element."""
    if varies(primitive.step):
        raise Inexpressible("a step that depends on the batch size")
    cuts, reversals = {}, {}
    for axis, (start, step, count) in enumerate(zip(primitive.start, primitive.step, primitive.shape, strict=True)):
        if step < 0 and count != 0:
            reversals[axis] = -1, _BEFORE_THE_START, step
            start, count, step = start + (count - 1) * step, (count - 1) * -step + 1, 1
        if count != source.shape[axis]:
            cuts[axis] = start, start + count * abs(step), abs(step)
    return graph.slice(graph.slice(source.name, cuts), reversals)


def padded(graph: Graph, source: Array, before: list[Any], after: list[Any], value: Any) -> str:
    dtype = source.dtype if source.dtype.is_floating_point else working_dtype(source.dtype)
    values = graph.cast(source.name, source.dtype, dtype)
    result = graph.add("Pad", values, graph.integers([*before, *after]), graph.number(value, dtype))
    return graph.cast(result, dtype, source.dtype)


def pad(graph: Graph, primitive: primitives.Pad, source: Array) -> str:
    """An axis with gaps gets one cell of padding, and is then gathered."""
    before, after, positions = [], [], {}
    region = primitive.region
    for axis, line in enumerate(zip(region.start, region.step, region.shape, primitive.shape, strict=True)):
        start, step, count, size = line
        if step != 1:
            if varies(line):
                raise Inexpressible("a write to a slice with steps along the batch")
            positions[axis] = np.full(size, count)
            positions[axis][start + step * np.arange(count)] = np.arange(count)
        before.append(start if step == 1 else 0)
        after.append(size - start - count if step == 1 else 1)
    result = padded(graph, source, before, after, primitive.value) if before else source.name
    for axis, index in positions.items():
        result = graph.add("Gather", result, graph.constant(index), axis=axis)
    return result


def concat(graph: Graph, primitive: primitives.Concat, *parts: Array) -> str:
    return graph.add("Concat", *(part.name for part in parts), axis=primitive.axis)


def gather(graph: Graph, primitive: primitives.Gather, source: Array, index: Array) -> str:
    axis, count = primitive.axis, index.shape[primitive.axis]
    if set(with_size(index.shape, axis, 1)) == {1}:
        return graph.add("Gather", source.name, graph.reshape(index.name, [count]), axis=axis)
    positions = _expanded(graph, index, with_size(source.shape, axis, count))
    return graph.add("GatherElements", source.name, positions, axis=axis)


def scatter(graph: Graph, primitive: primitives.Scatter, base: Array, index: Array, values: Array) -> str:
    options = {"reduction": "add"} if primitive.mode == "add" else {}
    positions = _expanded(graph, index, values.shape)
    dtype = working_dtype(base.dtype)
    target, source = (graph.cast(each.name, each.dtype, dtype) for each in (base, values))
    result = graph.add("ScatterElements", target, positions, source, axis=primitive.axis, **options)
    return graph.cast(result, dtype, base.dtype)


def sort(graph: Graph, primitive: primitives.Sort, source: Array) -> str:
    values = graph.cast(source.name, source.dtype, working_dtype(source.dtype))
    count = graph.integers([source.shape[primitive.axis]])
    return graph.add_many("TopK", 2, values, count, axis=primitive.axis, largest=int(primitive.descending))[1]
