"""Rewrites concatenations so that their parts can be made in place, and so that no part is read twice."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from minidl.core.primitives import Concat, Pad, Pointwise, Primitive, Reduce, Reshape, Slice
from minidl.core.primitives.base import with_size
from minidl.core.program import Node, Program, Value, make_node


def _union(first: Slice, second: Slice, axis: int) -> Slice | None:
    """The box that they fill, if the second begins on this axis where the first ends."""
    end, length = first.start[axis] + first.shape[axis], second.shape[axis]
    following = Slice(with_size(first.start, axis, end), (1,) * len(first.step), with_size(first.shape, axis, length))
    if second != following or first.step != second.step or 0 in (*first.shape, length):
        return None
    return replace(first, shape=with_size(first.shape, axis, first.shape[axis] + length))


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.makers: dict[Any, Node] = {}
        self.same: dict[Value, Value] = {}  # a concatenation of one part is that part
        self.concats: dict[tuple[int, Value], list[tuple[list[Value], Value]]] = defaultdict(list)  # by first part
        self.reduced: dict[tuple[Reduce, Value], tuple[Value, ...]] = {}

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.results, node))

    def add(self, primitive: Primitive, *operands: Value) -> tuple[Value, ...]:
        self.keep(node := make_node(primitive, *operands))
        return node.results

    def made_by(self, value: Any, kind: type[Primitive]) -> tuple[Any, Any]:
        """The primitive and its operands, or else two Nones."""
        node = self.makers.get(value)
        return node[:2] if node and isinstance(node.primitive, kind) else (None, None)

    def with_slices_joined(self, axis: int, parts: list[Value]) -> list[Value]:
        """Neighbours that were split from one array are one slice of it."""
        joined = parts[:1]
        for part in parts[1:]:
            (first, source), (second, other) = self.made_by(joined[-1], Slice), self.made_by(part, Slice)
            if first and source == other and (both := _union(first, second, axis)):
                joined[-1:] = self.add(both, *source)
            else:
                joined.append(part)
        return joined

    def concat(self, primitive: Concat, parts: list[Value], result: Value) -> None:
        """One that extends an earlier one, as in a dense block, has that as its first part."""
        parts = [self.same.get(part, part) for part in parts]
        earlier, rest = self.concats[primitive.axis, parts[0]], parts
        for start, whole in reversed(earlier):
            if parts[: len(start)] == start:
                rest = [whole, *parts[len(start) :]]
                break
        rest = self.with_slices_joined(primitive.axis, rest)
        if len(rest) == 1:
            self.same[result] = rest[0]
            self.keep(Node(Reshape(result.spec.shape), tuple(rest), (result,)))
        else:
            earlier.append((parts, result))
            self.keep(Node(primitive, tuple(rest), (result,)))

    def reduce(self, primitive: Reduce, source: Value, results: tuple[Value, ...]) -> None:
        """Where a part has been reduced already, each part is reduced by itself."""
        source = self.same.get(source, source)
        concat, parts = self.made_by(source, Concat)
        if concat and concat.axis not in primitive.axes and any((primitive, part) in self.reduced for part in parts):
            pieces = [self.reduced.get((primitive, part)) or self.add(primitive, part) for part in parts]
            for result, column in zip(results, zip(*pieces, strict=True), strict=True):
                self.keep(Node(concat, column, (result,)))
        else:
            self.keep(Node(primitive, (source,), results))
        self.reduced[primitive, source] = results

    def sum_of_pads(self, node: Node) -> Node | None:
        """The gradient of a split is a concatenation."""
        pads, (result,) = [self.made_by(operand, Pad) for operand in node.operands], node.results
        if not all(pad and not pad.value and pad.infer(source[0].spec) == (result.spec,) for pad, source in pads):
            return None
        (first, before), (second, after) = sorted(pads, key=lambda pair: pair[0].region.start)
        for axis in range(len(result.spec.shape)):
            if region := _union(first.region, second.region, axis):
                return Node(Pad(region, first.shape), self.add(Concat(axis), *before, *after), node.results)
        return None

    def visit(self, node: Node) -> None:
        primitive, values = node.primitive, (operand for operand in node.operands if isinstance(operand, Value))
        if isinstance(primitive, Concat) and primitive.opaque:
            self.nodes.append(node)
        elif isinstance(primitive, Concat):
            self.concat(primitive, list(values), *node.results)
        elif isinstance(primitive, Reduce):
            self.reduce(primitive, next(values), node.results)
        else:
            is_sum = isinstance(primitive, Pointwise) and primitive.op == "add"
            self.keep((is_sum and self.sum_of_pads(node)) or node)


def with_shared_joins(program: Program) -> Program:
    """Changes no value, bar the order of sums and the sign of a zero. Nodes that lose their uses stay."""
    if not any(isinstance(node.primitive, Concat | Pad) for node in program.nodes):
        return program
    rewriter = _Rewriter()
    for node in program.nodes:
        rewriter.visit(node)
    return replace(program, nodes=tuple(rewriter.nodes))
