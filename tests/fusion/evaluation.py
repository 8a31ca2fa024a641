"""Runs a fused program with NumPy, unit by unit, so that fusion can be checked with no kernel compiled."""

import numpy as np

from minidl.core.primitives import Check, Pointwise
from minidl.fusion import Access, Group, Step
from minidl.fusion.ir import NORMAL_CDF
from minidl.numpy_backend import NumpyBackend


def run(primitive, *operands):
    if primitive.name != NORMAL_CDF:
        return NumpyBackend().run(primitive, *operands)
    for op, *numbers in (("mul", 0.5**0.5), ("erf",), ("mul", 0.5), ("add", 0.5)):
        operands = run(Pointwise(op, primitive.dtype), *operands, *numbers)
    return operands


def in_domain(array, axes, rank):
    """An array with its own axes, as one that broadcasts over the domain."""
    varying = [axis for axis in axes if axis is not None]
    array = array.reshape([size for size, axis in zip(array.shape, axes, strict=True) if axis is not None])
    return np.expand_dims(array.transpose(np.argsort(varying)), [axis for axis in range(rank) if axis not in varying])


def from_domain(array, access):
    varying = [axis for axis in access.axes if axis is not None]
    others = [axis for axis in range(array.ndim) if axis not in varying]
    sizes = [size for size in access.value.spec.shape if size != 1]
    moved = array.transpose([*varying, *others])[(..., *[0] * len(others))]
    return np.broadcast_to(moved, sizes).reshape(access.value.spec.shape)


class Machine:
    """Its memory holds only what was stored. A write lands in its target at once, as it does on a card."""

    def __init__(self, fused, inputs):
        self.memory = {value: array.copy() for value, array in zip(fused.inputs, inputs, strict=True)}
        self.targets = {source: target for target, source in fused.writes}

    def whole(self, operand):
        return np.broadcast_to(
            in_domain(self.memory[operand.value], operand.access.axes, len(operand.shape)), operand.shape
        )

    def evaluate(self, expression, known, shape):
        rank = len(shape)
        known.update({access: in_domain(self.memory[access.value], access.axes, rank) for access in expression.loads})
        for node in expression.nodes:
            operands = [known[item] if isinstance(item, Access) else item for item in node.operands]
            if isinstance(node.primitive, Check):
                node.primitive.verify(*np.broadcast_arrays(*operands))
            elif node.tables or not operands:
                own = [from_domain(operand, node.result) for operand in operands]
                (result,) = run(node.primitive, *map(self.whole, node.tables), *own)
                known[node.result] = in_domain(result, node.result.axes, rank)
            else:
                (result,) = run(node.primitive, *operands)
                known[node.result] = result.reshape((1,) * (rank - result.ndim) + result.shape)
        return {access.value: from_domain(known[access], access).copy() for access in expression.stores}

    def store(self, stored):
        for value, array in stored.items():
            if value in self.targets:
                self.memory[self.targets[value]][...] = array
            else:
                self.memory[value] = array

    def run_unit(self, unit):
        if isinstance(unit, Step):
            results = run(unit.primitive, *map(self.whole, unit.operands))
            self.memory.update(zip(unit.results, results, strict=True))
            return
        known = {}
        if unit.prologue:
            access, shape = unit.anchor.operands[0]
            self.evaluate(unit.prologue, before := {}, shape)
            operands = [np.broadcast_to(before[access], shape)]
        if unit.anchor:
            operands = operands if unit.prologue else map(self.whole, unit.anchor.operands)
            known.update(zip(map(Access.of, unit.anchor.results), run(unit.anchor.primitive, *operands), strict=True))
        stored, summaries = self.evaluate(unit.body, known, unit.shape), {}
        for primitive, operand, results in unit.reductions:
            whole = np.broadcast_to(known[operand], unit.shape)
            reduced = run(type(primitive)(primitive.op, unit.reduced_axes, primitive.dtype), whole)
            summaries.update(zip(results, reduced, strict=True))
        self.store(stored)
        self.store(self.evaluate(unit.finale, summaries, unit.shape))


def evaluate(fused, inputs):
    """The outputs, and what the inputs hold afterwards. A stage's units run backwards, as they may."""
    machine = Machine(fused, inputs)
    for stage in fused.stages:
        for unit in reversed(stage):
            machine.run_unit(unit)
            if isinstance(unit, Group) and unit.link and unit.link.is_last:
                for value in unit.link.private:
                    del machine.memory[value]
    return [*map(machine.whole, fused.outputs), *(machine.memory[value] for value in fused.inputs)]
