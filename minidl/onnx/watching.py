"""Finds the batch sizes at which a model's Python would take another branch.

In one trace the batch size is a large prime, so the sizes that depend on it can be told by their value. The model gets
those as `_Size`s, which remember the arithmetic that is done on them and report each comparison.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autograd.modes import modes
from minidl.core.spec import Spec
from minidl.onnx.trace import ModelTracer
from minidl.tracing.errors import PACKAGE_FOLDER

PRIME = 1_000_003
_LARGEST_OFFSET = 1000  # of a size from a multiple of the batch size
_BATCHES = np.arange(1, 2**16 + 1)  # each comparison is worked out for all of these


def _at_all_batches(number: Any) -> Any:
    return number.at_all_batches() if isinstance(number, _Size) else number


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "_Size", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return _Size(operation(*map(int, operands)), lambda: operation(*map(_at_all_batches, operands)))

    return method


def _comparison(operation: Callable[[Any, Any], Any], fixed: int | None = None) -> Any:
    def method(self: "_Size", other: Any = fixed) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        outcome = operation(int(self), int(other) if isinstance(other, int) else other)
        tracer = modes.tracer
        if isinstance(tracer, WatchingTracer) and not sys._getframe(1).f_code.co_filename.startswith(PACKAGE_FOLDER):
            with np.errstate(all="ignore"):
                differing = _BATCHES[operation(self.at_all_batches(), _at_all_batches(other)) != outcome]
            tracer.turning_points.update(differing[:1].tolist(), differing[-1:].tolist())
        return outcome

    return method


class _Size(int):
    at_all_batches: Callable[[], np.ndarray]

    def __new__(cls, value: int, at_all_batches: Callable[[], np.ndarray]) -> "_Size":
        size = super().__new__(cls, value)
        size.at_all_batches = at_all_batches
        return size

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __eq__, __ne__, __bool__ = _comparison(operator.eq), _comparison(operator.ne), _comparison(operator.ne, 0)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = int.__hash__


def _watched(size: int) -> int:
    multiple = (int(size) + PRIME // 2) // PRIME
    offset = int(size) - multiple * PRIME
    if not multiple or abs(offset) > _LARGEST_OFFSET:
        return size
    return _Size(size, lambda: multiple * _BATCHES + offset)


class WatchingTracer(ModelTracer):
    def __init__(self, most_nodes: float) -> None:
        super().__init__(most_nodes)
        self.turning_points: set[int] = set()

    def shown(self, spec: Spec) -> Spec:
        return Spec(tuple(map(_watched, spec.shape)), spec.dtype)
