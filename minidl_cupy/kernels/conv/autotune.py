"""Chooses a plan by measuring a few, and keeps the winner on disk."""

from functools import lru_cache

from minidl.core.switches import switches
from minidl_cupy.device import cache as disk
from minidl_cupy.device.cubins import source_key
from minidl_cupy.device.interface import Device
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_MOST_CANDIDATES = 8
_SLOWEST_WORTH_TRYING = 2.0  # times the best estimate


def set_autotune(enabled: bool) -> None:
    """Whether convolutions time a few kernels for each new problem. Also `minidl.backends.cudnn.benchmark`."""
    switches.autotune = bool(enabled)


def shortlist(plans: tuple[Plan, ...]) -> list[Plan]:
    """Each family's best first, since estimates are least sure across families."""
    close = [plan for plan in plans if plan.estimate_us <= _SLOWEST_WORTH_TRYING * plans[0].estimate_us]
    leaders = list({plan.family: plan for plan in reversed(close)}.values())
    return [*leaders, *(plan for plan in close if plan not in leaders)][:_MOST_CANDIDATES]


@lru_cache(maxsize=4096)
def tuned_algorithm(problem: Problem, device: Device) -> str:
    """Raises MemoryError, and remembers nothing, if the scratch buffers don't fit."""
    plans = shortlist(candidate_plans(problem, device.properties))
    if len(plans) == 1:
        return plans[0].algorithm
    sources = sorted(source_key(launch.kernel) for plan in plans for launch in plan.launches)
    key = disk.key_of(repr(device.properties), repr(problem), *sources)
    stored = disk.read("tuning", key)
    for plan in plans:
        if plan.algorithm.encode() == stored:
            return plan.algorithm
    from minidl_cupy.tuning.measure import measure_plans  # imports CuPy

    times = measure_plans(plans, problem.sizes, problem.dtype, device)
    winner = plans[times.index(min(times))].algorithm
    disk.write("tuning", key, winner.encode())
    return winner


def best_plan(problem: Problem, device: Device, epilogue: Epilogue | None = None) -> Plan:
    """The estimated best plan or, with autotuning on, the measured best where it can take this epilogue."""
    plans = candidate_plans(problem, device.properties, epilogue)
    if not switches.autotune or len(plans) == 1:
        return plans[0]
    winner = tuned_algorithm(problem, device)
    return next((plan for plan in plans if plan.algorithm == winner), plans[0])
