"""Records tasks as CUDA graphs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise, starmap
from typing import Any

import cupy

from minidl_cupy.compiler.lowering.tasks import Call, Task
from minidl_cupy.device.kernel import Launch
from minidl_cupy.device.streams import capture, on_stream
from minidl_cupy.executor.arena import Branch
from minidl_cupy.executor.engine import Engine

_TIMED_RUNS = 5


class CardEngine(Engine):
    def _segments(self, tasks: Sequence[Task]) -> Iterator[tuple[bool, list[int]]]:
        """Runs of positions, each with whether a graph can hold its tasks."""

        def recordable(at: int) -> bool:
            work = tasks[at].work
            return not isinstance(work, Call) or self.handlers[type(work.primitive)].recordable

        return ((key, list(positions)) for key, positions in groupby(range(len(tasks)), recordable))

    def queue(
        self,
        tasks: Sequence[Task],
        branches: Sequence[Branch],
        addresses: Sequence[int],
        positions: Iterable[int],
        side: Any,
        main: Any,
    ) -> None:
        """Queues the tasks at these positions on the stream `main`, and their branches on `side`."""
        aside = {at: branch for branch in branches for at in range(branch.first, branch.end)}
        awaited: dict[int, list[Any]] = defaultdict(list)
        for at in positions:
            branch = aside.get(at)
            if branch and at == branch.first:
                side.wait_event(self.device.mark(main))
            with on_stream(side if branch else main):
                self.run(tasks[at : at + 1], addresses)
            if branch and at == branch.end - 1:
                awaited[branch.join - 1].append(self.device.mark(side))
            for event in awaited[at]:
                main.wait_event(event)

    def record(self, tasks: Sequence[Task], branches: Sequence[Branch], addresses: Sequence[int]) -> Callable[[], None]:
        side = cupy.cuda.Stream(non_blocking=True)

        def piece_of(recordable: bool, positions: list[int]) -> Callable[[], None]:
            own, device = [tasks[at] for at in positions], self.device
            if not recordable:
                return partial(self.run, own, addresses)
            # A graph's ends overlap with nothing, which would cost a lone kernel, often the optimizer's, 7 µs.
            if len(own) == 1 and isinstance(launch := own[0].work, Launch):
                return partial(device.start, device.functions[launch.kernel], launch, device.packer(launch)(addresses))
            return capture(partial(self.queue, tasks, branches, addresses, positions, side)).launch

        pieces = list(starmap(piece_of, self._segments(tasks)))

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay

    def time(self, tasks: Sequence[Task], addresses: Sequence[int]) -> list[float]:
        """Inside a graph, so that the host's pace does not count. Each time includes a launch that overlaps nothing."""
        seconds: list[float] = []
        for recordable, positions in self._segments(tasks):
            piece = [tasks[at] for at in positions]
            seconds += self._time_graph(piece, addresses) if recordable else super().time(piece, addresses)
        return seconds

    def record_stamped(self, tasks: Sequence[Task], addresses: Sequence[int]) -> Callable[[], list[Any]]:
        if not all(recordable for recordable, _ in self._segments(tasks)):
            return super().record_stamped(tasks, addresses)
        stamps: list[Any] = []
        graph = capture(lambda _: stamps.extend(self.run_stamped(tasks, addresses)))

        def replay() -> list[Any]:
            graph.launch()
            return stamps

        return replay

    def _time_graph(self, tasks: Sequence[Task], addresses: Sequence[int]) -> list[float]:
        replay, runs = self.record_stamped(tasks, addresses), []
        for _ in range(_TIMED_RUNS):
            stamps = replay()
            self.device.synchronize()
            runs.append([self.device.seconds_between(*pair) for pair in pairwise(stamps)])
        return [sorted(times)[_TIMED_RUNS // 2] for times in zip(*runs, strict=True)]
