"""Which tasks run side by side, and where each slot lies in one block of memory."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.compiler.lowering.tasks import Call, Task
from minidl_cupy.device.kernel import round_up

ALIGNMENT = 256


class Branch(NamedTuple):
    """Tasks `first` to `end` - 1 run on a second stream. The first stream waits for them before task `join`."""

    first: int
    end: int
    join: int


class ArenaPlan(NamedTuple):
    offsets: dict[int, int]
    nbytes: int


def find_branches(lowered: Lowered, cuts: Collection[int] = ()) -> list[Branch]:
    """A branch is joined when its memory is needed, when the next starts, or at a cut between two graphs.

    Until then its operands stay alive.
    """
    tasks, written, branches, at = lowered.tasks, lowered.slots_written, [], 0
    while at < len(tasks):
        end = at + 1
        if tasks[at].aside:
            while end < len(tasks) and tasks[end].units[0] is tasks[at].units[0]:
                end += 1
            touched, results = set().union(*(task.slots for task in tasks[at:end])), written(tasks[at])
            join = end
            while join < len(tasks) and join not in cuts:
                task = tasks[join]
                if task.aside or isinstance(task.work, Call) or results & task.slots or touched & written(task):
                    break
                join += 1
            if join > end:
                branches.append(Branch(at, end, join))
        at = end
    return branches


def plan_arena(
    tasks: Sequence[Task], sizes: Mapping[int, int], kept: Collection[int] = (), branches: Sequence[Branch] = ()
) -> ArenaPlan:
    """Places the largest slots first, each as low as those that live at the same time allow. `kept` live to the end."""
    until = {at: branch.join - 1 for branch in branches for at in range(branch.first, branch.end)}
    births: dict[int, int] = {}
    deaths = dict.fromkeys(kept, len(tasks))
    for at, task in enumerate(tasks):
        for slot in task.slots:
            births.setdefault(slot, at)
            deaths[slot] = max(deaths.get(slot, 0), until.get(at, at))
    slots = sorted((slot for slot in births if sizes.get(slot)), key=lambda slot: -sizes[slot])
    birth, death = (np.array([times[slot] for slot in slots]) for times in (births, deaths))
    starts, ends = np.zeros((2, len(slots)), np.int64)
    for number, slot in enumerate(slots):
        size = round_up(sizes[slot], ALIGNMENT)
        (alive,) = np.nonzero((birth[:number] <= death[number]) & (death[:number] >= birth[number]))
        if len(alive):
            alive = alive[np.argsort(starts[alive])]
            floors = np.concatenate([[0], np.maximum.accumulate(ends[alive])])
            starts[number] = floors[np.append(starts[alive] - floors[:-1] >= size, True).argmax()]
        ends[number] = starts[number] + size
    return ArenaPlan(dict.fromkeys(sizes, 0) | dict(zip(slots, starts.tolist(), strict=True)), int(ends.max(initial=0)))
