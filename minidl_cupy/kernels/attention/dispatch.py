"""Chooses each pass's schedule."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Launch, ceil_div
from minidl_cupy.kernels.attention.hopper import Pass, Schedule, launch_of, padded_width, units_of
from minidl_cupy.kernels.attention.problem import AttentionProblem

MAX_WIDTH = 128


def _schedules(problem: AttentionProblem, kind: Pass) -> Iterator[Schedule]:
    if max(problem.query.shape[2], problem.key.shape[2]) <= 64 and padded_width(problem) <= 64:
        yield Schedule(1, 64, 2)
    yield Schedule(2, 128, 1, True) if kind == "forward" else Schedule(2, 64)
    yield Schedule(2, 64)


def best_schedule(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Schedule:
    return next(each for each in _schedules(problem, kind) if launch_of(problem, gpu, kind, each))


def best_launch(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> tuple[Launch, str]:
    schedule = best_schedule(problem, gpu, kind)
    launch = launch_of(problem, gpu, kind, schedule)
    assert launch
    return launch, schedule.name


def mask_grad_slots(problem: AttentionProblem, gpu: DeviceProperties) -> int:
    """In how many partial sums the gradient of a mask that the batch shares is best gathered."""
    schedule, (batch, heads, queries, _) = best_schedule(problem, gpu, "query_grad"), problem.query.shape
    each, at_once = heads * units_of(queries, schedule, problem.causal), gpu.sm_count * schedule.blocks
    choices = range(1, min(batch, ceil_div(3 * at_once, each)) + 1)
    return min(choices, key=lambda slots: ceil_div(slots * each, at_once) * (ceil_div(batch, slots) + 1))
