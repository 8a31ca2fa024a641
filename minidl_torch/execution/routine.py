"""Programs on a card, in memory that each call takes from PyTorch's allocator.

A routine keeps no memory, so no call can overwrite what an earlier one returned. A recorded segment is replayed only
when the allocator has handed out the very addresses that it was recorded on, which in a training loop it soon does.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, reduce
from operator import itemgetter, or_
from typing import Any

import torch

from minidl.core.primitives import Check
from minidl.core.program import Program
from minidl_cupy.compiler.layout import VECTOR_BYTES, Layout, make_layout
from minidl_cupy.device.interface import Launcher, Prepare
from minidl_cupy.executor.buffer import Buffer, any_overlaps
from minidl_cupy.executor.executable import MAX_VARIANTS, remember, written_positions
from minidl_torch.execution.card import Card, Rehearsal
from minidl_torch.execution.lowering import Launches, start_lowering, with_staging
from minidl_torch.execution.request import Request
from minidl_torch.execution.segments import Segment, plan_segments
from minidl_torch.execution.tensors import TORCH_DTYPES, Strides, stand_in, strides_like
from minidl_torch.internals import assert_async

MAX_GRAPHS = 32  # of one segment
# A routine is replayed on its tensors where they lie, until it runs out of credit and is staged. A call that finds all
# its graphs earns 1, for the two copies that it saves. One that doesn't costs several times as much.
FULL_CREDIT, COST_OF_A_MISS = 96, 4
_LONGEST_MESSAGE = 250  # that PyTorch's assertion takes

_Key = tuple[tuple[Strides, ...], tuple[int, ...], bool]  # the inputs' strides and misalignments, and `in_place`

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


class _Runner:
    """Launches one segment, and keeps its graphs by `key(addresses)`."""

    def __init__(self, card: Card, segment: Segment) -> None:
        self.card, self.segment = card, segment
        self.key = itemgetter(*segment.owners) if segment.recordable and segment.owners else None
        self.seen: dict[Hashable, None] = {}
        self.graphs: dict[Hashable, Callable[[], None]] = {}

    @cached_property
    def launchers(self) -> list[Launcher]:
        return list(map(self.card.engine.launcher, self.segment.tasks))

    def launch(self, addresses: list[int], capturing: bool, key: Hashable) -> None:
        """For addresses that have no graph."""
        segment = self.segment
        for slot, owner, offset in segment.places:
            addresses[slot] = addresses[owner] + offset
        if capturing:
            return self.card.run_branched(segment.tasks, segment.branches, addresses)
        if key in self.seen:  # recording costs several runs, so it waits until addresses come back
            graph = self.card.engine.record(segment.tasks, segment.branches, addresses.copy())
            return remember(self.graphs, key, graph, MAX_GRAPHS)()
        if key is not None:
            remember(self.seen, key, None, MAX_GRAPHS)
        for launcher in self.launchers:
            launcher(addresses)


def _failure_message(program: Program) -> str:
    rules = dict.fromkeys(node.primitive.rule for node in program.nodes if isinstance(node.primitive, Check))
    message = "minidl: an index is out of range" + "".join(f", or this is broken: {rule}" for rule in rules)
    return message[:_LONGEST_MESSAGE]


class Routine:
    """A program, lowered for one set of input layouts."""

    def __init__(self, card: Card, request: Request, launches: Launches) -> None:
        program, strides = request.program, dict(enumerate(request.strides[: request.returned]))
        resident = {at for at, value in enumerate(program.inputs) if value in program.resident}
        segments = plan_segments(launches, resident, request.replay)
        self.card, self.launches, self.lowered, self.credit = card, launches, launches.lowered, FULL_CREDIT
        self.outputs = {  # by slot
            slot: (shape, strides.get(at) or strides_like(shape, layout.strides), TORCH_DTYPES[dtype])
            for at, ((slot, _), layout, _) in enumerate(self.lowered.outputs)
            for shape, dtype in [layout.spec]
        }
        self.stashes = [] if launches.stash is None else [launches.stash]
        self.steps = [
            (
                [(slot, *self.outputs.get(slot, ((n,), (1,), torch.uint8))) for slot, n in segment.births.items()],
                _Runner(card, segment),
                segment.deaths,
            )
            for segment in segments
        ]
        self.passed: torch.Tensor | None
        fault, self.passed = card.fault if self.lowered.can_fail else (0, None)
        self.message = _failure_message(program)
        self.unplaced = [0] * (len(self.lowered.sizes) + 1 + len(segments)) + [fault]

    def run(self, inputs: list[torch.Tensor], addresses: list[int]) -> list[Any]:
        empty, capturing = self.card.empty, self.card.is_capturing()
        held: list[Any] = inputs + self.unplaced
        addresses += self.unplaced
        inputs.clear()
        earned = 1
        for births, runner, deaths in self.steps:
            for slot, shape, strides, dtype in births:
                held[slot] = empty(shape, strides, dtype)
                addresses[slot] = _address(held[slot])
            if capturing or runner.key is None:
                runner.launch(addresses, capturing, None)
            elif graph := runner.graphs.get(key := runner.key(addresses)):
                graph()
            else:
                runner.launch(addresses, False, key)
                earned = -COST_OF_A_MISS
            for slot in deaths:  # the allocator gives their memory only to later work on this stream
                held[slot] = None
        self.credit = min(self.credit + earned, FULL_CREDIT)
        if self.passed is not None:
            # Our kernels skip a bad index. This fails as PyTorch's own do, with no wait, and in a captured graph too.
            assert_async(self.passed, self.message)
        return [held[slot] for slot in self.outputs] + self.stashes


def _misalignments(addresses: list[int]) -> tuple[int, ...]:
    return tuple([address % VECTOR_BYTES for address in addresses]) if reduce(or_, addresses, 0) % VECTOR_BYTES else ()


class CardExecutable:
    def __init__(self, card: Card, request: Request) -> None:
        self.card, self.request = card, request
        self.written = written_positions(request.program)
        self.holders = {place.holder for place in request.places}
        self.routines: dict[_Key, Routine] = {}
        self.apart: dict[Hashable, None] = {}  # addresses at which no written input overlaps another

    def __call__(self, inputs: list[torch.Tensor]) -> list[Any]:
        return self.card.in_stream(self._run, inputs)

    def rehearse(self, inputs: list[torch.Tensor], rehearsal: Rehearsal) -> list[Any]:
        key = (tuple(map(_strides, inputs)), _misalignments(list(map(_address, inputs))), True)
        routine = self.routines.get(key) or self._lower(key, rehearsal.preparer(self.card))
        return [stand_in(*output) for output in routine.outputs.values()] + routine.stashes

    def _run(self, inputs: list[torch.Tensor]) -> list[Any]:
        for at in self.holders:  # a hook on saved tensors may have moved one anywhere
            if _address(inputs[at]) % VECTOR_BYTES:
                inputs[at] = inputs[at].clone()
        addresses, strides = list(map(_address, inputs)), tuple(map(_strides, inputs))
        key = (strides, _misalignments(addresses), not self.written or self._are_apart(addresses, strides))
        routine = self.routines.get(key)
        if routine is None:
            with self.card.preparing() as prepare:
                routine = self._lower(key, prepare)
        elif routine.credit < 0 and routine.launches.staged is None and not self.card.is_capturing():
            with self.card.preparing() as prepare:
                launches = with_staging(self.card.engine, prepare, self.request.program, routine.launches)
                routine = self.routines[key] = Routine(self.card, self.request, launches)
        return routine.run(inputs, addresses)

    def _lower(self, key: _Key, prepare: Prepare) -> Routine:
        strides, misalignments, in_place = key
        layouts = self._layouts(misalignments or [0] * len(strides), strides)
        launches = start_lowering(self.card.engine, prepare, self.request, layouts, in_place)
        if launches.stash:
            # Every later routine packs alike: a checkpoint may hand backward the bundles of another call.
            members = tuple(place.layout.strides for place in launches.stash.places)
            self.request = self.request._replace(strides=self.request.strides[: self.request.returned] + members)
        return remember(self.routines, key, Routine(self.card, self.request, launches), MAX_VARIANTS)

    def _layouts(self, addresses: Sequence[int], strides: Sequence[Strides]) -> list[Layout]:
        return list(map(make_layout, [value.spec for value in self.request.program.inputs], strides, addresses))

    def _are_apart(self, addresses: list[int], strides: tuple[Strides, ...]) -> bool:
        key = (strides, *addresses)
        if key not in self.apart:
            buffers = [Buffer(None, *pair) for pair in zip(addresses, self._layouts(addresses, strides), strict=True)]
            if any_overlaps(buffers, self.written):
                return False
            remember(self.apart, key, None, MAX_GRAPHS)
        return True
