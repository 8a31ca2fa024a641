"""Finds the reshapes that end a pixel or channel shuffle. No layout makes them views, so they join a group instead."""

import math

from minidl.core.spec import Shape
from minidl.fusion.ir import Operand

# For the permutation of each: how many of its axes make up each axis of the result.
_MERGES = {(0, 1, 4, 2, 5, 3): (1, 1, 2, 2), (0, 1, 3, 5, 2, 4): (1, 3, 1, 1), (0, 2, 1, 3, 4): (1, 2, 1, 1)}


def merged_axes(source: Operand, shape: Shape) -> list[range] | None:
    """The source's axes that make up each axis of `shape`, or None if this reshape ends no shuffle."""
    for order, counts in _MERGES.items():
        if len(order) != len(source.shape) or len(order) != len(source.access.axes) or 0 in shape:
            continue
        runs = [range(sum(counts[:axis]), sum(counts[: axis + 1])) for axis in range(len(counts))]
        is_permuted = all(axis is None or order[axis] == own for own, axis in enumerate(source.access.axes))
        is_mixed = any(sum(source.shape[axis] > 1 for axis in run) > 1 for run in runs)
        if is_permuted and is_mixed and shape == tuple(math.prod(source.shape[run.start : run.stop]) for run in runs):
            return runs if source.value.spec.size == math.prod(shape) else None
    return None
