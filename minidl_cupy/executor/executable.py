"""Programs that launch their kernels one by one, on memory that each call allocates."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from minidl.core.capabilities import KernelTime
from minidl.core.program import Program, Value, Write
from minidl.core.spec import Spec
from minidl.core.switches import switches
from minidl_cupy.compiler.layout import VECTOR_BYTES, default_order, dense_layout
from minidl_cupy.compiler.lowering.printing import describe, task_title
from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.executor.arena import plan_arena
from minidl_cupy.executor.buffer import NO_ARRAY, Block, Buffer, any_overlaps
from minidl_cupy.executor.engine import Engine
from minidl_cupy.executor.gate import collectives_before_checks, find_gate

MAX_VARIANTS = 16  # of one program, for inputs in different layouts


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> Any:
    """Stores a value, in place of the oldest if the cache is full."""
    if len(cache) >= limit:
        cache.pop(next(iter(cache.copy())), None)
    cache[key] = value
    return value


def written_positions(program: Program) -> frozenset[int]:
    targets = {write.target for write in program.writes}
    return frozenset(at for at, value in enumerate(program.inputs) if value in targets)


class Routine:
    """A program, lowered for one set of input layouts. Each output gets a block, and all else shares one."""

    def __init__(self, engine: Engine, program: Program, lowered: Lowered) -> None:
        self.engine, self.lowered, self.order = engine, lowered, engine.order
        self.written, self.can_fail = written_positions(program), lowered.can_fail
        self.gate = find_gate(program, lowered, collectives_before_checks(program)) if program.atomic else None
        self.launchers = list(map(engine.launcher, lowered.tasks))
        owned = {array.pointer.buffer: number for number, array in enumerate(lowered.outputs)}
        shared = {slot: size for slot, size in lowered.sizes.items() if slot not in owned}
        offsets, scratch_bytes = plan_arena(lowered.tasks, shared)
        self.blocks = [(lowered.sizes[array.pointer.buffer], array.layout) for array in lowered.outputs]
        if scratch_bytes or (shared and not owned):  # an empty slot may point at any block, but needs one
            self.blocks.append((scratch_bytes, NO_ARRAY))
        self.slots = [(owned.get(slot, -1), offsets.get(slot, 0)) for slot in lowered.sizes]  # a block and an offset
        self.output_count = len(owned)

    def allocate(self, addresses: list[int]) -> list[Block]:
        """Completes the caller's addresses, and returns the blocks behind them."""
        memory, blocks = self.engine.memory, []
        for nbytes, layout in self.blocks:
            blocks.append(memory.allocate(nbytes, layout))
        for number, offset in self.slots:
            addresses.append(blocks[number].address + offset)
        if self.can_fail:
            addresses.append(self.engine.faults.address())
        return blocks

    @cached_property
    def titles(self) -> list[str]:
        return [task_title(self.lowered, task) for task in self.lowered.tasks]

    def launch(self, addresses: list[int], first: int = 0, end: int | None = None) -> None:
        timeline = self.engine.timeline
        launchers = self.launchers if timeline is None else list(map(timeline.timed, self.titles, self.launchers))
        for launcher in launchers[first:end]:
            launcher(addresses)

    def run(self, operands: Sequence[object], addresses: list[int]) -> tuple[Buffer, ...]:
        """`addresses` are those of the operands that are buffers, and then the bits of those that are numbers."""
        order, stream = self.order, self.engine.device.stream_key()
        if stream != order.sole:
            order.enter(stream, operands, self.written)
        blocks = self.allocate(addresses)
        try:
            if self.gate is None:
                if self.engine.timeline is None:  # `launch`, spelled out where every operation passes
                    for launcher in self.launchers:
                        launcher(addresses)
                else:
                    self.launch(addresses)
                if self.can_fail:
                    self.engine.faults.expect()
            else:
                (checked, held), launch = self.gate, partial(self.launch, addresses)
                self.engine.faults.settle(
                    partial(launch, 0, checked) if checked else None, partial(launch, checked, held)
                )
                launch(held)
        finally:
            if stream != order.sole:
                order.leave(stream, operands, self.written, blocks)
        return tuple(blocks[: self.output_count])

    def profile(self, inputs: Sequence[Buffer]) -> list[KernelTime]:
        self.engine.device.synchronize()  # no other stream may be at work on the inputs, or on the clock
        addresses = [buffer.address for buffer in inputs]
        blocks = self.allocate(addresses)
        seconds = self.engine.time(self.lowered.tasks, addresses)
        if self.can_fail:
            self.engine.faults.expect()
        del blocks  # only now, when the kernels are done with them
        return list(map(KernelTime, self.titles, seconds))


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
        self.written = written_positions(program)
        self.routines: dict[tuple[Any, ...], Routine] = {}

    def routine(self, inputs: Sequence[Buffer]) -> Routine:
        in_place = not (self.written and any_overlaps(inputs, self.written))
        layouts = [buffer.layout for buffer in inputs]
        key = (in_place, switches.autotune, *layouts)
        routine = self.routines.get(key)
        if routine is None:
            lowered = self.engine.lower(self.program, layouts, in_place)
            routine = remember(self.routines, key, Routine(self.engine, self.program, lowered), MAX_VARIANTS)
        return routine

    def __call__(self, *inputs: Buffer) -> tuple[Buffer, ...]:
        return self.routine(inputs).run(inputs, [buffer.address for buffer in inputs])

    def describe(self) -> str:
        """The kernels in launch order: for the inputs that were last new to it, or else for dense ones."""
        if self.routines:
            return describe(next(reversed(self.routines.values())).lowered)
        layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in self.program.inputs]
        return describe(self.engine.lower(self.program, layouts))

    def profile(self, *inputs: Buffer) -> list[KernelTime]:
        buffers = copy_some(self.engine, inputs, self.written)
        return self.routine(buffers).profile(buffers)
