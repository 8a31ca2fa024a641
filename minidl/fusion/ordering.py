"""Puts units in order, decides which writes can go in place, links chains, and gathers small groups into stages."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container
from functools import reduce
from operator import or_

from minidl.core.primitives import Collective, Concat, UnpackBits, View
from minidl.core.program import Value, Write
from minidl.fusion.chains import can_start_chain, find_chains
from minidl.fusion.drafts import Dependencies
from minidl.fusion.ir import Access, Expression, FusedProgram, Group, Operand, Step, Unit
from minidl.fusion.normalize import NormalProgram, copy_of

# Casts of weights that are no outputs take memory for longer if they run first.
MOST_EARLY_BYTES = 64 << 20
MOST_LAST_REDUCTIONS = 8
# An array of no more elements may be reduced later, or be made earlier, to share a launch.
MOST_LATE_ELEMENTS, MOST_EARLY_ELEMENTS = 1 << 19, 1 << 17
FEWEST_SMALL_MAPS = 3  # that are worth a launch at the start


def _is_view(unit: Unit) -> bool:
    """Whether its result may lie in its operand's memory."""
    return isinstance(unit, Step) and isinstance(unit.primitive, View | UnpackBits)


def _precedes_guarded_writes(unit: Unit) -> bool:
    """A program that stops at its first such write must have done its checks, and left no exchange half done."""
    return unit.can_fail if isinstance(unit, Group) else isinstance(unit.primitive, Collective)


def _is_cast_of(unit: Unit, values: Container[Value]) -> bool:
    if not isinstance(unit, Group) or unit.anchor or unit.reductions or len(unit.body.nodes) != 1:
        return False
    return unit.body.nodes[0].primitive.name == "cast" and any(value in values for value in unit.reads)


def _is_small_map(unit: Unit) -> bool:
    if not isinstance(unit, Group) or unit.anchor or unit.reductions or unit.can_fail:
        return False
    return math.prod(unit.shape) <= MOST_EARLY_ELEMENTS


def _topological(children: list[set[int]], done: Container[int] = ()) -> list[int]:
    """The units not `done`, as near to the order in which they were made as their dependencies allow."""
    waiting = [0] * len(children)
    for index, followers in enumerate(children):
        for child in () if index in done else followers:
            waiting[child] += 1
    ready = [index for index, count in enumerate(waiting) if not count and index not in done]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for child in children[order[-1]]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, child)
    return order


class _Schedule:
    def __init__(self, units: list[Unit], guarded: frozenset[Value]) -> None:
        self.units, self.guarded = units, guarded
        self.barriers = {index for index, unit in enumerate(units) if guarded and _precedes_guarded_writes(unit)}
        self.makers = {value: index for index, unit in enumerate(units) for value in unit.stores}
        self.owners: dict[Value, Value] = {}  # whose memory each view is in
        for unit in filter(_is_view, units):
            self.owners[unit.stores[0]] = self.owner(unit.reads[0])
        self.readers: dict[Value, set[int]] = defaultdict(set)
        parents: list[set[int]] = []
        children: list[set[int]] = [set() for _ in units]
        for index, unit in enumerate(units):
            reads = unit.reads
            parents.append({self.makers[value] for value in reads if value in self.makers})
            for value in reads:
                self.readers[self.owner(value)].add(index)
            for parent in parents[-1]:
                children[parent].add(index)
        self.graph = Dependencies()
        for _ in units:
            self.graph.add_vertex()
        for index in _topological(children):
            self.graph.add_edges(parents[index], index)

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    def allow_in_place(self, write: Write) -> bool:
        """Orders the target's readers, and any barriers, before the group that overwrites it, if that can be done."""
        writer = self.makers[write.source]
        group = self.units[writer]
        assert isinstance(group, Group)
        for part in (group.body, group.finale):
            stores = [access for access in part.stores if access.value is write.source]
            # A thread may read the very cell that it then writes, and no other.
            harmless = sum(Access(write.target, store.axes) in part.loads for store in stores)
            if stores and sum(self.owner(value) is write.target for value in group.reads) > harmless:
                return False
        others = self.readers[write.target] - {writer}
        if write.source in self.guarded:
            others |= self.barriers
        if any(self.graph.follows(reader, writer) for reader in others):
            return False
        self.graph.add_edges(others, writer)
        return True

    def deferred(self, order: list[int], pinned: Container[int]) -> set[int]:
        """The units that only other such units wait for, and that keep no large array alive by waiting."""
        found: set[int] = set()
        for index in reversed(order):
            unit = self.units[index]
            if index in self.barriers or index in pinned or not self.graph.children[index] <= found:
                continue
            if isinstance(unit, Step):
                can_wait = isinstance(unit.primitive, View | Concat)
            else:
                largest = max((value.spec.size for value in unit.stores), default=0)
                largest = max(largest, MOST_LATE_ELEMENTS) if unit.reductions else largest
                can_wait = unit.anchor is None and all(
                    value.spec.size <= largest or value not in self.makers or self.readers[self.owner(value)] & found
                    for value in unit.reads
                )
            if can_wait:
                found.add(index)
        return found

    def early(self, program: NormalProgram) -> list[int]:
        """What needs only the inputs and should not hold up its users: casts of weights, and packed masks."""
        outputs = {self.owner(operand.value) for operand in program.outputs}
        found, room = [], MOST_EARLY_BYTES
        for index, unit in enumerate(self.units):
            if self.graph.ancestors[index] or not self.graph.children[index]:
                continue
            if isinstance(unit, Step) and isinstance(unit.primitive, UnpackBits):
                found.append(index)
            elif _is_cast_of(unit, program.resident):
                extra = sum(value.spec.nbytes for value in unit.stores if value not in outputs)
                if extra <= room:
                    found.append(index)
                    room -= extra
        return found

    def small_maps(self, order: list[int]) -> tuple[list[int], list[int]]:
        """Some views of the inputs, and the small maps that need no more, such as a norm's coefficients in backward."""
        views = sum(
            1 << at for at in order if isinstance(unit := self.units[at], Step) and isinstance(unit.primitive, View)
        )
        maps = [at for at in order if not self.graph.ancestors[at] & ~views and _is_small_map(self.units[at])]
        if len(maps) < FEWEST_SMALL_MAPS:
            return [], []
        needed = reduce(or_, (self.graph.ancestors[at] for at in maps))
        return [at for at in order if needed >> at & 1], maps

    def chains(self, program: NormalProgram, order: list[int], last: set[int]) -> dict[int, dict[int, Group]]:
        """The chain of each unit that is in one."""
        # One row's store could reach a target before another row has read it.
        writers = {self.makers[source] for target, source in program.writes if self.readers[target]}
        writers.update(self.makers[source] for source in self.guarded)
        # Many reductions at the end, such as one for each parameter, do better to share their launches.
        many = [at for at in last if can_start_chain(self.units[at])]
        apart = writers.union(many if len(many) > MOST_LAST_REDUCTIONS else ())
        kept = {*(operand.value for operand in program.outputs), *(source for _, source in program.writes)}
        chains = find_chains(self.units, [index for index in order if index not in apart], self.graph, kept)
        return {index: chain for chain in chains for index in chain}

    def stages(self, program: NormalProgram) -> list[tuple[Unit, ...]]:
        early = self.early(program)
        order = _topological(self.graph.children, set(early))
        last = self.deferred(order, ())
        chains = self.chains(program, order, last)
        fixed = {*last, *chains, *(self.makers[source] for _, source in program.writes)}
        views, maps = self.small_maps([index for index in order if index not in fixed])
        order = _topological(self.graph.children, {*early, *views, *maps})
        deferred = self.deferred(order, chains)
        stages: list[tuple[Unit, ...]] = [(self.units[index],) for index in views]
        stages.append(tuple(self.units[index] for index in (*early, *maps)))
        for index in order:
            if index in chains:
                stages += [(group,) for group in chains[index].values() if index == min(chains[index])]
            elif index not in deferred:
                stages.append((self.units[index],))
        levels = dict.fromkeys(deferred, 0)
        by_level: dict[int, list[Unit]] = defaultdict(list)
        for index in filter(deferred.__contains__, order):
            unit = self.units[index]
            by_level[levels[index]].append(unit)
            for child in self.graph.children[index]:
                levels[child] = max(levels[child], levels[index] + (not _is_view(unit)))
        for _, units in sorted(by_level.items()):
            stages += [(unit,) for unit in units if _is_view(unit)]
            stages.append(tuple(unit for unit in units if not _is_view(unit)))
        return stages


def order_units(program: NormalProgram, units: list[Unit], in_place: bool) -> FusedProgram:
    schedule = _Schedule(units, program.guarded)
    writes, late_copies = [], []
    for write in program.writes:
        if not (in_place and schedule.allow_in_place(write)):
            copy = copy_of(Operand.of(write.source))
            body = Expression(tuple(copy.accesses), (copy,), (copy.result,))
            late_copies.append(Group(write.source.spec.shape, body))
            write = Write(write.target, copy.result.value)
        writes.append(write)
    stages = [*schedule.stages(program), tuple(late_copies)]
    return FusedProgram(program.inputs, tuple(filter(None, stages)), program.outputs, tuple(writes))
