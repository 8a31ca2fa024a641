"""Links a reduction along short rows with the groups around it, so that one kernel can keep each row on chip.

A norm or a softmax is a few groups that sweep the same rows, each waiting for the statistics of the one before. They
stay groups, since only a backend knows whether the rows lie well in memory: if not, it runs them one by one.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

from minidl.core.primitives import Gather, Iota, Pointwise, RandomBits, Reduce
from minidl.core.program import Value
from minidl.core.spec import Shape
from minidl.fusion.drafts import MAX_NODES, Dependencies, Draft
from minidl.fusion.ir import Access, Axes, Computed, Group, Link, Step, Unit, rank_of

LONGEST_ROW = 1 << 14
MAX_GROUPS = 8
MAX_ARRAYS = 5  # loaded from memory, with the domain's full shape
MAX_COLUMN_SUMS = 4


def _is_short_row(shape: Shape, axes: Collection[int]) -> bool:
    """Sums along the first axis, as over a batch, are rarely along what is adjacent in memory."""
    varying = [axis for axis, size in enumerate(shape) if size != 1]
    length = math.prod(shape[axis] for axis in axes)
    return 1 < length <= LONGEST_ROW and (varying[0] not in axes or length == math.prod(shape))


def can_start_chain(unit: Unit) -> bool:
    return isinstance(unit, Group) and _is_short_row(unit.shape, unit.reduced_axes)


class RowsAhead:
    """What the program's reductions along one short axis will read, known before any group is formed."""

    def __init__(self, steps: Sequence[Computed | Step]) -> None:
        self.axes: dict[Value, set[int]] = defaultdict(set)  # of each value that reaches one through pointwise work
        self.awaited: set[Value] = set()
        for step in reversed(steps):
            if not self.awaited.isdisjoint(step.stores):
                self.awaited.update(step.reads)
            if isinstance(step, Computed):
                for access in step.accesses if step.result.value in self.axes else ():
                    if access.rank == step.result.rank:
                        self.axes[access.value].update(map(access.axes.index, self.axes[step.result.value]))
            elif isinstance(step.primitive, Reduce) and len(axes := step.primitive.axes) == 1:
                access, shape = step.operands[0]
                if access.rank == rank_of(shape) > 1 and _is_short_row(shape, axes):
                    self.axes[access.value].add(access.axes.index(axes[0]))
                    self.awaited.add(access.value)

    def will_take(self, total: Value, draft: Draft) -> bool:
        """Whether a chain will read this product's result anyway, and can then take a sum of its columns along."""
        result = draft.anchor.results[0] if draft.anchor and draft.is_product else None
        return result in self.axes and draft.channel_axis in self.axes[result] and total not in self.awaited


def _can_link(unit: Unit) -> bool:
    if not isinstance(unit, Group) or unit.anchor or unit.can_fail or not unit.stores or 0 in unit.shape:
        return False
    nodes = (*unit.body.nodes, *unit.finale.nodes)
    return all(isinstance(node.primitive, Pointwise | Iota | RandomBits | Gather) for node in nodes) and all(
        reduction.primitive.dtype.is_floating_point and unit.reduced_axes for reduction in unit.reductions
    )


def _accesses(group: Group) -> tuple[Access, ...]:
    return *group.body.loads, *group.body.stores, *group.finale.loads, *group.finale.stores


class _Chain:
    """`groups` are on the domain of the first, the seed."""

    def __init__(self, index: int, seed: Group) -> None:
        self.shape, self.row_axes = seed.shape, seed.reduced_axes
        self.varying = [axis for axis, size in enumerate(seed.shape) if size != 1]
        self.other_axes = tuple(axis for axis in self.varying if axis not in self.row_axes)
        self.groups = {index: seed}
        self.axes: dict[int, Axes] = {index: tuple(range(len(seed.shape)))}

    def shared(self) -> dict[Value, Access]:
        """What another group would gain by: arrays of the full shape, and the rows' results."""
        found = {}
        for group in self.groups.values():
            found.update({item.value: item for item in _accesses(group) if item.rank == len(self.varying)})
            if self.other_axes:
                found.update({item.value: item for item in _accesses(group) if self.is_per_row(item)})
        return found

    def is_per_row(self, access: Access) -> bool:
        return set(access.axes) - {None} == set(self.other_axes)

    def axes_for(self, group: Group, own: Access, shared: Access) -> Axes | None:
        """Axes along which the shared value does not vary are paired in their order."""
        if rank_of(group.shape) != len(self.varying):
            return None
        spare = (axis for axis in self.varying if axis not in shared.axes)
        known = zip(own.axes_onto(shared, group.shape), group.shape, strict=True)
        axes = tuple([None if size == 1 else next(spare) if axis is None else axis for axis, size in known])
        fits = all(axis is None or self.shape[axis] == size for axis, size in zip(axes, group.shape, strict=True))
        return axes if fits else None

    def has_room(self, group: Group) -> bool:
        groups = [*self.groups.values(), group]
        sums = [
            item.primitive.op for each in groups if each.reduced_axes == self.other_axes for item in each.reductions
        ]
        if group.reductions and group.reduced_axes not in (self.row_axes, self.other_axes):
            return False
        stored = {value for each in groups for value in each.stores}
        on_chip = {access for each in groups for access in each.body.stores}
        on_chip.update(access for each in groups if each.reduced_axes == self.row_axes for access in each.finale.stores)
        loads = {access for each in groups for access in (*each.body.loads, *each.finale.loads)} - on_chip
        tables = [table for each in groups for table in (*each.body.tables, *each.finale.tables)]
        return (
            stored.isdisjoint([access.value for access in loads] + [table.value for table in tables])
            and len(groups) <= MAX_GROUPS
            and sum(access.rank == len(self.varying) for access in loads) <= MAX_ARRAYS
            and sum(len(each.body.nodes) for each in groups) <= MAX_NODES
            and sums == ["sum"] * min(len(sums), MAX_COLUMN_SUMS)
        )


class _Linker:
    def __init__(self, units: Sequence[Unit], order: Sequence[int], graph: Dependencies) -> None:
        self.graph, self.positions = graph, {index: at for at, index in enumerate(order)}
        self.free = {at: unit for at in order if isinstance(unit := units[at], Group) and _can_link(unit)}
        self.users: dict[Value, list[tuple[int, Access]]] = defaultdict(list)
        for index, group in self.free.items():
            for access in _accesses(group):
                self.users[access.value].append((index, access))
        self.parents: list[set[int]] = [set() for _ in units]
        for index, children in enumerate(graph.children):
            for child in children:
                self.parents[child].add(index)

    def outside(self, members: Collection[int], neighbours: Sequence[set[int]]) -> set[int]:
        return {other for index in members for other in neighbours[index]}.difference(members)

    def can_run_together(self, members: Collection[int]) -> bool:
        """Whether no other unit must run between two of them."""
        mask = sum(1 << index for index in members)
        return not any(self.graph.ancestors[parent] & mask for parent in self.outside(members, self.parents))

    def tie(self, members: Collection[int]) -> None:
        """Whatever precedes or follows one of them does so for all."""
        before, after = self.outside(members, self.parents), self.outside(members, self.graph.children)
        for parents, children in ((before, members), (set(members), after)):
            for child in children:
                self.graph.add_edges(parents, child)
                self.parents[child] |= parents

    def candidates(self, chain: _Chain) -> Iterator[tuple[int, Axes]]:
        found = [(*user, shared) for value, shared in chain.shared().items() for user in self.users[value]]
        for index, own, shared in sorted(found, key=lambda item: (self.positions[item[0]], -item[1].rank)):
            if index in self.free and (axes := chain.axes_for(self.free[index], own, shared)):
                yield index, axes

    def grow(self, chain: _Chain) -> bool:
        for index, axes in self.candidates(chain):
            if self.can_run_together([*chain.groups, index]):
                group = self.free[index].through(axes, chain.shape)
                if chain.has_room(group):
                    chain.groups[index], chain.axes[index] = group, axes
                    del self.free[index]
                    return True
        return False

    def chains(self) -> Iterator[_Chain]:
        for index, seed in list(self.free.items()):
            if index in self.free and can_start_chain(seed):
                chain = _Chain(index, self.free.pop(index))
                while self.grow(chain):
                    pass
                if len(chain.groups) > 1:
                    self.tie(chain.groups)
                    yield chain


def find_chains(
    units: Sequence[Unit], order: Sequence[int], graph: Dependencies, kept: Container[Value]
) -> Iterable[dict[int, Group]]:
    """Each chain's linked groups, by their index and in an order that can run. Only units in `order` are linked.

    `graph` gains the edges that keep each chain together. Values that are `kept` must reach memory.
    """
    if not any(map(can_start_chain, units)):
        return
    linker, readers = _Linker(units, order, graph), defaultdict(set)
    for index, unit in enumerate(units):
        for value in unit.reads:
            readers[value].add(index)
    originals = dict(linker.free)
    for chain in linker.chains():
        members = sorted(chain.groups, key=linker.positions.__getitem__)
        stored = (value for index in members for value in units[index].stores)
        private = frozenset(value for value in stored if value not in kept and readers[value] <= chain.groups.keys())
        links = {at: Link(chain.shape, chain.row_axes, chain.axes[at], private, at == members[-1]) for at in members}
        yield {index: originals[index]._replace(link=link) for index, link in links.items()}
