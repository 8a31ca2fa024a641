"""Programs that launch their kernels one by one, on memory that each call allocates."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from minidl.core.capabilities import KernelTime
from minidl.core.program import Program, Value, Write
from minidl.core.spec import Spec
from minidl.core.switches import switches
from minidl_cupy.lowering.arena import plan_arena
from minidl_cupy.lowering.printing import describe, task_title
from minidl_cupy.lowering.program import Lowered
from minidl_cupy.runtime.buffer import NO_ARRAY, Block, Buffer, any_overlaps
from minidl_cupy.runtime.engine import Engine
from minidl_cupy.runtime.layout import VECTOR_BYTES, default_order, dense_layout

MAX_VARIANTS = 16  # of one program, for inputs in different layouts


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> Any:
    """Stores a value, in place of the oldest if the cache is full."""
    if len(cache) >= limit:
        cache.pop(next(iter(cache.copy())), None)
    cache[key] = value
    return value


class Routine:
    """A program, lowered for one set of input layouts. Each output gets a block, and all else shares one."""

    def __init__(self, engine: Engine, lowered: Lowered) -> None:
        self.engine, self.lowered = engine, lowered
        self.checks_indices = engine.checks_indices(lowered.tasks)
        self.launchers = list(map(engine.launcher, lowered.tasks))
        owned = {array.pointer.buffer: number for number, array in enumerate(lowered.outputs)}
        shared = {slot: size for slot, size in lowered.sizes.items() if slot not in owned}
        offsets, scratch_bytes = plan_arena(lowered.tasks, shared)
        self.blocks = [(lowered.sizes[array.pointer.buffer], array.layout) for array in lowered.outputs]
        if scratch_bytes or (shared and not owned):  # an empty slot may point at any block, but needs one
            self.blocks.append((scratch_bytes, NO_ARRAY))
        self.slots = [(owned.get(slot, -1), offsets.get(slot, 0)) for slot in lowered.sizes]  # a block and an offset
        self.output_count, self.fault_address = len(owned), engine.fault.ptr

    def allocate(self, addresses: list[int]) -> list[Block]:
        """Completes the caller's addresses, and returns the blocks behind them."""
        memory, blocks = self.engine.memory, []
        for nbytes, layout in self.blocks:
            blocks.append(memory.allocate(nbytes, layout))
        for number, offset in self.slots:
            addresses.append(blocks[number].address + offset)
        addresses.append(self.fault_address)
        return blocks

    def run(self, addresses: list[int], blocks: list[Block]) -> tuple[Buffer, ...]:
        for launcher in self.launchers:
            launcher(addresses)
        if self.checks_indices:
            self.engine.expect_fault()
        return tuple(blocks[: self.output_count])

    def profile(self, inputs: Sequence[Buffer]) -> list[KernelTime]:
        addresses = [buffer.address for buffer in inputs]
        blocks = self.allocate(addresses)
        seconds = self.engine.time(self.lowered.tasks, addresses)
        del blocks  # only now, when the kernels are done with them
        return list(map(KernelTime, [task_title(self.lowered, task) for task in self.lowered.tasks], seconds))


def copying(engine: Engine, specs: Iterable[Spec]) -> "Executable":
    """An executable whose outputs are copies of its inputs."""
    values = tuple(map(Value, specs))
    return Executable(engine, Program(values, (), values))


def copy_some(engine: Engine, buffers: Sequence[Buffer], positions: Collection[int]) -> list[Buffer]:
    """The buffers, with copies at these positions that have the same layouts, gaps and all."""
    found = list(buffers)
    for at in positions:
        layout, (low, high) = buffers[at].layout, buffers[at].layout.extent
        block = engine.memory.allocate(high - low + VECTOR_BYTES)
        found[at] = block.view((layout.misalignment + low) % VECTOR_BYTES - low, layout)
    sources, targets = ([Value(buffers[at].layout.spec) for at in positions] for _ in range(2))
    program = Program((*sources, *targets), (), (), tuple(map(Write, targets, sources)))
    Executable(engine, program)(*[buffers[at] for at in positions], *[found[at] for at in positions])
    return found


class Executable:
    def __init__(self, engine: Engine, program: Program) -> None:
        self.engine, self.program = engine, program
        targets = {write.target for write in program.writes}
        self.written = frozenset(at for at, value in enumerate(program.inputs) if value in targets)
        self.routines: dict[tuple[Any, ...], Routine] = {}

    def routine(self, inputs: Sequence[Buffer]) -> Routine:
        in_place = not (self.written and any_overlaps(inputs, self.written))
        layouts = [buffer.layout for buffer in inputs]
        key = (in_place, switches.autotune, *layouts)
        return self.routines.get(key) or remember(
            self.routines, key, Routine(self.engine, self.engine.lower(self.program, layouts, in_place)), MAX_VARIANTS
        )

    def __call__(self, *inputs: Buffer) -> tuple[Buffer, ...]:
        routine, addresses = self.routine(inputs), [buffer.address for buffer in inputs]
        return routine.run(addresses, routine.allocate(addresses))

    def describe(self) -> str:
        """The kernels in launch order: for the inputs that were last new to it, or else for dense ones."""
        if self.routines:
            return describe(next(reversed(self.routines.values())).lowered)
        layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in self.program.inputs]
        return describe(self.engine.lower(self.program, layouts))

    def profile(self, *inputs: Buffer) -> list[KernelTime]:
        buffers = copy_some(self.engine, inputs, self.written)
        return self.routine(buffers).profile(buffers)
