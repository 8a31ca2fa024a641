"""Chooses each pass's schedule by its estimated time."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Launch, Pointer, ceil_div
from minidl_cupy.kernels.attention.hopper import Pass, Schedule, launch_of, padded_width, units_of
from minidl_cupy.kernels.attention.problem import AttentionProblem

MAX_WIDTH = 128
_UNHIDDEN_LOAD_US = 2.7  # of a work tile's resident rows, where they have only one stage


class Candidate(NamedTuple):
    """The microseconds are those of a full SM of an H200, for a work tile's start and for each of its steps."""

    schedule: Schedule
    start_us: float
    step_us: float
    is_tight: bool = False  # it has no registers to spare for a mask or dropout


# By the widest head that they take.
CANDIDATES: dict[tuple[Pass, int], tuple[Candidate, ...]] = {
    ("forward", 32): (
        Candidate(Schedule(4, 64, overlap=True), 1.4, 0.87),
        Candidate(Schedule(2, 80, blocks=2), 1.3, 1.1),
        Candidate(Schedule(1, 64, blocks=4), 0.8, 1.2),
    ),
    ("forward", 64): (
        Candidate(Schedule(4, 80), 1.77, 1.24),
        Candidate(Schedule(4, 64, overlap=True), 1.75, 1.04),
        Candidate(Schedule(2, 80, blocks=2), 1.64, 1.31),
        Candidate(Schedule(1, 64, blocks=3), 1.6, 1.6),
    ),
    ("forward", 128): (
        Candidate(Schedule(2, 96, overlap=True), 1.76, 1.17),
        Candidate(Schedule(2, 128, overlap=True), 1.95, 1.42, is_tight=True),
        Candidate(Schedule(1, 64, blocks=2), 2.0, 2.0),
    ),
    ("query_grad", 32): (
        Candidate(Schedule(4, 64), 2.0, 0.95, is_tight=True),
        Candidate(Schedule(4, 48), 2.0, 0.78),
        Candidate(Schedule(1, 64, blocks=3), 1.1, 1.1),
    ),
    ("query_grad", 64): (
        Candidate(Schedule(2, 128, overlap=True), 1.62, 1.26, is_tight=True),
        Candidate(Schedule(2, 112), 1.44, 1.19),
        Candidate(Schedule(3, 96), 1.81, 1.31, is_tight=True),
        Candidate(Schedule(3, 64), 1.7, 0.95),
        Candidate(Schedule(1, 64, blocks=2), 1.63, 1.63),
    ),
    ("query_grad", 128): (
        Candidate(Schedule(2, 64, overlap=True), 4.05, 0.97),
        Candidate(Schedule(1, 64, blocks=2), 1.5, 3.0),
    ),
    ("key_grad", 32): (
        Candidate(Schedule(4, 48), 1.2, 0.95),
        Candidate(Schedule(2, 128), 0.8, 1.35),
        Candidate(Schedule(1, 64, blocks=3), 1.05, 1.05),
    ),
    ("key_grad", 64): (
        Candidate(Schedule(2, 128), 0.9, 1.61, is_tight=True),
        Candidate(Schedule(2, 112), 0.84, 1.5),
        Candidate(Schedule(2, 64, overlap=True), 0.7, 0.98),
        Candidate(Schedule(1, 64, blocks=2), 1.65, 1.65),
    ),
    ("key_grad", 128): (
        Candidate(Schedule(2, 64), 1.32, 1.64, is_tight=True),
        Candidate(Schedule(2, 48, overlap=True), 1.87, 1.17, is_tight=True),
        Candidate(Schedule(2, 48), 1.3, 1.3),
    ),
}


class Choice(NamedTuple):
    estimate_us: float
    schedule: Schedule
    launch: Launch


def choices(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Iterator[Choice]:
    width, is_plain = padded_width(problem), not problem.mask and problem.seeds == Pointer(None)
    for schedule, start_us, step_us, is_tight in CANDIDATES[kind, width if width <= 64 else MAX_WIDTH]:
        if (is_tight and not is_plain) or not (launch := launch_of(problem, gpu, kind, schedule)):
            continue
        params, operands = launch.params, launch.params["operands"]
        tiles = 1 + (problem.causal and params["last_tile"] > 0)
        steps = ceil_div(operands["columns"] + (tiles - 1) * 64 * schedule.consumers, schedule.tile_n) + (tiles - 1) / 2
        steps *= operands["group"] if kind == "key_grad" else 1
        start_us += _UNHIDDEN_LOAD_US * (params["resident"]["stages"] == 1)
        # A block that has its SM to itself is quicker, up to a point.
        rounds = max(ceil_div(params["scheduler"]["work_tiles"], gpu.sm_count) / schedule.blocks, 0.5)
        yield Choice(rounds * (tiles * start_us + steps * step_us), schedule, launch)


def best_choice(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Choice:
    return min(choices(problem, gpu, kind), key=lambda choice: choice.estimate_us)


def mask_grad_slots(problem: AttentionProblem, gpu: DeviceProperties) -> int:
    """In how many partial sums the gradient of a mask that the batch shares is best gathered."""
    schedule, (batch, heads, queries, _) = best_choice(problem, gpu, "query_grad").schedule, problem.query.shape
    each, at_once = heads * units_of(queries, schedule, problem.causal), gpu.sm_count * schedule.blocks
    counts = range(1, min(batch, ceil_div(3 * at_once, each)) + 1)
    return min(counts, key=lambda slots: ceil_div(slots * each, at_once) * (ceil_div(batch, slots) + 1))
