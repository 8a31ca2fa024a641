"""Times our plans alone. A subclass times a baseline beside them."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from minidl_cupy.benchmark.table import Layer
from minidl_cupy.device.interface import Device
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Problem

Wanted = Mapping[Problem, Mapping[str, Plan]]  # each pass's plans, by algorithm
Times = tuple[float | None, dict[str, float]]  # microseconds: the baseline's, and each algorithm's


class Timer:
    copies_held = 2  # of a layer's arrays, about, where they are much larger than L2

    def __init__(self, device: Device) -> None:
        self.device = device

    def title(self) -> str:
        return f"{self.device.properties.name}, with no baseline"

    def running(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def has_room(self, problem: Problem) -> bool:
        import cupy

        return self.copies_held * problem.nbytes < cupy.cuda.runtime.memGetInfo()[1]

    def times(self, layer: Layer, wanted: Wanted) -> Iterator[Times]:
        from minidl_cupy.tuning.measure import measure_plans  # imports CuPy

        for problem, plans in wanted.items():
            times = measure_plans(list(plans.values()), problem.sizes, problem.dtype, self.device)
            yield None, dict(zip(plans, times, strict=True))
