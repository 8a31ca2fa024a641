"""Whole steps, recorded once on fixed addresses and then replayed.

Parameters and other resident inputs are used where they lie. Inputs that move from call to call are first copied to
static inputs, and outputs are copied out of the arena, so that the next replay cannot change one that the caller kept.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from minidl.core.capabilities import KernelTime
from minidl.core.program import Program
from minidl_cupy.compiler.layout import default_order, dense_layout
from minidl_cupy.compiler.lowering.printing import describe, task_title
from minidl_cupy.executor.arena import Branch, find_branches, plan_arena
from minidl_cupy.executor.buffer import Block, Buffer, any_overlaps
from minidl_cupy.executor.engine import Arena, Engine
from minidl_cupy.executor.executable import Executable, Routine, copy_some, copying, written_positions
from minidl_cupy.executor.gate import collectives_before_checks, find_gate
from minidl_cupy.executor.static_inputs import with_static_inputs
from minidl_cupy.executor.timeline import TimedReplay

# An input that was promised to stay, but has moved between so many calls in a row, is copied after all.
MOVES_BEFORE_COPYING = 3


def _in_turn(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


class Recording:
    """A step, lowered for one set of layouts of the inputs that stay. It is recorded anew when an address changes."""

    def __init__(
        self, engine: Engine, program: Program, moving: Sequence[int], inputs: Sequence[Buffer], in_place: bool
    ) -> None:
        self.engine, self.moving = engine, moving
        static = with_static_inputs(program, moving)
        specs = [static.step.inputs[at].spec for at in moving]
        self.static_inputs = [
            engine.memory.new_buffer(dense_layout(spec, default_order(len(spec.shape)))) for spec in specs
        ]
        self.fill, self.empty = Executable(engine, static.filling), Executable(engine, static.emptying)
        self.copy_out = copying(engine, [value.spec for value in program.outputs])
        self.step, layouts = static.step, [buffer.layout for buffer in self.with_static_inputs(inputs)]
        self.written = {*written_positions(program), *range(len(inputs), len(inputs) + len(moving))}
        with engine.lowering(static.step, layouts, in_place) as self.lowered:
            self.can_fail = self.lowered.can_fail
            free_collectives = collectives_before_checks(program)
            self.gate = find_gate(self.step, self.lowered, free_collectives) if program.atomic else None
            self.branches = find_branches(self.lowered, self.gate or ())
            kept = [array.pointer.buffer for array in self.lowered.outputs]
            self.plan = plan_arena(self.lowered.tasks, self.lowered.sizes, kept, self.branches)
            # The copies in and out compile now, beside the step's own kernels.
            self.fill.routine(self.moving_and_static(inputs))
            self.copy_out.routine([Buffer(None, 0, array.layout) for array in self.lowered.outputs])
        self.recorded_at: list[int] = []
        self.addresses: list[int] = []
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self.timed: dict[tuple[int, int], TimedReplay] = {}
        self.outputs: list[Buffer] = []

    def with_static_inputs(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        buffers = list(inputs)
        for at, buffer in zip(self.moving, self.static_inputs, strict=True):
            buffers[at] = buffer
        return buffers

    def moving_and_static(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        return [*[inputs[at] for at in self.moving], *self.static_inputs]

    def _place(self, inputs: Sequence[Buffer], arena: Arena) -> None:
        if arena.block is None or arena.block.nbytes < self.plan.nbytes:
            arena.block = None  # freed first, so that the old and the new need not fit together
            arena.block = self.engine.memory.allocate(self.plan.nbytes)
        fault = self.engine.faults.address() if self.can_fail else 0
        places = [*[buffer.address for buffer in self.with_static_inputs(inputs)], arena.block.address, fault]
        if places != self.recorded_at:
            *addresses, base, _ = places
            addresses += [*(base + self.plan.offsets[slot] for slot in self.lowered.sizes), fault]
            self.recorded_at, self.graphs, self.timed, self.addresses = [], {}, {}, addresses
            self.outputs = [
                Buffer(None, addresses[slot] + at, layout) for (slot, at), layout, _ in self.lowered.outputs
            ]
            self.recorded_at = places

    def _graph(self, first: int, end: int) -> Callable[[], None]:
        """Replays those tasks."""
        if (timeline := self.engine.timeline) is not None and first < end:
            if (first, end) not in self.timed:
                tasks = self.lowered.tasks[first:end]
                titles = [task_title(self.lowered, task) for task in tasks]
                self.timed[first, end] = TimedReplay(titles, partial(self.engine.record_stamped, tasks, self.addresses))
            return partial(self.timed[first, end], timeline)
        graph = self.graphs.get((first, end))
        if graph is None:
            inside = [branch for branch in self.branches if first <= branch.first < end]
            branches = [Branch(*(at - first for at in branch)) for branch in inside]
            graph = self.graphs[first, end] = self.engine.record(
                self.lowered.tasks[first:end], branches, self.addresses
            )
        return graph

    def _replay(self, fill: Callable[[], None], can_fail: bool) -> None:
        """Records what it needs before it launches anything."""
        faults, end = self.engine.faults, len(self.lowered.tasks)
        if self.gate is None or not (can_fail or faults.pending):
            _in_turn(fill, self._graph(0, end))
            if can_fail:
                faults.expect()
            return
        checked, held = self.gate
        checks, harmless, guarded = self._graph(0, checked), self._graph(checked, held), self._graph(held, end)
        if can_fail:
            faults.settle(partial(_in_turn, fill, checks), harmless)
        else:
            faults.settle(None, partial(_in_turn, fill, harmless))
        guarded()

    def _run(self, inputs: Sequence[Buffer], arena: Arena, blocks: list[Block]) -> tuple[Buffer, ...]:
        self._place(inputs, arena)
        # All memory is found first: running out of it must not leave a step done but unreported.
        both = self.moving_and_static(inputs)
        fill, fill_addresses = self.fill.routine(both), [buffer.address for buffer in both]
        copy_out, copy_addresses = self.copy_out.routine(self.outputs), [buffer.address for buffer in self.outputs]
        blocks += [*copy_out.allocate(copy_addresses), *fill.allocate(fill_addresses)]
        self._replay(partial(fill.launch, fill_addresses), self.can_fail or fill.can_fail)
        if self.empty.written:
            self.empty(*both)
        copy_out.launch(copy_addresses)
        return tuple(blocks[: copy_out.output_count])

    def __call__(self, inputs: Sequence[Buffer], arena: Arena, stream: Hashable) -> tuple[Buffer, ...]:
        order = self.engine.order
        blocks: list[Block] = []
        if stream != order.sole:
            order.enter(stream, [*inputs, *self.static_inputs], self.written)
        try:
            return self._run(inputs, arena, blocks)
        finally:
            if stream != order.sole:
                order.leave(stream, [*inputs, *self.static_inputs], self.written, blocks)


class ReplayedExecutable:
    def __init__(self, engine: Engine, program: Program) -> None:
        self.engine, self.program = engine, program
        self.unrecorded = Executable(engine, program)
        self.moving = [at for at, value in enumerate(program.inputs) if value not in program.resident]
        self.staying = [at for at, value in enumerate(program.inputs) if value in program.resident]
        self.addresses: list[int] = []
        self.moves: dict[int, int] = {}
        self.key: list[object] = []
        self.in_place = True
        self.recording: Recording | None = None
        self.arena = Arena()
        self.stream: object = self  # no stream yet
        self.lock = threading.Lock()

    def _note_moves(self, inputs: Sequence[Buffer]) -> None:
        addresses = [inputs[at].address for at in self.staying]
        if addresses == self.addresses:
            self.moves = {}
            return
        changes = zip(self.staying, addresses, self.addresses, strict=False)
        self.moves = {at: self.moves.get(at, 0) + 1 for at, new, old in changes if new != old}
        restless = {at for at, count in self.moves.items() if count >= MOVES_BEFORE_COPYING}
        if restless:
            self.moving = sorted({*self.moving, *restless})
            self.staying = [at for at in self.staying if at not in restless]
        self.addresses = [inputs[at].address for at in self.staying]
        written = {number for number, at in enumerate(self.staying) if at in self.unrecorded.written}
        self.in_place = not any_overlaps([inputs[at] for at in self.staying], written)

    def __call__(self, *inputs: Buffer) -> tuple[Buffer, ...]:
        with self.lock:
            self._note_moves(inputs)
            key = [self.in_place, *[inputs[at].layout for at in self.staying]]
            if self.recording is None or key != self.key:
                self.recording, self.key = Recording(self.engine, self.program, self.moving, inputs, self.in_place), key
            stream = self.engine.device.stream_key()
            if stream != self.stream:
                self.arena, self.stream = self.engine.arenas.setdefault(stream, Arena()), stream
            with self.arena.lock:
                return self.recording(inputs, self.arena, stream)

    def describe(self) -> str:
        return describe(self.recording.lowered) if self.recording else self.unrecorded.describe()

    def profile(self, *inputs: Buffer) -> list[KernelTime]:
        with self.lock:
            if self.recording is None:
                return self.unrecorded.profile(*inputs)
            recording = self.recording
            both = recording.moving_and_static(inputs)
            recording.fill(*both)
            buffers = copy_some(self.engine, recording.with_static_inputs(inputs), self.unrecorded.written)
            step = Routine(self.engine, recording.step, recording.lowered)
            return [*recording.fill.profile(*both), *step.profile(buffers)]
