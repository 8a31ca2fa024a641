"""An ONNX graph as plain data, and the small pieces that the translations are made of."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.onnx.formulas import Formula


class Node(NamedTuple):
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


class Array(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # of integers and formulas
    dtype: DType


class Inexpressible(Exception):
    """Its text names what ONNX lacks."""


class Graph:
    def __init__(self, opset: int, inputs: Sequence[Array], output_names: Iterable[str]) -> None:
        self.opset, self.inputs = opset, inputs
        self.nodes: list[Node] = []
        self._producers: dict[str, Node] = {}
        self.initializers: dict[str, np.ndarray] = {}
        self.outputs: list[Array] = []
        self._taken = {*(array.name for array in inputs), *output_names}
        self._known: dict[Any, str] = {}

    def _name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += f"_{len(self._taken)}"
        self._taken.add(wanted)
        return wanted

    def add_many(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self._name(f"{operator}_{len(self.nodes)}") for _ in range(count)]
        self.nodes.append(Node(operator, inputs, outputs, attributes))
        self._producers[outputs[0]] = self.nodes[-1]
        return outputs

    def inputs_of(self, name: str, operator: str) -> Sequence[str]:
        """Of the node that made this value, if it has that operator."""
        node = self._producers.get(name)
        return node.inputs if node is not None and node.operator == operator else ()

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        key = (operator, inputs, repr(attributes))
        if key not in self._known:
            (self._known[key],) = self.add_many(operator, 1, *inputs, **attributes)
        return self._known[key]

    def initializer(self, values: np.ndarray, name: str) -> Array:
        name = self._name(name)
        self.initializers[name] = values
        return Array(name, values.shape, dtypes.from_numpy(values.dtype))

    def constant(self, values: Any, dtype: DType = dtypes.int64) -> str:
        with np.errstate(all="ignore"):
            array = np.asarray(values).astype(dtype.numpy)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = self.initializer(array, "constant").name
        return self._known[key]

    def cast(self, name: str, source: DType, target: DType) -> str:
        return name if source is target else self.add("Cast", name, to=target)

    def _batch(self) -> str:
        source, axis = next(
            (array.name, axis)
            for array in self.inputs
            for axis, size in enumerate(array.shape)
            if isinstance(size, Formula)
        )
        return self.add("Gather", self.add("Shape", source), self.constant(axis))

    def number(self, value: Any, dtype: DType = dtypes.int64) -> str:
        if not isinstance(value, Formula):
            return self.constant(value, dtype)
        exact = all(isinstance(factor, int) for _, factor in value.terms)
        wide = dtypes.int64 if exact else dtypes.float64
        batch, terms = self.cast(self._batch(), dtypes.int64, wide), []
        for power, factor in value.terms:
            factors = [batch] * power if exact else [self.add("Pow", batch, self.constant(power, wide))]
            terms.append(self.fold("Mul", factors + [self.constant(factor, wide)] * (factor != 1 or not factors)))
        return self.cast(self.fold("Add", terms), wide, dtype)

    def fold(self, operator: str, names: Sequence[str]) -> str:
        return reduce(lambda first, second: self.add(operator, first, second), names)

    def integers(self, values: Iterable[Any]) -> str:
        values = list(values)
        if not any(isinstance(value, Formula) for value in values):
            return self.constant(values)
        parts = [
            self.reshape(self.number(value), [1]) if isinstance(value, Formula) else self.constant([value])
            for value in values
        ]
        return self.add("Concat", *parts, axis=0)

    def reshape(self, name: str, shape: Sequence[Any]) -> str:
        if 0 in shape:
            return self.add("Reshape", name, self.integers(shape), allowzero=1)
        if sum(isinstance(size, Formula) for size in shape) == 1:
            shape = [-1 if isinstance(size, Formula) else size for size in shape]
        return self.add("Reshape", name, self.integers(shape))

    def slice(self, name: str, cuts: dict[int, tuple[Any, Any, int]]) -> str:
        """By axis: the start, the end and the step."""
        if not cuts:
            return name
        starts, ends, steps = zip(*cuts.values(), strict=True)
        return self.add("Slice", name, *map(self.integers, (starts, ends, cuts, steps)))

    def reduce(self, operator: str, name: str, axes: Sequence[int]) -> str:
        if not axes:
            return name
        if self.opset >= (13 if operator == "ReduceSum" else 18):
            return self.add(operator, name, self.integers(axes))
        return self.add(operator, name, axes=list(axes))

    def output(self, name: str, source: Array) -> None:
        self.nodes.append(Node("Identity", [source.name], [name], {}))
        self.outputs.append(source._replace(name=name))
