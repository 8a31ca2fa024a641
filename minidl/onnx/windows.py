"""Convolutions and pooling in ONNX's operators."""

import math
from typing import Any

import numpy as np

from minidl.core import dtypes, primitives
from minidl.core.geometry import Window
from minidl.core.primitives.pooling import tap_dtype
from minidl.onnx.batches import varies
from minidl.onnx.graph import Array, Graph, Inexpressible
from minidl.onnx.movement import padded


def _attributes(window: Window, before: Any, after: Any) -> dict[str, Any]:
    sizes = dict(kernel_shape=window.kernel, strides=window.stride, dilations=window.dilation, pads=(*before, *after))
    return {name: list(values) for name, values in sizes.items()}


def _sides(window: Window, groups: Any = 1) -> tuple[list[int], list[int]]:
    if varies((window, groups)):
        raise Inexpressible("a convolution or pooling along the variable axis")
    return [axis.before for axis in window.axes], [axis.after for axis in window.axes]


def conv(graph: Graph, primitive: primitives.Conv, source: Array, *parameters: Array) -> str:
    window, groups = primitive.geometry.window, primitive.geometry.groups
    before, after = _sides(window, groups)
    cropped = graph.slice(source.name, {axis: (0, side, 1) for axis, side in enumerate(after, 2) if side < 0})
    attributes = _attributes(window, before, [max(side, 0) for side in after])
    return graph.add("Conv", cropped, *(each.name for each in parameters), group=groups, **attributes)


def conv_transpose(graph: Graph, primitive: primitives.ConvInputGrad, *operands: Array) -> str:
    window, groups = primitive.geometry.window, primitive.geometry.groups
    before, _ = _sides(window, groups)
    spare = [(axis.output - 1) * axis.stride + axis.span - axis.before - axis.input for axis in window.axes]
    attributes = _attributes(window, before, [max(count, 0) for count in spare])
    extra = [max(-count, 0) for count in spare]
    return graph.add(
        "ConvTranspose", *(each.name for each in operands), group=groups, output_padding=extra, **attributes
    )


def _taps(graph: Graph, window: Window, index: str, sizes: list[int], before: list[int]) -> str:
    """ONNX gives the winner's place in the whole input."""
    terms = []
    for at, axis in enumerate(window.axes):
        position = graph.add("Div", index, graph.constant(math.prod(sizes[at + 1 :])))
        position = graph.add("Mod", position, graph.constant(sizes[at]))
        starts = np.arange(axis.output).reshape(-1, *[1] * (window.rank - 1 - at)) * axis.stride - before[at]
        tap = graph.add("Div", graph.add("Sub", position, graph.constant(starts)), graph.constant(axis.dilation))
        terms.append(graph.add("Mul", tap, graph.constant(math.prod(window.kernel[at + 1 :]))))
    return graph.cast(graph.fold("Add", terms), dtypes.int64, tap_dtype(window))


def max_pool(graph: Graph, primitive: primitives.MaxPool, source: Array) -> list[str]:
    window = primitive.window
    before, after = _sides(window)
    dtype = source.dtype if source.dtype.is_floating_point else dtypes.float64
    values = graph.cast(source.name, source.dtype, dtype)
    # A runtime takes less padding than the kernel's size, and `ceil_mode` with dilation can need more.
    excess = [side if side >= size else 0 for side, size in zip(after, window.kernel, strict=True)]
    if any(excess):
        values = padded(graph, Array(values, source.shape, dtype), [0] * len(source.shape), [0, 0, *excess], -math.inf)
    attributes = _attributes(window, before, [side - more for side, more in zip(after, excess, strict=True)])
    maxima, index = graph.add_many("MaxPool", 2, values, **attributes)
    sizes = [size + more for size, more in zip(window.input_size, excess, strict=True)]
    return [graph.cast(maxima, dtype, source.dtype), _taps(graph, window, index, sizes, before)]
