"""Where the host must have heard of an atomic program's checks, before it launches the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from minidl.core.primitives import Check, Collective
from minidl.core.program import Program
from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.compiler.lowering.tasks import Call, Task


class Gate(NamedTuple):
    """The tasks before `checked` hold every check. Those from `held` on wait for the host, and the rest hide that."""

    checked: int
    held: int


def collectives_before_checks(program: Program) -> int:
    """How many of its collectives an eager run would have called by the time of its last Check."""
    count = found = 0
    for node in program.nodes:
        count += isinstance(node.primitive, Collective)
        if isinstance(node.primitive, Check):
            found = count
    return found


def _collectives(tasks: Sequence[Task]) -> list[tuple[int, str, Call]]:
    calls = [(at, task.work) for at, task in enumerate(tasks) if isinstance(task.work, Call)]
    return [(at, call.primitive.phase, call) for at, call in calls if isinstance(call.primitive, Collective)]


def find_gate(program: Program, lowered: Lowered, free_collectives: int) -> Gate:
    """Collectives after the first `free_collectives` are held too, so that no rank gets a bad batch's gradient."""
    tasks, collectives = lowered.tasks, _collectives(lowered.tasks)
    starts = {call.results[0].pointer: at for at, phase, call in collectives if phase == "start"}
    # An exchange starts and finishes in one graph.
    uncuttable = {
        cut
        for at, phase, call in collectives
        if phase == "finish"
        for cut in range(starts.get(call.operands[1].pointer, at) + 1, at + 1)
    }
    checked = max((at + 1 for at, task in enumerate(tasks) if task.can_fail), default=0)
    while checked in uncuttable:
        checked += 1
    guarded = {slot for slot, value in enumerate(program.inputs) if value in program.guarded}
    writes = (at for at, task in enumerate(tasks) if not guarded.isdisjoint(lowered.slots_written(task)))
    sends = (
        at
        for at, phase, _ in collectives[free_collectives:]
        if phase != "finish" and at >= checked and at not in uncuttable
    )
    held = min(next(writes, len(tasks)), next(sends, len(tasks)))
    assert checked <= held, "fusion puts guarded writes after every check"
    return Gate(checked, held)
