"""Times plans on scratch buffers, so that tuning never touches a user's data."""

from collections.abc import Callable, Sequence

import cupy
import numpy as np

from minidl_cupy.device.interface import Device
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.device.streams import capturing, on_stream
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT, Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Problem

_CALLS = 8  # in one graph, so that the time is the card's and not the host's
_REPLAYS = 3
_NOISE_LENGTH = 10007  # a prime, so that the pattern lines up with no axis


def _noise(problem: Problem, size: int) -> cupy.ndarray:
    """Zeros would draw less power, and run faster than real data."""
    values = np.random.default_rng(0).standard_normal(_NOISE_LENGTH).astype(problem.dtype.numpy)
    return cupy.tile(cupy.asarray(values.view(f"u{values.itemsize}")), ceil_div(size, _NOISE_LENGTH))


def _replay_us(call: Callable[[int], None], stream: cupy.cuda.Stream) -> float:
    with capturing:
        stream.begin_capture()
        try:
            for index in range(_CALLS):
                call(index)
        finally:
            graph = stream.end_capture()
    marks = []
    for _ in range(1 + _REPLAYS):  # the first warms up
        graph.launch(stream)
        marks.append(stream.record(cupy.cuda.Event()))
    stream.synchronize()
    return min(map(cupy.cuda.get_elapsed_time, marks, marks[1:])) * 1000 / _CALLS


def measure_plans(problem: Problem, plans: Sequence[Plan], device: Device) -> list[float]:
    """Microseconds for each plan. Buffers rotate, so that they don't stay in L2."""
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    copies = min(_CALLS, ceil_div(3 * cupy.cuda.Device().attributes["L2CacheSize"], problem.nbytes))
    if cupy.cuda.runtime.memGetInfo()[0] < copies * problem.nbytes + WORKSPACE_LIMIT:
        cupy.get_default_memory_pool().free_all_blocks()  # the pool below cannot reach what that one has cached
    # A stream and a pool of its own keep this out of any graph that the caller is capturing.
    stream = cupy.cuda.Stream(non_blocking=True)
    with on_stream(stream), cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        workspace = cupy.empty(max(plan.workspace_bytes for plan in plans), np.uint8)
        scratch = [
            {WORKSPACE.buffer: workspace}
            | {b.buffer: _noise(problem, problem.size_of(b)) for b in (INPUT, WEIGHT, OUTPUT)}
            for _ in range(copies)
        ]
        addresses = [{name: array.data.ptr for name, array in arrays.items()} for arrays in scratch]

        def time(plan: Plan) -> float:
            def call(index: int) -> None:
                for launch in plan.launches:
                    device.launch(launch, addresses[index % copies])

            return _replay_us(call, stream)

        return [time(plan) for plan in plans]
