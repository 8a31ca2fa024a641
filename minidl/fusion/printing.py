"""Units as text, for people."""

from collections.abc import Iterable

from minidl.core.program import Value
from minidl.core.spec import Spec
from minidl.fusion.ir import Access, Expression, Group, Step, Unit


def _spell(spec: Spec) -> str:
    return f"{spec.dtype.name}{list(spec.shape)}"


def title(unit: Unit) -> str:
    """One line: the anchor, the pointwise operations by count, the reductions and the domain."""
    if isinstance(unit, Step):
        return f"{unit.primitive.name} {list(unit.results[0].spec.shape)}"

    def operations(expression: Expression | None) -> list[str]:
        names = [node.primitive.name for node in expression.nodes] if expression else []
        return names if len(names) <= 2 else [*filter(str.istitle, names), f"{len(names)} ops"]

    anchor = [unit.anchor.primitive.name] if unit.anchor else []
    reductions = [reduction.primitive.op for reduction in unit.reductions]
    return (
        f"{' + '.join([*operations(unit.prologue), *anchor, *operations(unit.body), *reductions])} {list(unit.shape)}"
    )


class Printer:
    """Names values as it meets them: in0, in1, ... for inputs, and v0, v1, ... for the rest."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.names = {value: f"in{number}" for number, value in enumerate(inputs)}
        self.input_count = len(self.names)

    def name(self, value: Value) -> str:
        return self.names.setdefault(value, f"v{len(self.names) - self.input_count}")

    def call(self, results: Iterable[Value], operation: str, operands: Iterable[object]) -> str:
        arguments = ", ".join(self.name(item) if isinstance(item, Value) else repr(item) for item in operands)
        return f"{', '.join(map(self.name, results))} = {operation}({arguments})"

    def memory(self, verb: str, values: Iterable[Value]) -> list[str]:
        items = [f"{self.name(value)}: {_spell(value.spec)}" for value in dict.fromkeys(values)]
        return [f"{verb} {', '.join(items)}"] if items else []

    def nodes(self, expression: Expression) -> list[str]:
        lines = []
        for node in expression.nodes:
            operands = [item.value if isinstance(item, Access) else item for item in node.operands]
            tables = [table.value for table in node.tables]
            lines.append(self.call([node.result.value], node.primitive.name, [*operands, *tables]))
        return lines

    def lines(self, unit: Unit) -> list[str]:
        lines = self.memory("load", unit.reads)
        if isinstance(unit, Group) and unit.prologue:
            lines += self.nodes(unit.prologue)
        if step := unit.anchor if isinstance(unit, Group) else unit:
            lines.append(self.call(step.results, step.primitive.name, step.reads))
        if isinstance(unit, Group):
            lines += self.nodes(unit.body)
            for primitive, operand, results in unit.reductions:
                lines.append(
                    self.call([item.value for item in results], primitive.op, [operand.value, unit.reduced_axes])
                )
            lines += self.nodes(unit.finale)
        return [*lines, *self.memory("store", unit.stores)]
