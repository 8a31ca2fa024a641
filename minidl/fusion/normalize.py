"""Folds views into accesses, and drops what is dead or computed twice."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import Number
from minidl.core.primitives import (
    Broadcast,
    Check,
    Gather,
    Iota,
    MaxPoolGrad,
    Pad,
    Permute,
    Pointwise,
    Primitive,
    RandomBits,
    Reduce,
    Resample,
    Reshape,
    Scatter,
    Slice,
    Sort,
    View,
)
from minidl.core.program import Node, Program, Value, Write
from minidl.core.spec import Shape, Spec
from minidl.fusion.ir import Access, Computed, Operand, Step
from minidl.fusion.products import with_views_inside_products
from minidl.fusion.ranges import mark_in_range
from minidl.fusion.shuffles import merged_axes
from minidl.fusion.simplify import simplify

# Every cell of a scatter's result looks for its own position in the index. A longer index is sorted and bisected.
LONGEST_SCANNED_INDEX = 16
MOST_RESHAPED_NODES = 48


class NormalProgram(NamedTuple):
    """Each output has memory of its own, and each write's source is a copy that nothing else uses."""

    inputs: tuple[Value, ...]
    steps: tuple[Computed | Step, ...]
    outputs: tuple[Operand, ...]
    writes: tuple[Write, ...]
    replayed: bool
    guarded: frozenset[Value]  # the sources of the writes that a failed check must prevent
    resident: frozenset[Value]


def _live(steps: Sequence[Computed | Step], needed: set[Value]) -> tuple[Computed | Step, ...]:
    live = []
    for step in reversed(steps):
        if isinstance(step.primitive, Check) or not needed.isdisjoint(step.stores):
            live.append(step)
            needed.update(step.reads)
    return tuple(reversed(live))


def copy_of(operand: Operand) -> Computed:
    dtype = operand.value.spec.dtype
    return Computed(Pointwise("cast", dtype), Access.of(Value(Spec(operand.shape, dtype))), (operand.access,))


def _broadcast(operand: Operand, shape: Shape) -> Operand:
    added = len(shape) - len(operand.shape)
    return Operand(operand.access.through(tuple(range(added, len(shape)))) if added else operand.access, shape)


def _without_repeats(shape: Shape, *accesses: Access) -> Shape:
    varying = {axis for access in accesses for axis in access.axes}
    return tuple([size if axis in varying else 1 for axis, size in enumerate(shape)])


def _reshaped(operand: Operand, shape: Shape) -> Operand | None:
    """The reshaped operand, if every axis that it varies along stays whole."""

    def places(sizes: Shape) -> list[tuple[int, int]]:
        return list(zip(accumulate(sizes, mul, initial=1), sizes, strict=False))

    new_axes = {place: axis for axis, place in enumerate(places(shape))}
    moved = tuple(map(new_axes.get, places(operand.shape)))
    if 0 in shape or any(axis is not None and moved[axis] is None for axis in operand.access.axes):
        return None
    return Operand(operand.access.through(moved), shape)


def _joins_repeats(operand: Operand, shape: Shape) -> bool:
    """Whether the reshape joins the last axis, which only repeats, to one that varies. Strides cannot express that."""
    last = len(operand.shape) - 1
    ends = set(accumulate(reversed(shape), mul, initial=1))
    return last not in operand.access.axes and last - 1 in operand.access.axes and operand.shape[last] not in ends


def _is_whole(region: Slice, shape: Shape) -> bool:
    return region.shape == shape and not any(region.start)


class _Normalizer:
    def __init__(self, inputs: tuple[Value, ...]) -> None:
        self.operands = {value: Operand.of(value) for value in inputs}
        self.steps: list[Computed | Step] = []
        self.seen: dict[Hashable, list[Operand]] = {}
        self.reshaped_from: dict[Value, Operand] = {}
        self.pointwise_nodes: dict[Value, Computed] = {}
        self.earlier_shapes: dict[Value, Shape] = {}  # of reshaped values, and of pointwise work on them
        self.unclaimed: set[Value] = set()  # new memory that is not an output yet

    def visit(self, node: Node) -> None:
        operands = [self.operands[item] if isinstance(item, Value) else item for item in node.operands]
        self.operands.update(zip(node.results, self.results_of(node.primitive, operands, node.results), strict=True))

    def results_of(
        self, primitive: Primitive, operands: list[Operand | Number], results: tuple[Value, ...]
    ) -> list[Operand]:
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they are different operands.
        key = (primitive, *[item if isinstance(item, Operand) else repr(item) for item in operands])
        found = self.seen.get(key)
        if found is None:
            arrays = [operand for operand in operands if isinstance(operand, Operand)]
            if isinstance(primitive, Pointwise):
                found = [self.pointwise(primitive, operands, results[0])]
            elif isinstance(primitive, View):
                found = [self.view(primitive, arrays[0], results[0])]
            elif isinstance(primitive, Check):
                found = [self.check(primitive, *arrays)]
            elif isinstance(primitive, Pad) and _is_whole(primitive.region, primitive.shape):
                found = arrays
            elif isinstance(primitive, Reduce) and (earlier := self.reduce_before_reshape(primitive, arrays[0])):
                found = earlier
            else:
                self.add(self.other(primitive, arrays, results))
                found = [Operand.of(result) for result in results]
            self.seen[key] = found
        return found

    def add(self, step: Computed | Step) -> None:
        self.steps.append(step)
        self.unclaimed.update(step.stores)

    def pointwise(self, primitive: Pointwise, operands: list[Operand | Number], result: Value) -> Operand:
        shape, dtype = result.spec
        first = operands[0]
        if primitive.op == "cast" and isinstance(first, Operand) and first.value.spec.dtype is dtype:
            return first
        items = tuple([_broadcast(item, shape).access if isinstance(item, Operand) else item for item in operands])
        computed_shape = _without_repeats(shape, *[item for item in items if isinstance(item, Access)])
        access = Access.of(result if computed_shape == shape else Value(Spec(computed_shape, dtype)))
        self.pointwise_nodes[access.value] = Computed(primitive, access, items)
        self.add(self.pointwise_nodes[access.value])
        for item in items:
            if (
                isinstance(item, Access)
                and item.value in self.earlier_shapes
                and item.value.spec.shape == computed_shape
            ):
                self.earlier_shapes[access.value] = self.earlier_shapes[item.value]
        return Operand(access, shape)

    def check(self, primitive: Check, values: Operand, valid: Operand) -> Operand:
        """Bad values do no harm, so their users don't wait for the check, and need no copy of them."""
        if 0 not in values.shape:
            result = Value(Spec(_without_repeats(values.shape, values.access, valid.access), dtypes.bool_))
            self.steps.append(Computed(primitive, Access.of(result), (values.access, valid.access)))
        return values

    def view(self, primitive: View, source: Operand, result: Value) -> Operand:
        shape = result.spec.shape
        if isinstance(primitive, Permute):
            return Operand(source.access.through(tuple(map(primitive.order.index, range(len(shape))))), shape)
        if isinstance(primitive, Broadcast):
            return _broadcast(source, shape)
        if isinstance(primitive, Slice) and _is_whole(primitive, source.shape):
            return source
        if isinstance(primitive, Reshape):
            source = self.before_reshape(source)
            if (same := self.in_shape(source, shape, {})) is not None:
                return same
            # As a copy it can join a group. With more axes it might come out channels-last, and need another.
            if len(source.shape) <= 3 and 0 not in shape and _joins_repeats(source, shape):
                self.add(copy := copy_of(source))
                source = Operand.of(copy.result.value)
            if source.value in self.reshaped_from and merged_axes(source, shape):
                self.add(Computed(primitive, Access.of(result), (), (source,)))
                return Operand.of(result)
            self.reshaped_from[result], self.earlier_shapes[result] = source, source.shape
        self.steps.append(Step(primitive, (source,), (result,)))
        return Operand.of(result)

    def before_reshape(self, operand: Operand) -> Operand:
        return self.reshaped_from.get(operand.value, operand) if operand == Operand.of(operand.value) else operand

    def in_shape(self, operand: Operand, shape: Shape, known: dict[Operand, Operand | None]) -> Operand | None:
        """The operand under another shape, if that needs no reshape in memory.

        Pointwise work between a reshape and its inverse is done in the outer shape.
        """
        operand = self.before_reshape(operand)
        if (same := _reshaped(operand, shape)) is not None:
            return same
        node = self.pointwise_nodes.get(operand.value)
        if operand not in known and node and operand == Operand.of(operand.value) and len(known) < MOST_RESHAPED_NODES:
            known[operand] = None
            items: list[Operand | Number] = []
            for item in node.operands:
                moved = self.in_shape(Operand(item, operand.shape), shape, known) if isinstance(item, Access) else item
                if moved is None:
                    return None
                items.append(moved)
            (known[operand],) = self.results_of(node.primitive, items, (Value(Spec(shape, operand.value.spec.dtype)),))
        return known.get(operand)

    def reduce_before_reshape(self, primitive: Reduce, operand: Operand) -> list[Operand] | None:
        """Reduces in the shape that the operand had before a reshape, if the axes that stay are whole in both."""
        shape = self.earlier_shapes.get(operand.value)
        if shape is None or operand != Operand.of(operand.value) or primitive.op in ("argmax", "argmin"):
            return None
        specs = primitive.infer(Spec(operand.shape, operand.value.spec.dtype))
        kept = _reshaped(Operand(Access.of(Value(specs[0])), operand.shape), shape)
        source = kept and self.in_shape(operand, shape, {})
        if not kept or not source:
            return None
        axes = tuple(axis for axis in range(len(shape)) if axis not in kept.access.axes)
        moved = Reduce(primitive.op, axes, primitive.dtype)
        results = tuple(map(Value, moved.infer(Spec(shape, source.value.spec.dtype))))
        self.add(Step(moved, (source,), results))
        back = tuple(None if axis in axes else kept.access.axes.index(axis) for axis in range(len(shape)))
        return [Operand(Access(result, back), specs[0].shape) for result in results]

    def other(self, primitive: Primitive, operands: list[Operand], results: tuple[Value, ...]) -> Computed | Step:
        result = Access.of(results[0])
        if isinstance(primitive, Iota | RandomBits | MaxPoolGrad | Resample):
            return Computed(primitive, result, (), tuple(operands))
        if isinstance(primitive, Gather):
            return Computed(primitive, result, (operands[1].access,), (operands[0],))
        if not isinstance(primitive, Scatter):
            return Step(primitive, tuple(operands), results)
        base, index, values = operands
        tables = [index, values]
        if index.shape[primitive.axis] > LONGEST_SCANNED_INDEX:
            shape = list(_without_repeats(index.shape, index.access))
            shape[primitive.axis] = index.shape[primitive.axis]
            order, in_order = (Value(Spec(tuple(shape), dtypes.int64)) for _ in range(2))
            keys = (Operand(index.access, order.spec.shape),)
            self.add(Step(Sort(primitive.axis), keys, (order,)))
            self.add(Computed(Gather(primitive.axis, in_range=True), Access.of(in_order), (Access.of(order),), keys))
            tables = [Operand.of(in_order), values, Operand.of(order)]
        return Computed(primitive, result, (base.access,), tuple(tables))

    def copy(self, value: Value) -> Value:
        copy = copy_of(self.operands[value])
        self.steps.append(copy)
        return copy.result.value

    def output(self, value: Value) -> Operand:
        owner = operand = self.operands[value]
        while owner.value in self.reshaped_from:
            owner = self.reshaped_from[owner.value]
        if owner.value not in self.unclaimed or owner.value.spec.size != value.spec.size or not value.spec.size:
            return Operand.of(self.copy(value))
        self.unclaimed.remove(owner.value)
        return operand


def normalize(program: Program) -> NormalProgram:
    normalizer = _Normalizer(program.inputs)
    for node in with_views_inside_products(program):
        normalizer.visit(node)
    outputs = tuple(map(normalizer.output, program.outputs))
    writes = tuple(Write(target, normalizer.copy(source)) for target, source in program.writes)
    steps = _live(simplify(normalizer.steps), {*(item.value for item in outputs), *(write.source for write in writes)})
    guarded = frozenset(source for target, source in writes if target in program.guarded)
    marked = tuple(mark_in_range(steps))
    return NormalProgram(program.inputs, marked, outputs, writes, program.replayed, guarded, program.resident)
