"""Times plans on scratch buffers, so that tuning never touches a user's data."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import cupy
import numpy as np

from minidl.core.dtypes import DType
from minidl_cupy.device.interface import Device
from minidl_cupy.device.kernel import Pointer, ceil_div, round_up
from minidl_cupy.device.streams import capture, on_stream
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WORKSPACE

_CALLS = 8  # in one graph, so that the time is the card's and not the host's
_REPLAYS = 3
_NOISE_LENGTH = 10007  # a prime, so that the pattern lines up with no axis
_ALIGNMENT = 512  # as a memory pool's


def measure_plans(plans: Sequence[Plan], sizes: Mapping[Pointer, int], dtype: DType, device: Device) -> list[float]:
    """Microseconds for each plan, on buffers of so many elements. They rotate, so that only small ones stay in L2."""
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    *offsets, nbytes = accumulate((round_up(size * dtype.itemsize, _ALIGNMENT) for size in sizes.values()), initial=0)
    copies = min(_CALLS, ceil_div(3 * device.properties.rates.l2_bytes, nbytes))
    workspace_bytes = max(plan.workspace_bytes for plan in plans)
    if cupy.cuda.runtime.memGetInfo()[0] < copies * nbytes + workspace_bytes + (16 << 20):
        cupy.get_default_memory_pool().free_all_blocks()  # the pool below cannot reach what that one has cached
    # Zeros would draw less power, and run faster than real data.
    noise = np.random.default_rng(0).standard_normal(_NOISE_LENGTH).astype(dtype.numpy)
    # A stream and a pool of its own keep this out of any graph that the caller is capturing.
    stream = cupy.cuda.Stream(non_blocking=True)
    with on_stream(stream), cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        workspace = cupy.empty(workspace_bytes, np.uint8)
        scratch = cupy.tile(cupy.asarray(noise.view(f"u{dtype.itemsize}")), ceil_div(copies * nbytes, noise.nbytes))
        addresses = [
            {buffer.buffer: scratch.data.ptr + copy * nbytes + at for buffer, at in zip(sizes, offsets, strict=True)}
            | {WORKSPACE.buffer: workspace.data.ptr}
            for copy in range(copies)
        ]

        def time(plan: Plan) -> float:
            def queue(_: Any) -> None:
                for index in range(_CALLS):
                    for launch in plan.launches:
                        device.launch(launch, addresses[index % copies])

            graph, marks = capture(queue), []
            for _ in range(1 + _REPLAYS):  # the first warms up
                graph.launch(stream)
                marks.append(stream.record(cupy.cuda.Event()))
            stream.synchronize()
            return min(map(cupy.cuda.get_elapsed_time, marks, marks[1:])) * 1000 / _CALLS

        return [time(plan) for plan in plans]
