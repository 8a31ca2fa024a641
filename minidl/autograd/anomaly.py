"""Anomaly detection: backward stops at the first NaN, and names the lines of the forward pass that led to it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.autograd.modes import modes, no_grad
from minidl.autograd.tape import Gradients, Node
from minidl.core.switches import switches
from minidl.tensor.declaration import Tensor

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAMES_KEPT = 6


class Origin(NamedTuple):
    frames: list[traceback.FrameSummary]  # the user's, with the innermost last
    gave_nan: bool


def is_anomaly_enabled() -> bool:
    return switches.detect_anomaly


def is_anomaly_check_nan_enabled() -> bool:
    return switches.check_nan


class set_detect_anomaly:
    """Takes effect at once, in every thread. In a `with` statement it is undone at the end."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = switches.detect_anomaly, switches.check_nan
        if mode and modes.tracer is not None:
            modes.tracer.cut("anomaly detection")
        switches.detect_anomaly, switches.check_nan = bool(mode), bool(check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        switches.detect_anomaly, switches.check_nan = self._before


class detect_anomaly:
    """Switches anomaly detection on inside a `with` block, which should hold the forward pass too."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan
        self._changes: list[set_detect_anomaly] = []

    def __enter__(self) -> None:
        self._changes.append(set_detect_anomaly(True, self._check_nan))

    def __exit__(self, *exception: object) -> None:
        self._changes.pop().__exit__()


def _has_values() -> bool:
    return modes.tracer is None or modes.tracer.has_values


@no_grad()
def _has_nan(value: Any) -> bool:
    return switches.check_nan and isinstance(value, Tensor) and value.is_floating_point() and bool(value.isnan().any())


def note_origin(node: Node, results: Sequence[Any]) -> None:
    """A NaN is no error yet, since a `where` may discard it."""
    if _has_values():
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PACKAGE_FOLDER)]
        node.origin = Origin(frames[-_FRAMES_KEPT:], any(map(_has_nan, results)))


def _call_of(node: Node) -> str:
    return "\n" + "".join(traceback.format_list(node.origin.frames)).rstrip()


def _first_with_nan(last: Node) -> Node | None:
    """The oldest node from which a NaN came all the way here. Views and writes have no origin, and pass it on."""
    found, seen = [last], {last}
    for node in found:
        for source, _ in filter(None, node.edges):
            if source not in seen and (source.origin is None or source.origin.gave_nan):
                seen.add(source)
                found.append(source)
    return min((node for node in found if node.origin and node.origin.gave_nan), key=lambda x: x.sequence, default=None)


def _explanation(node: Node, grads: Gradients) -> str:
    if first := _first_with_nan(node):
        name = first.name().removesuffix("Backward")
        return f"The forward pass had NaN already, first in the result of {name}:{_call_of(first)}"
    cause = "Its gradient held NaN when it came in" if any(map(_has_nan, grads)) else "The NaN arose in that backward"
    if node.origin is None:
        return f"{cause}. It has no line, since it is a view or a write, or was recorded with anomaly detection off."
    return f"{cause}. Its forward call was:{_call_of(node)}"


def checked_backward(node: Node, grads: Gradients, needed: Sequence[bool], *, inner: bool) -> Gradients:
    """`node.backward`. The `inner` nodes of a composite have no lines, so the composite's own node answers for them."""
    if not _has_values() or (inner and node.origin is None):
        return node.backward(grads, needed)
    try:
        results = node.backward(grads, needed)
    except Exception as error:
        if node.origin is not None:
            error.add_note(f"The forward call of {node.name()} was:{_call_of(node)}")
        raise
    for at, grad in enumerate(results):
        if needed[at] and _has_nan(grad):
            raise RuntimeError(
                f"Function '{node.name()}' returned nan values in its {at}th output. {_explanation(node, grads)}"
            )
    return results
