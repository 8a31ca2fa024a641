"""The arguments of exact_weight_grad.cuh, for kernels whose tiles overhang the output."""

import math
from itertools import count
from typing import Any

from minidl.core.geometry import Axis
from minidl_cupy.device.kernel import ceil_div, divisor
from minidl_cupy.tuning.problem import INPUT, OUTPUT, Problem

_UNIT_AXIS = Axis(1, 1, 1, 0, 0, 1)
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2  # hops of this share of a circle cover it most evenly


def exact_weight_grad(problem: Problem, sharers: int = 1) -> tuple[Any, ...]:
    """`ExactWeightGrad`, where `sharers` threads share each cell."""
    geometry = problem.geometry
    axes = (*geometry.window.axes[::-1], _UNIT_AXIS, _UNIT_AXIS)[:3]
    pixels = geometry.batch * math.prod(geometry.window.output_size)
    steps = ceil_div(pixels, sharers)
    hop = next(hop for hop in count(int(steps * _GOLDEN_SECTION)) if math.gcd(hop, steps) == 1)
    return (
        *(INPUT, OUTPUT),
        tuple((divisor(a.output), divisor(a.kernel), a.input, a.stride, a.before, a.dilation) for a in axes),
        *(divisor(geometry.group_in_channels), divisor(geometry.group_out_channels)),
        *(geometry.in_channels, geometry.out_channels, pixels),
        *(steps, steps * sharers, hop * sharers),
    )
