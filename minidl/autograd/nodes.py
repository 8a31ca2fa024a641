"""The nodes that operations on tensors record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from minidl.autograd.rules import EXACT_RULES, JOINT_RULES, WIDENED_RULES, Formula, filled, sum_to, where
from minidl.autograd.tape import Edge, Gradients, Node, Saved
from minidl.autograd.views import read_tensor, transpose
from minidl.core.dtypes import compute_dtype
from minidl.core.primitives import Primitive
from minidl.core.spec import Spec
from minidl.tensor.declaration import Tensor
from minidl.tensor.steps import Steps

_OPERANDS = {"a": 0, "b": 1, "c": 2, "d": 3, "e": 4}
_RESULTS = {"out": 0, "second": 1}


class _Formula(NamedTuple):
    function: Formula
    parameters: tuple[str, ...]
    operands: tuple[tuple[str, int], ...]
    results: tuple[tuple[str, int], ...]


@cache
def _formula(name: str, position: int) -> _Formula:
    formulas = EXACT_RULES.get(name) or WIDENED_RULES[name]
    function = formulas[min(position, len(formulas) - 1)]
    assert function is not None, "only floating-point operands have a history"
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    operands = tuple(item for item in _OPERANDS.items() if item[0] in parameters)
    return _Formula(function, parameters, operands, tuple(item for item in _RESULTS.items() if item[0] in parameters))


class PrimitiveNode(Node):
    """A primitive, differentiated by its rule. `specs` has a number where the operand was one."""

    def __init__(
        self,
        primitive: Primitive,
        edges: Sequence[Edge | None],
        specs: Sequence[Any],
        operands: Sequence[Any],
        results: Sequence[Tensor],
    ) -> None:
        super().__init__(edges)
        self.primitive, self.specs, self.result_count = primitive, specs, len(results)
        saved: dict[str, Saved] = {}
        self.saved = saved
        name = primitive.name
        if name in JOINT_RULES:
            saved.update(zip(_OPERANDS, map(Saved, operands), strict=False))
            saved.update(zip(_RESULTS, map(Saved, results), strict=False))
            return
        for position, edge in enumerate(edges):
            if edge is not None:
                formula = _formula(name, position)
                for key, index in formula.operands:
                    if type(specs[index]) is Spec:
                        saved[key] = Saved(operands[index])
                for key, index in formula.results:
                    saved[key] = Saved(results[index])

    def name(self) -> str:
        name = self.primitive.name
        return f"{name[0].upper()}{name[1:]}Backward"

    def _unpack(self, key: str) -> Any:
        assert self.saved is not None
        if key in _RESULTS:
            saved = self.saved[key]
            return saved.unpack(self, (self, _RESULTS[key]) if saved.spec.dtype.is_floating_point else None)
        index = _OPERANDS[key]
        return self.saved[key].unpack(self, self.edges[index]) if key in self.saved else self.specs[index]

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        name = self.primitive.name
        if name in JOINT_RULES:
            return self._joint_backward(grads[0], needed)
        prepare: Callable[[Any], Any] = self._widen if name in WIDENED_RULES else _unchanged
        grads = [prepare(grad) for grad in grads]
        known = {"grad": grads[0], "grads": grads, "primitive": self.primitive, "specs": self.specs}
        results: list[Tensor | None] = [None] * len(needed)
        for position, need in enumerate(needed):
            if need:
                formula, known["position"] = _formula(name, position), position
                for key in formula.parameters:
                    if key not in known:
                        known[key] = prepare(self._unpack(key))
                grad, spec = formula.function(*[known[key] for key in formula.parameters]), self.specs[position]
                results[position] = grad if grad._spec == spec else sum_to(grad, spec)
        return results

    def _joint_backward(self, grad: Tensor | None, needed: Sequence[bool]) -> Gradients:
        operands, results = list(map(self._unpack, list(_OPERANDS)[: len(needed)])), list(map(self._unpack, _RESULTS))
        grads = JOINT_RULES[self.primitive.name](self.primitive, grad, operands, results, needed)
        return [grads[position] if need else None for position, need in enumerate(needed)]

    def _widen(self, operand: Any) -> Any:
        primitive: Any = self.primitive
        return operand._cast(compute_dtype(primitive.dtype)) if isinstance(operand, Tensor) else operand


def _unchanged(operand: Any) -> Any:
    return operand


class ViewNode(Node):
    """A view of a tensor, reached by taking that tensor's own steps `back` to the storage, and then `steps`."""

    def __init__(self, source: Edge, steps: Steps, back: Steps = ()) -> None:
        super().__init__((source,))
        self.steps, self.back = steps, back

    def name(self) -> str:
        return f"{self.steps[-1][0].name}Backward" if self.steps else "CloneBackward"

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        assert grads[0] is not None
        grad = transpose(self.steps, grads[0])
        if not self.back:
            return (grad,)
        grad = read_tensor(self.back, grad)
        # Elements of the tensor that lie on one element of the storage share its gradient.
        return (grad / read_tensor(self.back, transpose(self.back, filled(grad, grad.shape, 1))),)


class WriteNode(Node):
    """A tensor after a write to a view of it, given as for `ViewNode`. Its edges are the old tensor and the value."""

    def __init__(self, old: Edge | None, value: Edge | None, steps: Steps, back: Steps = ()) -> None:
        super().__init__((old, value))
        self.steps, self.back = steps, back

    def name(self) -> str:
        return "CopyBackward"

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        (grad,) = grads
        assert grad is not None
        written = read_tensor(self.steps, transpose(self.back, grad)) if self.steps or self.back else grad
        if not needed[0]:
            return None, written
        if written is grad:
            return filled(grad, grad.shape, 0), written
        reached = read_tensor(self.back, transpose(self.steps, filled(grad, written.shape, 1)))
        return where(reached == 0, grad, 0), written


class TransferNode(Node):
    """A move from the backend named `source`."""

    def __init__(self, edge: Edge, source: Any) -> None:
        super().__init__((edge,))
        self.source = source

    def name(self) -> str:
        return "ToCopyBackward"

    def backward(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        assert grads[0] is not None
        return (grads[0].to(self.source),)
