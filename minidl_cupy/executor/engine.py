"""Plans programs for one device and runs their tasks. `CardEngine` in graphs.py adds what only a real card has."""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from minidl.core.primitives import Primitive
from minidl.core.program import Program
from minidl.fusion import fuse
from minidl_cupy.compiler.attention import with_attention_prepared
from minidl_cupy.compiler.layout import Layout, Order
from minidl_cupy.compiler.lowering.products import sums_by_sample
from minidl_cupy.compiler.lowering.program import Lowered, lower
from minidl_cupy.compiler.lowering.tasks import Call, Task
from minidl_cupy.device.interface import Addresses, Device, Launcher, Prepare
from minidl_cupy.device.kernel import Launch
from minidl_cupy.executor.arena import Branch
from minidl_cupy.executor.buffer import Block, Buffer, Memory
from minidl_cupy.executor.faults import Faults
from minidl_cupy.executor.stream_order import StreamOrder
from minidl_cupy.executor.timeline import Timeline
from minidl_cupy.kernels.conv.autotune import best_plan
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from minidl_cupy.kernels.matmul.problem import MatmulProblem
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem


class Handler(NamedTuple):
    """Runs a primitive that has no kernel here: `run(primitive, operands, results)`, all dense and row-major.

    One that only queues work on the current stream is `recordable`. Any other cuts a recorded step in two.
    """

    run: Callable[[Primitive, list[Buffer], list[Buffer]], None]
    recordable: bool = False


class Arena:
    """The memory of recorded steps. None leaves anything in it, so all steps on one stream share it."""

    def __init__(self) -> None:
        self.block: Block | None = None
        self.lock = threading.Lock()


class Engine:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.memory = Memory(device)
        self.handlers: dict[type[Primitive], Handler] = {}
        self.arenas: weakref.WeakValueDictionary[Hashable, Arena] = weakref.WeakValueDictionary()
        self.faults = Faults(device)
        self.order = StreamOrder(device)
        self.timeline: Timeline | None = None

    def span(self, name: str) -> AbstractContextManager[None]:
        """Names the block's work for a profiler, if one runs."""
        return nullcontext() if self.timeline is None else self.timeline.span(name)

    def start_lowering(
        self,
        prepare: Prepare,
        program: Program,
        layouts: Sequence[Layout],
        in_place: bool = True,
        numbers: int = 0,
        output_orders: Mapping[int, Order] | None = None,
    ) -> Lowered:
        """The program's tasks, whose kernels have been given to `prepare`."""

        def plan(problem: Problem | MatmulProblem, epilogue: Epilogue) -> Plan:
            if isinstance(problem, MatmulProblem):
                (found,) = matmul_plans(problem, self.device.properties, epilogue, 1)
            else:
                found = best_plan(problem, self.device, epilogue)
            prepare(launch.kernel for launch in found.launches)  # the slowest kernels start first
            return found

        gpu = self.device.properties
        fused = fuse(with_attention_prepared(program, gpu), in_place, partial(sums_by_sample, gpu))
        lowered = lower(fused, layouts, gpu, plan, numbers, output_orders)
        for work in (task.work for task in lowered.tasks):
            if isinstance(work, Call) and type(work.primitive) not in self.handlers:
                raise NotImplementedError(f"the cupy backend has no kernel or handler for {work.primitive.name}")
        prepare(task.work.kernel for task in lowered.tasks if isinstance(task.work, Launch))
        return lowered

    @contextmanager
    def lowering(
        self, program: Program, layouts: Sequence[Layout], in_place: bool = True, numbers: int = 0
    ) -> Iterator[Lowered]:
        """The program's tasks. Their kernels compile while the block runs."""
        with self.device.preparing() as prepare:
            yield self.start_lowering(prepare, program, layouts, in_place, numbers)

    def lower(self, program: Program, layouts: Sequence[Layout], in_place: bool = True, numbers: int = 0) -> Lowered:
        """The program's tasks, with their kernels compiled."""
        with self.lowering(program, layouts, in_place, numbers) as lowered:
            return lowered

    def launcher(self, task: Task) -> Launcher:
        return self.device.launcher(task.work) if isinstance(task.work, Launch) else partial(self._call, task.work)

    def _call(self, call: Call, addresses: Addresses) -> None:
        self.device.select()
        operands, results = (
            [Buffer(None, addresses[slot] + offset, layout) for (slot, offset), layout, _ in arrays]
            for arrays in (call.operands, call.results)
        )
        self.handlers[type(call.primitive)].run(call.primitive, operands, results)

    def run(self, tasks: Sequence[Task], addresses: Sequence[int]) -> None:
        for task in tasks:
            self.launcher(task)(addresses)

    def record(self, tasks: Sequence[Task], branches: Sequence[Branch], addresses: Sequence[int]) -> Callable[[], None]:
        """Returns a function that runs the tasks, and runs nothing itself."""
        return partial(self.run, tasks, addresses)

    def run_stamped(self, tasks: Sequence[Task], addresses: Sequence[int]) -> list[Any]:
        """Returns a stamp before each task, and one after the last."""
        stamps = [self.device.stamp()]
        for task in tasks:
            self.launcher(task)(addresses)
            stamps.append(self.device.stamp())
        return stamps

    def record_stamped(self, tasks: Sequence[Task], addresses: Sequence[int]) -> Callable[[], list[Any]]:
        """`record` for `run_stamped`. Each replay may take the same stamps again."""
        return partial(self.run_stamped, tasks, addresses)

    def time(self, tasks: Sequence[Task], addresses: Sequence[int]) -> list[float]:
        """Runs the tasks in order, and returns the seconds that each took."""
        seconds = []
        for task in tasks:
            start = time.perf_counter()
            self.run([task], addresses)
            self.device.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds
