"""Rewrites a step to read static input buffers in place of the inputs that move from call to call."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.core.dtypes import DType
from minidl.core.primitives import Check, Pointwise, Primitive, View
from minidl.core.program import Node, Program, Value, Write, make_node


class StaticStep(NamedTuple):
    """`step` takes static inputs in place of the moving ones. The other two take the moving, then the static ones."""

    step: Program
    filling: Program
    emptying: Program


def _only_casts(program: Program) -> dict[Value, DType]:
    """The values that are only ever cast to one other dtype, as images are under autocast."""
    uses: dict[Value, set[Primitive | None]] = defaultdict(set)
    for node in program.nodes:
        for operand in node.operands:
            if isinstance(operand, Value):
                uses[operand].add(node.primitive)
    for value in (*program.outputs, *(value for write in program.writes for value in write)):
        uses[value].add(None)
    return {
        value: use.dtype
        for value, (use, *others) in uses.items()
        if not others and isinstance(use, Pointwise) and use.op == "cast"
    }


def _hoist_checks(program: Program, moving: Sequence[Value]) -> tuple[Program, list[Node]]:
    """Takes the checks out of a step, if they need only arithmetic on its moving inputs, as those of labels do.

    Done on the way to the static inputs, they are over when the step begins, so the host waits for none of the step.
    """
    known, early = set(moving), []
    for node in program.nodes:
        arrays = [operand for operand in node.operands if isinstance(operand, Value)]
        if isinstance(node.primitive, Pointwise | View | Check) and known.issuperset(arrays):
            known.update(node.results)
            early.append(node)
        elif isinstance(node.primitive, Check):
            return program, []
    if not any(isinstance(node.primitive, Check) for node in early):
        return program, []
    nodes = tuple(
        Node(Pointwise("cast", node.results[0].spec.dtype), node.operands[:1], node.results)
        if isinstance(node.primitive, Check)
        else node
        for node in program.nodes
    )
    return dataclasses.replace(program, nodes=nodes), early


def with_static_inputs(program: Program, moving: Sequence[int]) -> StaticStep:
    """An input that is only cast is cast on its way to the static input, which saves a pass over it."""
    originals = [program.inputs[at] for at in moving]
    program, checks = _hoist_checks(program, originals) if program.atomic else (program, [])
    casts = _only_casts(program)
    fills = [make_node(Pointwise("cast", casts.get(value, value.spec.dtype)), value) for value in originals]
    buffers = {value: Value(fill.results[0].spec) for value, fill in zip(originals, fills, strict=True)}
    renamed: dict[Any, Any] = {value: buffer for value, buffer in buffers.items() if value in casts}
    step = dataclasses.replace(
        program,
        inputs=tuple(renamed.get(value, value) for value in program.inputs),
        nodes=tuple(
            node._replace(operands=(renamed[node.operands[0]],))
            if node.operands and node.operands[0] in renamed
            else node
            for node in program.nodes
        ),
        disposable=program.disposable.union(originals),  # their static inputs are copied back only if all went well
    )
    both = (*originals, *buffers.values())
    filled = tuple(Write(buffer, fill.results[0]) for buffer, fill in zip(buffers.values(), fills, strict=True))
    emptied = tuple(Write(target, buffers[target]) for target, _ in program.writes if target in buffers)
    return StaticStep(step, Program(both, (*checks, *fills), (), filled), Program(both, (), (), emptied))
