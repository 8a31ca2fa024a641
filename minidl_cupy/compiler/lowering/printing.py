"""A lowered program as text, for `describe` and `profile`."""

from minidl.fusion import Group
from minidl.fusion.printing import Printer, title
from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.compiler.lowering.tasks import FOLLOW_UP, Call, Task


def task_title(lowered: Lowered, task: Task) -> str:
    first, count = task.units[0], len(task.units)
    is_batch = count > 1 and not (isinstance(first, Group) and first.link)
    name = f"batch of {count} groups" if is_batch else "; ".join(map(title, task.units))
    if task.note == FOLLOW_UP:
        return f"second pass of {f'{count} reductions' if is_batch else name}"
    values = {value for unit in task.units for value in (*unit.reads, *unit.stores)}
    packed = {value for value in values if value in lowered.arrays and lowered.arrays[value].is_packed}
    megabytes = sum(value.spec.nbytes / (8 if value in packed else 1) for value in values) / 1e6
    return ", ".join(filter(None, [name, task.note, f"{megabytes:.1f} MB"]))


def kernel_title(task: Task) -> str:
    """The kernel's own name, and its algorithm if it has one."""
    name = task.work.primitive.name if isinstance(task.work, Call) else task.work.kernel.name
    return f"{name} ({task.note})" if ":" in task.note else name


def describe(lowered: Lowered) -> str:
    printer, lines = Printer(lowered.inputs), []
    previous = None
    for number, task in enumerate(lowered.tasks):
        lines.append(f"{number}: {task_title(lowered, task)}")
        if task.units[0] is not previous:
            lines += [f"    {line}" for unit in task.units for line in printer.lines(unit)]
        previous = task.units[0]
    return "\n".join(lines)
