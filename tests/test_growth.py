"""Time and memory grow with the job, and not with the count of steps."""

import gc
import sys
import time
import tracemalloc

import pytest

import minidl
from minidl import nn
from minidl.fusion import fuse
from minidl_cupy.compiler.layout import default_order, dense_layout
from minidl_cupy.compiler.lowering.program import lower
from minidl_cupy.executor.arena import find_branches, plan_arena
from tests.emulator import HOPPER
from tests.minidl_cupy.executor.test_backend import training_step
from tests.tracing.twins import program_of

# Growth with the square would be 100-fold. Memory gets a tenth more than tenfold, and time, which caches and other
# processes sway, gets two and a half times as much.
MOST_MEMORY, MOST_TIME = 11, 25


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def job(compiled, batch=4, height=16, depth=4):
    blocks = [Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in range(depth)]
    model = nn.Sequential(*blocks, nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    step = minidl.compile(training_step(model), disable=not compiled)
    return step, (minidl.randn(batch, 8, height, 16), minidl.randint(4, (batch,)))


def seconds(work):
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return min(times)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_tenfold(small, large):
    assert seconds(large) < MOST_TIME * seconds(small)
    assert peak_bytes(large) < MOST_MEMORY * peak_bytes(small)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("larger", [{"batch": 40}, {"height": 160}, {"depth": 40}], ids=str)
def test_ten_times_the_job_costs_about_tenfold_with_tracing_counted(compiled, larger):
    def train(**sizes):
        step, batch = job(compiled, **sizes)
        step(*batch)
        step(*batch)

    assert_tenfold(train, lambda: train(**larger))


@pytest.mark.parametrize("larger", [{"batch": 40}, {"height": 160}, {"depth": 40}], ids=str)
def test_so_do_fusing_and_planning_for_the_card_and_the_arena_that_they_ask_for(larger):
    arenas = {}

    def planner(**sizes):
        step, batch = job(True, **sizes)
        step(*batch)
        program = program_of(step)
        layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in program.inputs]

        def plan():
            lowered = lower(fuse(program), layouts, HOPPER)
            arenas[bool(sizes)] = plan_arena(lowered.tasks, lowered.sizes, (), find_branches(lowered)).nbytes

        return plan

    assert_tenfold(planner(), planner(**larger))
    assert arenas[True] < MOST_MEMORY * arenas[False]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_ten_thousand_steps_leave_nothing_behind_on_host_or_card(backend, compiled):
    step = minidl.compile(training_step(nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten())), disable=not compiled)
    batch, held = (minidl.randn(8, 2, 3, 3), minidl.randint(4, (8,))), []
    for count in (200, 10_000):
        for _ in range(count):
            step(*batch)
        minidl.cuda.is_available()  # its first call imports CuPy
        gc.collect()
        held.append((sys.getallocatedblocks(), minidl.cuda.memory_allocated()))
    (objects, on_card), (objects_after, on_card_after) = held
    assert objects_after - objects < 1000  # a leak takes one Python object a step at least
    assert on_card_after <= on_card
