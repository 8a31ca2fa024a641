"""Runs a primitive or a program on a backend, and compares the results with the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.backend import Backend, Buffer, Executable
from minidl.core.dtypes import Number
from minidl.core.primitives import Primitive
from minidl.core.program import Node, Program, Value, Write, make_node
from minidl.core.spec import Spec
from minidl.testing.operands import place
from minidl.testing.references import reference, spec_of
from minidl.testing.tolerances import Expected, assert_matches, rounded


def read(backend: Backend, buffer: Buffer) -> np.ndarray:
    """A buffer's values, in memory of their own."""
    return np.array(backend.to_host(buffer))


def assert_holds(backend: Backend, buffer: Buffer, values: np.ndarray, label: str = "buffer") -> None:
    _compare(read(backend, buffer), spec_of(values), Expected(values), label)


def _compare(actual: np.ndarray, spec: Spec, expected: Expected, label: str) -> None:
    if spec_of(actual) != spec:
        raise AssertionError(f"{label} is {spec_of(actual)}, expected {spec}")
    assert_matches(actual, expected, label)


def check_primitive(
    backend: Backend,
    primitive: Primitive,
    *operands: np.ndarray | Number,
    layout: str | Sequence[str] = "contiguous",
    exact: bool = False,
) -> tuple[np.ndarray, ...]:
    """Checks the results' shapes, dtypes and values, and that no operand changed. Returns the results.

    `layout` is one of LAYOUTS, or one for each operand. `exact` allows no error but the last rounding.
    """
    layouts = [layout] * len(operands) if isinstance(layout, str) else layout
    placed = [
        place(backend, operand, its_layout) if isinstance(operand, np.ndarray) else (operand, operand)
        for operand, its_layout in zip(operands, layouts, strict=True)
    ]
    values = [value for _, value in placed]
    specs = primitive.infer(*[spec_of(value) if isinstance(value, np.ndarray) else value for value in values])
    results = tuple(read(backend, result) for result in backend.run(primitive, *[buffer for buffer, _ in placed]))
    for number, (result, spec, expected) in enumerate(zip(results, specs, reference(primitive, *values), strict=True)):
        _compare(result, spec, Expected(expected.values) if exact else expected, f"result {number} of {primitive}")
    for number, (buffer, value) in enumerate(placed):
        if isinstance(value, np.ndarray):
            assert_holds(backend, buffer, value, f"operand {number} after {primitive}")
    return results


class ProgramBuilder:
    """Writes a Program by hand: `builder(primitive, *operands)` adds a node and returns its first result."""

    def __init__(self, *examples: np.ndarray) -> None:
        self.inputs = tuple(Value(spec_of(example)) for example in examples)
        self.nodes: list[Node] = []

    def __call__(self, primitive: Primitive, *operands: Value | Number) -> Value:
        self.nodes.append(make_node(primitive, *operands))
        return self.nodes[-1].results[0]

    def build(self, *outputs: Value, writes: dict[Value, Value] | None = None, replayed: bool = False) -> Program:
        """Inputs that are written count as resident, as parameters would."""
        deferred = tuple(Write(*pair) for pair in (writes or {}).items())
        return Program(self.inputs, tuple(self.nodes), outputs, deferred, frozenset(writes or ()), replayed)


def check_program(
    backend: Backend, program: Program, executable: Executable, *inputs: Buffer, error: float | None = None
) -> tuple[Buffer, ...]:
    """Calls `executable` once, checks its outputs and what its inputs then hold, and returns the outputs.

    Results must equal the reference run node by node, or be within `error` times their largest magnitude.
    """
    known: dict[Value, Any] = {
        value: read(backend, buffer) for value, buffer in zip(program.inputs, inputs, strict=True)
    }
    for node in program.nodes:
        operands = [known[operand] if isinstance(operand, Value) else operand for operand in node.operands]
        for value, expected in zip(node.results, reference(node.primitive, *operands), strict=True):
            known[value] = rounded(expected.values, value.spec.dtype)
    outputs = executable(*inputs)
    written = dict(program.writes)
    final = [written.get(value, value) for value in program.inputs]
    for label, buffers, values in (("output", outputs, program.outputs), ("input", inputs, final)):
        for number, (buffer, value) in enumerate(zip(buffers, values, strict=True)):
            expected = Expected(known[value])
            if error is not None and value.spec.dtype in dtypes.FLOATS:
                wide = known[value].astype(np.float64)
                expected = Expected(wide, error * np.abs(wide).max(initial=0))
            _compare(read(backend, buffer), value.spec, expected, f"{label} {number}")
    return outputs
