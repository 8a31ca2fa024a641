"""Chooses a matrix product's plan by its estimated time."""

from functools import lru_cache

from minidl.core.errors import ShapeError
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.matmul import general, hopper
from minidl_cupy.kernels.matmul.problem import MatmulProblem
from minidl_cupy.kernels.matmul.work import Candidate, completed, total_cost
from minidl_cupy.tuning.cost import Cost
from minidl_cupy.tuning.plan import MAX_COUNT, Plan, empty_plan
from minidl_cupy.tuning.problem import Epilogue


@lru_cache(maxsize=64)
def _ranked(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue) -> list[Candidate]:
    sizes = {"rows in all": problem.matrices * problem.m, "columns": problem.n, "terms in a sum": problem.k}
    for label, size in sizes.items():
        if size > MAX_COUNT:
            raise ShapeError(f"matmul: the cupy backend takes at most {MAX_COUNT} {label}, got {size}")
    candidates = [*hopper.candidates(problem, gpu, epilogue), *general.candidates(problem, gpu, epilogue)]
    return sorted(candidates, key=lambda candidate: total_cost(problem, gpu, candidate).cycles)


def least_cost(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue) -> Cost:
    """Of the best plan, for a result that is not empty."""
    return total_cost(problem, gpu, _ranked(problem, gpu, epilogue)[0])


@lru_cache(maxsize=1024)
def matmul_plans(
    problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue, count: int | None = None
) -> tuple[Plan, ...]:
    """The `count` fastest plans by estimate, or all of them."""
    if not problem.size:
        return (empty_plan(gpu),)
    return tuple(completed(problem, gpu, epilogue, each) for each in _ranked(problem, gpu, epilogue)[:count])
