"""Comparing plain values as a computation would tell them apart, and showing them."""

import reprlib
from collections.abc import Iterable
from typing import Any

from minidl.core.dtypes import DType
from minidl.tensor.declaration import Tensor
from minidl.tensor.devices import device
from minidl.tracing.tracer import Guard

# Compared by value, and never looked inside.
VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), DType, device})
MISSING: Any = type("Missing", (), {"__repr__": lambda self: "absent"})()


def same(first: Any, second: Any) -> bool:
    """The same object, or equal values that no computation tells apart."""
    if first is second:
        return True
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    return repr(first) == repr(second) if kind in (float, complex) else kind in VALUES and first == second


def _unchanged(now: Any, then: Any) -> bool:
    if same(now, then):
        return True
    if type(now) is not type(then) or isinstance(now, Tensor):
        return False
    return len(now) == len(then) and all(map(_unchanged, now, then)) if type(now) in (tuple, list) else now == then


def first_failure(guards: Iterable[Guard]) -> str | None:
    for getter, then in guards:
        if (now := getter()) is not then and not _unchanged(now, then):
            return f"a setting changed from {shown(then)} to {shown(now)}"
    return None


def shown(value: Any) -> str:
    """Short, and with no call of the user's code."""
    plain = value is MISSING or type(value) in VALUES
    return reprlib.repr(value) if plain else f"a {type(value).__name__}"
