"""Seeded random problems, shaped so that every family of kernels gets its share."""

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import ShapeError
from minidl_cupy.tuning.problem import PARTIAL_ORDERS, PASSES
from tests.minidl_cupy.kernels.conv.harness import make_problem

# Each style lists its groups, and a group's input and output channels.
STYLES = (
    ((1, 1, 2, 3, 24), (1, 2, 3, 7, 8, 19, 20), (1, 2, 3, 7, 8, 19, 20)),
    ((1, 1, 1, 2), (32, 48, 64, 72, 136), (24, 64, 96, 136, 264)),
    ((1,), (8, 16, 24, 32, 64), (8, 16, 24, 32, 64)),
    ((2, 4, 9, 16), (4, 8, 16, 24), None),
    ((3, 8, 24, 40, 72), (1,), (1, 1, 1, 2)),
    ((1,), (1, 3, 3, 4, 6), (8, 16, 24, 64)),
)
LARGEST_SIZE = {1: 300, 2: 24, 3: 9}


def draw_problem(generator, max_flops):
    def pick(choices):
        return choices[generator.integers(len(choices))]

    while True:
        groups, in_channels, out_channels = (choices and pick(choices) for choices in pick(STYLES))
        rank, conv_pass = pick((1, 2, 2, 2, 3)), pick(PASSES)
        if generator.random() < 0.5:  # as in real networks
            kernel, stride = pick((1, 2, 3, 3, 3, 4, 5, 7)), pick((1, 1, 2))
            kernel, options = (kernel,) * rank, {"stride": stride, "padding": pick((0, kernel // 2, kernel // 2))}
        else:
            kernel = tuple(pick((1, 2, 3, 4, 5)) for _ in range(rank))
            options = {
                "stride": [pick((1, 1, 2, 3, 6)) for _ in range(rank)],
                "dilation": [pick((1, 1, 2, 3)) for _ in range(rank)],
                "padding": [(pick((0, 1, 2, 5)), pick((0, 1, 2, 5))) for _ in range(rank)],
            }
        if conv_pass == "weight_grad" and generator.random() < 0.4:
            options |= {"splits": pick((1, 2, 5, 70)), "partial_order": pick(PARTIAL_ORDERS)}
        size = [int(generator.integers(1, LARGEST_SIZE[rank] + 1)) for _ in range(rank)]
        shapes = (
            (pick((1, 2, 3, 9, 40)), *size, groups * in_channels),
            (groups * (out_channels or in_channels), *kernel, in_channels),
        )
        dtype = pick(
            (
                dtypes.bfloat16,
                dtypes.bfloat16,
                dtypes.bfloat16,
                dtypes.float16,
                dtypes.float32,
                dtypes.float32,
                dtypes.float64,
            )
        )
        try:
            problem = make_problem(
                conv_pass, *shapes, dtype, groups=groups, precision=pick(("high", "high", "high", "highest")), **options
            )
        except ShapeError:  # the filter is larger than the padded input
            continue
        if problem.geometry.flops <= max_flops and problem.nbytes <= max_flops / 50:
            return problem


def draw_cases(seed, count, max_flops, plans_of):
    """Yields (problem, plan, bias). Every specialized family that serves a problem is as likely as the general ones."""
    generator = np.random.default_rng(seed)
    for _ in range(count):
        problem = draw_problem(generator, max_flops)
        bias = problem.conv_pass != "weight_grad" and bool(generator.integers(2))
        by_family = {}
        for plan in plans_of(problem, bias):
            by_family.setdefault("mma" if plan.family == "fma" else plan.family, []).append(plan)
        plans = list(by_family.values())[generator.integers(len(by_family))]
        yield problem, plans[generator.integers(len(plans))], bias
