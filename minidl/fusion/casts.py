"""Moves casts between float32 and 16 bits past copies, so that what is copied is narrow. It changes no value.

Autocast widens the results of norms and of interpolation, and narrows them again only at the next product.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from minidl.core.dtypes import DType, float32
from minidl.core.primitives import Concat, Pad, Pointwise, Primitive, Reduce, Resample, Slice, View
from minidl.core.program import Node, Program, Value, make_node


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 2


def _cast_between(node: Node) -> tuple[DType, DType] | None:
    source = node.operands[0] if isinstance(node.primitive, Pointwise) and node.primitive.op == "cast" else None
    return (source.spec.dtype, node.results[0].spec.dtype) if isinstance(source, Value) else None


def _only_moves(node: Node) -> bool:
    primitive, cast = node.primitive, _cast_between(node)
    is_copy = cast is not None and cast[0] is cast[1]
    return is_copy or isinstance(primitive, View | Concat) or (isinstance(primitive, Pad) and not primitive.value)


def _narrow_demands(program: Program) -> dict[Any, DType]:
    """The float32 values that are only moved about, and then stored in one 16-bit type."""
    asked: dict[Any, set[DType | None]] = defaultdict(set)
    stored = {*program.outputs, *(source for _, source in program.writes)}
    for value in (*stored, *program.inputs):
        asked[value].add(None)
    for node in reversed(program.nodes):
        cast, demand = _cast_between(node), None
        if cast and cast[0] is float32 and _is_narrow(cast[1]) and node.results[0] in stored:
            demand = cast[1]
        elif _only_moves(node) and len(asked[node.results[0]]) == 1:
            (demand,) = asked[node.results[0]]
        for operand in node.operands:
            asked[operand].add(demand)
            if isinstance(operand, Value) and not isinstance(node.primitive, Pointwise | Reduce):
                stored.add(operand)
    return {value: dtype for value, demands in asked.items() if len(demands) == 1 for dtype in demands if dtype}


class _Mover:
    def __init__(self, program: Program) -> None:
        self.nodes: list[Node] = []
        self.demands = _narrow_demands(program)
        self.rounded: dict[Any, Value] = {}  # the narrow forms of values that are demanded so
        self.exact: dict[Any, Value] = {}  # the narrow values that others are widened from

    def add(self, primitive: Primitive, *operands: Any) -> Value:
        self.nodes.append(make_node(primitive, *operands))
        return self.nodes[-1].results[0]

    def narrowed(self, value: Any, dtype: DType) -> Value:
        known = self.rounded.get(value) or self.exact.get(value)
        return known if known and known.spec.dtype is dtype else self.add(Pointwise("cast", dtype), value)

    def again(self, node: Node, operands: list[Value]) -> Value:
        return operands[0] if isinstance(node.primitive, Pointwise) else self.add(node.primitive, *operands)

    def visit(self, node: Node) -> Node:
        """The node to put in its place. Narrow twins go before it, and those that nothing comes to use are dead."""
        primitive, (result, *_), cast = node.primitive, node.results, _cast_between(node)
        source, demand = node.operands[0] if node.operands else None, self.demands.get(result)
        if cast and _is_narrow(cast[0]) and cast[1] is float32 and isinstance(source, Value):
            self.exact[result] = source
        elif cast and _is_narrow(cast[1]) and source in self.rounded:
            return node._replace(operands=(self.rounded[source],))
        elif isinstance(primitive, Resample):
            if demand and source in self.exact and self.exact[source].spec.dtype is demand:  # its sums are wide anyway
                self.rounded[result] = self.add(primitive, self.exact[source], *node.operands[1:])
        elif _only_moves(node):
            sources = [self.exact[operand] for operand in node.operands if operand in self.exact]
            if len(sources) == len(node.operands) and len({each.spec.dtype for each in sources}) == 1:
                self.exact[result] = self.again(node, sources)
                if demand is sources[0].spec.dtype:
                    self.rounded[result] = self.exact[result]
                if isinstance(primitive, Slice | Concat | Pad):
                    return Node(Pointwise("cast", float32), (self.exact[result],), node.results)
            elif demand and (not isinstance(primitive, Slice) or source in self.demands):
                self.rounded[result] = self.again(node, [self.narrowed(operand, demand) for operand in node.operands])
        return node


def with_narrow_copies(program: Program) -> Program:
    """Nodes that lose their uses stay."""
    if not any(map(_only_moves, program.nodes)):
        return program
    mover = _Mover(program)
    for node in program.nodes:
        replacement = mover.visit(node)
        mover.nodes.append(replacement)
    return replace(program, nodes=tuple(mover.nodes))
