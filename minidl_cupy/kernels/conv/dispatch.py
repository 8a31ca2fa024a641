"""Chooses a plan by its estimated time. Nothing is measured, so the choice is the same in every run."""

from functools import lru_cache

from minidl.core.errors import ShapeError
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv import depthwise, hopper, implicit_gemm, narrow, pointwise, rolling, stem, thin, window
from minidl_cupy.kernels.conv.padded import padded_plans
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.plan import MAX_COUNT, WORKSPACE_LIMIT, Plan, empty_plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, Epilogue, Problem

# Each family's `plans(problem, gpu, epilogue)` yields those of its plans that serve the problem.
SPECIALIZED = (depthwise, hopper, narrow, pointwise, rolling, stem, thin, window)


def _check_limits(problem: Problem) -> None:
    sliding = problem.geometry.window
    counts = {
        "pixels in the input": problem.size_of(INPUT) // max(problem.geometry.in_channels, 1),
        "pixels in the output": problem.size_of(OUTPUT) // max(problem.geometry.out_channels, 1),
        "elements in the weight": problem.size_of(WEIGHT),
        "cells along a padded axis": max(axis.input + axis.before + abs(axis.after) for axis in sliding.axes),
        "as a stride or dilation": max(*sliding.stride, *sliding.dilation),
    }
    for label, count in counts.items():
        if count > MAX_COUNT:
            raise ShapeError(f"conv{sliding.rank}d: the cupy backend takes at most {MAX_COUNT} {label}, got {count}")


@lru_cache(maxsize=1024)
def candidate_plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue | None = None) -> tuple[Plan, ...]:
    """Every plan that serves the problem, the fastest by estimate first. Only statistics by sample may have none."""
    _check_limits(problem)
    if not problem.size_of(problem.result):
        return (empty_plan(gpu),)
    epilogue = epilogue or store_epilogue(problem)
    if epilogue.samples > 1:
        plans = [*depthwise.plans_by_sample(problem, gpu, epilogue), *hopper.plans(problem, gpu, epilogue)]
    else:
        plans = list(implicit_gemm.plans(problem, gpu, epilogue))  # these serve every problem
        if not problem.is_empty and problem.partial_order == "channels_last":
            plans += [plan for family in SPECIALIZED for plan in family.plans(problem, gpu, epilogue)]
            plans += padded_plans(problem, gpu, epilogue, candidate_plans)
    allowed = [plan for plan in plans if problem.splits or plan.workspace_bytes <= WORKSPACE_LIMIT]
    return tuple(sorted(allowed, key=lambda plan: plan.estimate_us))


def plan_conv(
    problem: Problem, gpu: DeviceProperties, epilogue: Epilogue | None = None, algorithm: str | None = None
) -> Plan:
    """The best plan, or the best of those that `algorithm` names in full or by family."""
    plans = candidate_plans(problem, gpu, epilogue)
    for plan in plans:
        if algorithm in (None, plan.algorithm, plan.family) or not plan.launches:
            return plan
    names = ", ".join(plan.algorithm for plan in plans)
    raise ValueError(f"algorithm {algorithm!r} cannot serve this {problem.conv_pass} problem; use one of {names}")
