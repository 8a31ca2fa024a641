"""A sum over more axes can start in the pass of a sum over fewer, as a bias's gradient in that of an embedding's."""

import math
from collections.abc import Collection, Sequence

from minidl.core.primitives import Reduce
from minidl.core.spec import Shape
from minidl.fusion.ir import Computed, Step

FEWEST_SUMMANDS = 32  # in each partial sum, or else storing them costs what it saves


def can_nest(primitive: Reduce, shape: Shape, inner: Collection[int]) -> bool:
    """Whether it may be a sum over the `inner` axes, and then another over its others."""
    outer = {axis for axis in primitive.axes if shape[axis] != 1}
    is_float_sum = primitive.op == "sum" and primitive.dtype.is_floating_point
    return is_float_sum and outer > set(inner) and math.prod(shape[axis] for axis in inner) >= FEWEST_SUMMANDS


def with_inner_sums_first(steps: Sequence[Computed | Step]) -> list[Computed | Step]:
    """A sum waits for a reduction that could hold it, if only pointwise work and reductions lie between."""
    places = list(range(len(steps)))
    waiting: dict[int, tuple[Reduce, Step]] = {}
    for at, step in enumerate(steps):
        if waiting:
            waiting = {first: pair for first, pair in waiting.items() if pair[1].results[0] not in step.reads}
        if isinstance(step, Step) and isinstance(step.primitive, Reduce):
            shape = step.operands[0].shape
            inner = [axis for axis in step.primitive.axes if shape[axis] != 1]
            for first, (primitive, earlier) in list(waiting.items()):
                if earlier.operands[0].shape == shape and can_nest(primitive, shape, inner):
                    places[first] = at
                    del waiting[first]
            if step.primitive.op == "sum":
                waiting[at] = step.primitive, step
        elif isinstance(step, Step):
            waiting.clear()
    return [steps[at] for at in sorted(range(len(steps)), key=lambda at: (places[at], -at))]
