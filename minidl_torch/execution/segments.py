"""Cuts a routine into segments, between which memory is taken from PyTorch's allocator and given back.

With one segment a backward pass would hold all its saved activations to its end, and its scratch memory on top. With
one for each launch the host would be slow. So there are as few as keep the peak near the least possible.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.compiler.lowering.tasks import Task
from minidl_cupy.device.kernel import round_up
from minidl_cupy.executor.arena import ALIGNMENT, Branch, find_branches, plan_arena
from minidl_torch.execution.lowering import Launches
from minidl_torch.execution.stash import SMALL_BYTES

SLACK = 1 / 32  # of the least possible peak
LEAST_SLACK_BYTES = 8 << 20
LEAST_REPLAYED_SLACK_BYTES = 48 << 20  # there each segment also costs the launch of a graph
_MOST_LEADING_TASKS = 4


class Segment(NamedTuple):
    tasks: Sequence[Task]
    branches: list[Branch]
    recordable: bool
    births: dict[int, int]  # the slots to allocate before it, with their bytes
    places: list[tuple[int, int, int]]  # a slot that it uses, the allocated slot that holds it, and the offset there
    owners: list[int]  # the inputs and allocated slots that it uses
    deaths: list[int]  # those to free after it


class _Life(NamedTuple):
    first: int  # -1 for an input
    last: int  # the count of tasks for what outlives the call
    nbytes: int


def _lives(lowered: Lowered, resident: Collection[int]) -> dict[int, _Life]:
    until = {at: branch.join - 1 for branch in find_branches(lowered) for at in range(branch.first, branch.end)}
    sizes = dict(enumerate(lowered.arrays[value].layout.extent[1] for value in lowered.inputs)) | lowered.sizes
    first, last = dict.fromkeys(range(len(lowered.inputs)), -1), dict.fromkeys(range(len(lowered.inputs)), 0)
    for at, task in enumerate(lowered.tasks):
        for slot in task.slots & sizes.keys():
            first.setdefault(slot, at)
            last[slot] = max(last.get(slot, 0), until.get(at, at))
    for slot in (*resident, *(array.pointer.buffer for array in lowered.outputs)):
        first.setdefault(slot, 0)
        last[slot] = len(lowered.tasks)
    return {slot: _Life(first[slot], last[slot], sizes[slot]) for slot in first}


def _cuts(tasks: Sequence[Task], lives: Collection[_Life], span: range, least_slack: int) -> list[int]:
    """Where the segments of these tasks end. Each is the longest whose memory stays near the least possible peak."""
    born, dying, change = defaultdict(list), defaultdict(list), np.zeros(len(tasks) + 2, np.int64)
    for life in lives:
        born[life.first].append(life)
        dying[life.last].append(life)
        change[max(life.first, 0)] += life.nbytes
        change[life.last + 1] -= life.nbytes
    peak = int(change.cumsum().max())
    budget, cuts = peak + max(peak * SLACK, least_slack), [span.start]
    while (start := cuts[-1]) < span.stop:
        # What lives within the segment shares its scratch block. All else is held from its start to its end.
        held = sum(life.nbytes for life in lives if life.first < start <= life.last)
        scratch, end = np.zeros(len(tasks), np.int64), None
        for at in range(start, span.stop):
            held += sum(life.nbytes for life in born[at])
            for life in dying[at]:
                if life.first >= start:
                    held -= life.nbytes
                    scratch[life.first : at + 1] += life.nbytes
            is_inside_a_unit = at + 1 < span.stop and tasks[at + 1].units[0] is tasks[at].units[0]
            if not is_inside_a_unit and (end is None or held + scratch.max() <= budget):
                end = at + 1
        cuts.append(end or span.stop)
    return cuts[1:]


def _recordable(lowered: Lowered, body: range, resident: Collection[int]) -> range:
    """The body, less its first few tasks if only they read inputs that move: a batch may lie anywhere."""
    tasks, moving = lowered.tasks, set(range(len(lowered.inputs))).difference(resident)
    start = max((at + 1 for at in body if not moving.isdisjoint(tasks[at].slots)), default=body.start)
    while body.start < start < body.stop and tasks[start].units[0] is tasks[start - 1].units[0]:
        start += 1
    return range(start, body.stop) if start - body.start <= _MOST_LEADING_TASKS else body


def plan_segments(launches: Launches, resident: Collection[int], replay: bool) -> list[Segment]:
    """The slot after the last of `sizes` is a block for all small values that cross a cut. Later ones are scratch."""
    lowered = launches.lowered
    tasks, lives = lowered.tasks, _lives(lowered, resident)
    span = range(len(tasks)) if launches.staged is None else _recordable(lowered, launches.staged, resident)
    slack = LEAST_REPLAYED_SLACK_BYTES if replay else LEAST_SLACK_BYTES
    cuts = sorted({0, span.start, *_cuts(tasks, lives.values(), span, slack), len(tasks)})
    bounds = list(pairwise(cuts)) or [(0, 0)]
    branches = find_branches(lowered, cuts)
    used = [set().union(*(task.slots for task in tasks[start:end])) & lives.keys() for start, end in bounds]
    users: dict[int, list[int]] = defaultdict(list)
    for number, slots in enumerate(used):
        for slot in slots:
            users[slot].append(number)

    outputs = {array.pointer.buffer for array in lowered.outputs}
    inner = lowered.sizes.keys() - outputs
    crossing = sorted(slot for slot in inner if len(users[slot]) > 1)
    small = [slot for slot in crossing if lowered.sizes[slot] <= SMALL_BYTES]
    *offsets, common_bytes = accumulate((round_up(lowered.sizes[slot], ALIGNMENT) for slot in small), initial=0)
    common, least = len(lowered.inputs) + len(lowered.sizes), SMALL_BYTES + 1 if replay else 1
    places = {slot: (common, offset) for slot, offset in zip(small, offsets, strict=True)}
    sizes = {slot: lowered.sizes[slot] for slot in sorted({*outputs, *crossing}.difference(small))}
    if small:
        sizes[common], users[common] = max(common_bytes, least), sorted({at for slot in small for at in users[slot]})

    segments = []
    for number, (start, end) in enumerate(bounds):
        own = [Branch(*(at - start for at in branch)) for branch in branches if start <= branch.first < end]
        local = {slot: lowered.sizes[slot] for slot in sorted(used[number] & inner) if len(users[slot]) == 1}
        if local:
            plan, block = plan_arena(tasks[start:end], local, (), own), common + 1 + number
            places |= {slot: (block, offset) for slot, offset in plan.offsets.items()}
            sizes[block], users[block] = max(plan.nbytes, least), [number]
        freed = (*range(len(lowered.inputs)), *sizes.keys() - outputs)
        segments.append(
            Segment(
                tasks[start:end],
                own,
                replay and start in span and end - start > 1,
                {slot: nbytes for slot, nbytes in sizes.items() if (users[slot] or [0])[0] == number},
                [(slot, *places[slot]) for slot in used[number] if slot in places],
                sorted({places[slot][0] if slot in places else slot for slot in used[number]}),
                [slot for slot in freed if slot not in resident and (users[slot] or [0])[-1] == number],
            )
        )
    return segments
