"""Forms groups, in one pass over the program.

Pointwise values are lazy: nothing computes one until a root needs it. A root is a reduction, a check, or a value that
must be in memory. Each root joins the earlier group that saves it most traffic, or else starts a new one. A value is
stored only once a later group decides to load it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from minidl.core.dtypes import compute_dtype
from minidl.core.primitives import Check, MaxPool, Pointwise, Reduce, Scatter
from minidl.core.program import Value
from minidl.core.spec import Shape, Spec
from minidl.fusion.chains import RowsAhead
from minidl.fusion.cut import Choice, Knowledge, choose_cut, is_slow, loads_of, nodes_of, total_cost
from minidl.fusion.drafts import PRODUCTS, Dependencies, Draft, Part
from minidl.fusion.ir import Access, Axes, Computed, Group, Operand, Reduction, Step, Unit, own_axes, rank_of
from minidl.fusion.nesting import can_nest, with_inner_sums_first
from minidl.fusion.normalize import NormalProgram

MAX_LAZY_VALUES = 64  # behind one value; this bounds a kernel's length, and the depth of every recursion here
HOSTS_PER_VALUE = 2
LARGE_IMAGE, FEWEST_PIXELS = 1 << 21, 16  # from which slow work at every pixel takes longer than a launch

# Whether a convolution's group, the first, may grow into the second and sum each sample's channels, as for group norm.
SumsBySample = Callable[[Group, Group], bool]


class Host(NamedTuple):
    """A part that could compute a root too, with its axes for those of the root's domain, and what it must add."""

    part: Part
    axes: Axes
    choice: Choice

    @property
    def preference(self) -> tuple[float, bool, int]:
        """The cheapest. Of equals, one that reduces already, since the kernel that merges sums is then shared."""
        return round(total_cost(self.choice)), not self.part.draft.reductions, -self.part.draft.index


def _best(hosts: Iterable[Host]) -> Host | None:
    return min(hosts, key=lambda host: host.preference, default=None)


def _reads(choice: Choice) -> Iterator[Value]:
    for access, (node, _) in choice.items():
        yield from [table.value for table in node.tables] if node else [access.value]


class _Grouper:
    def __init__(self, program: NormalProgram, sums_by_sample: SumsBySample) -> None:
        self.sums_by_sample = sums_by_sample
        self.recipes: dict[Value, Computed] = {}
        self.makers: dict[Value, int | None] = dict.fromkeys(program.inputs)  # which unit has each value first
        self.stored: set[Value] = set(program.inputs)
        self.knowledge = Knowledge(self.recipes, self.makers, self.stored)
        self.holders: dict[Value, list[Part]] = {}
        self.behind: dict[Value, frozenset[Value]] = {}  # a lazy value, with the lazy values and leaves it needs
        self.in_finales: set[Value] = set()
        self.units: list[Draft | Step] = []
        self.graph = Dependencies()
        self.kept = {operand.value for operand in program.outputs} | {write.source for write in program.writes}
        # In a whole step the updates stay free of other work, so that they can all share the last launch.
        self.updates = {write.source for write in program.writes} if program.replayed else program.guarded
        self.guarded = program.guarded
        self.rows_ahead = RowsAhead(program.steps)

    def visit(self, step: Computed | Step) -> None:
        if isinstance(step, Computed):
            self.define(step)
            return
        primitive = step.primitive
        if isinstance(primitive, Reduce):
            self.reduce(primitive, step.operands[0], step.results)
        elif isinstance(primitive, MaxPool):
            self.pool(primitive, step)
        else:
            for value in step.reads:
                self.require(value)
            if isinstance(primitive, PRODUCTS):
                index = self.start_anchored(step).index
            else:
                index = self.graph.add_vertex()
                self.units.append(step)
                self.makers.update(dict.fromkeys(step.results, index))
                self.stored.update(step.results)
            self.depend(index, step.reads)
        self.stored.update(self.kept.intersection(step.results))

    def define(self, node: Computed) -> None:
        value = node.result.value
        for table in node.tables:
            self.require(table.value)
        self.recipes[value] = node
        lazy = [access.value for access in node.accesses if access.value not in self.makers]
        leaves = [access.value for access in node.accesses]
        self.behind[value] = frozenset([value, *leaves]).union(*[self.behind[operand] for operand in lazy])
        if value in self.kept:
            self.require(value)
        elif isinstance(node.primitive, Scatter | Check) or len(self.behind[value]) > MAX_LAZY_VALUES:
            self.place(value)
        if isinstance(node.primitive, Scatter):
            del self.recipes[value]  # too slow to do twice

    def require(self, value: Value) -> None:
        if value not in self.makers:
            self.place(value)
        self.stored.add(value)

    def place(self, value: Value) -> None:
        root, shape = Access.of(value), value.spec.shape
        alone = self.cut_alone(root, shape)
        hosts = self.hosts(root, shape, alone)
        if value in self.updates:
            hosts = (host for host in hosts if not host.part.draft.anchor and not host.part.draft.reductions)
        if value in self.guarded:
            hosts = (host for host in hosts if not host.part.draft.can_fail)
        part, _, choice = _best(hosts) or (self.start(shape).body, (), alone)
        self.extend(part, choice)

    def reduce(self, primitive: Reduce, operand: Operand, results: tuple[Value, ...]) -> None:
        def reduced(axes: Axes) -> tuple[int, ...]:
            return tuple(sorted(moved for axis in primitive.axes if (moved := axes[axis]) is not None))

        root, shape = operand
        sizes = (value.spec.size for value in self.in_finales.intersection(self.behind.get(root.value, ())))
        if results[0].spec.size > 1 and root.value.spec.size in sizes:
            self.hoist(root, rank_of(shape) + 1, set())  # as sums for each sample, which the input's gradient needs too
        alone = self.cut_alone(root, shape)
        bodies = [host for host in self.hosts(root, shape, alone) if host.part is host.part.draft.body]
        hosts = (host for host in bodies if self.can_reduce(host, primitive, reduced(host.axes)))
        if primitive.op == "sum":
            hosts = (host for host in hosts if not self.rows_ahead.will_take(results[0], host.part.draft))
        best = _best(hosts)
        if inner := self.inner_axes(primitive, shape, bodies, best.choice if best else alone):
            first = Reduce("sum", inner, compute_dtype(primitive.dtype))
            partial = Value(*first.infer(Spec(shape, root.value.spec.dtype)))
            self.reduce(first, operand, (partial,))
            self.reduce(primitive, Operand.of(partial), results)
            return
        part, axes, choice = best or (self.start(shape).body, own_axes(shape), alone)
        self.extend(part, choice)
        draft = part.draft
        draft.reduced_axes = reduced(axes)
        draft.finale = draft.finale or Part(draft, part.rank - len(draft.reduced_axes))
        accesses = tuple(Access.of(result).through(axes) for result in results)
        draft.reductions.append(Reduction(primitive, root.through(axes), accesses))
        for access in accesses:
            self.hold(draft.finale, access)

    def can_reduce(self, host: Host, primitive: Reduce, axes: tuple[int, ...]) -> bool:
        draft = host.part.draft
        if not draft.can_reduce(primitive, axes):
            return False
        is_first_by_sample = draft.is_by_sample(axes) and not draft.reductions
        return not is_first_by_sample or self.sums_by_sample(draft.extended({}), draft.extended(host.choice))

    def inner_axes(self, primitive: Reduce, shape: Shape, bodies: list[Host], direct: Choice) -> tuple[int, ...]:
        """Those of a group that reduces fewer axes than this sum, and could start it for less than `direct` costs."""
        for part, axes, choice in bodies:
            draft = part.draft
            inner = tuple(own for own, axis in enumerate(axes) if axis in draft.reduced_axes)
            is_cheaper = round(total_cost(choice)) < round(total_cost(direct))
            if is_cheaper and can_nest(primitive, shape, inner) and draft.can_reduce(primitive, draft.reduced_axes):
                return inner
        return ()

    def pool(self, primitive: MaxPool, step: Step) -> None:
        root, shape = step.operands[0]
        choice = self.cut_alone(root, shape)
        extra_taps = primitive.window.taps * step.results[0].spec.size / max(math.prod(shape), 1) - 1
        repeated = extra_taps * sum(cost for node, cost in choice.values() if node)
        is_dearer = repeated > 2 * root.value.spec.dtype.itemsize  # than to store it and load it
        if is_dearer or not all(isinstance(node.primitive, Pointwise) for node in nodes_of(choice)):
            self.require(root.value)
            choice = {root: (None, 0.0)}
        draft = self.start_anchored(step)
        # Windows may skip cells or share them, so the prologue offers nothing to others: no value has rank -1.
        draft.prologue = Part(draft, -1)
        self.extend(draft.prologue, choice)

    def cut_alone(self, root: Access, shape: Shape) -> Choice:
        rank = rank_of(shape)
        self.hoist(root, rank, set())
        if len(shape) >= 4 and math.prod(shape) >= LARGE_IMAGE:
            self.precompute(root, shape, set())
        return choose_cut(root, rank, self.knowledge)

    def hoist(self, access: Access, rank: int, visited: set[Value]) -> None:
        """Moves broadcast arithmetic on a reduction's results, such as batch norm's scale, into its finale."""
        value = access.value
        if value in self.makers or value in visited or self.in_finales.isdisjoint(self.behind[value]):
            return
        visited.add(value)
        if access.rank < rank:
            root = Access.of(value)
            hosts = self.hosts(root, value.spec.shape, choose_cut(root, root.rank, self.knowledge))
            if host := _best(host for host in hosts if host.part is host.part.draft.finale):
                self.extend(host.part, host.choice)
                return
        for operand in self.recipes[value].through(access.axes).accesses:
            self.hoist(operand, rank, visited)

    def precompute(self, access: Access, shape: Shape, visited: set[Value]) -> None:
        """Does slow work on each sample's channels, such as a mean's gradient, once and not at every pixel."""
        value = access.value
        if value in self.makers or value in visited:
            return
        visited.add(value)
        if set(access.axes) - {None} == {0, 1} and value.spec.size * FEWEST_PIXELS <= math.prod(shape):
            if any(is_slow(self.recipes[item]) for item in self.behind[value] if item not in self.makers):
                self.place(value)
            return
        for operand in self.recipes[value].through(access.axes).accesses:
            self.precompute(operand, shape, visited)

    def hosts(self, root: Access, shape: Shape, alone: Choice) -> Iterator[Host]:
        rank = rank_of(shape)
        tried = set()
        for access in alone:
            for part in self.holders.get(access.value, [])[-HOSTS_PER_VALUE:] if access.rank == rank else ():
                axes = access.axes_onto(part.spanning[access.value], shape)
                if (part, axes) in tried:
                    continue
                tried.add((part, axes))
                missing = {item: how for item, how in alone.items() if item.through(axes) not in part.present}
                if self.can_read(part.draft, _reads(missing)):
                    choice = choose_cut(root.through(axes), rank, self.knowledge, part.present)
                    if self.can_read(part.draft, _reads(choice)) and part.draft.has_room(part, choice):
                        yield Host(part, axes, choice)

    def can_read(self, draft: Draft, values: Iterable[Value]) -> bool:
        makers = map(self.makers.__getitem__, values)
        return not any(maker is not None and self.graph.follows(maker, draft.index) for maker in makers)

    def start(self, shape: Shape, anchor: Step | None = None) -> Draft:
        draft = Draft(self.graph.add_vertex(), shape, anchor)
        self.units.append(draft)
        return draft

    def start_anchored(self, step: Step) -> Draft:
        draft = self.start(step.results[0].spec.shape, step)
        for result in step.results:
            self.hold(draft.body, Access.of(result))
        return draft

    def extend(self, part: Part, choice: Choice) -> None:
        self.depend(part.draft.index, list(_reads(choice)))
        part.loads += loads_of(choice)
        part.nodes += nodes_of(choice)
        for access in choice:
            self.hold(part, access)

    def shed_loads(self, part: Part) -> None:
        """Each load was chosen alone, but one may follow from the others, as a ReLU's output does from its input."""
        for load in [access for access in part.loads if access.rank == part.rank and access.value in self.recipes]:
            others = [access for access in part.loads if access != load]
            choice = choose_cut(load, part.rank, self.knowledge, set(others))
            loads = loads_of(choice)
            if any(access.rank == part.rank for access in loads):
                continue
            if self.can_read(part.draft, _reads(choice)) and part.draft.has_room(part, choice):
                self.depend(part.draft.index, list(_reads(choice)))
                part.loads = others + loads
                part.nodes = nodes_of(choice) + [node for node in part.nodes if node.result not in choice]

    def load_masks(self, part: Part) -> None:
        """Where a load only decides a mask, as an activation does in backward, its maker stores that mask instead."""
        for load in [access for access in part.loads if access.rank == part.rank]:
            maker, nodes = self.holders.get(load.value, [part])[0], part.mask_of(load)
            if not nodes or not maker.is_map or maker.spanning[load.value] not in maker.made:
                continue
            moved = {node.result.value for node in nodes}
            if not moved.isdisjoint(self.kept) or not self.stored.isdisjoint(moved - {nodes[-1].result.value}):
                continue
            if all(self.makers[value] == part.draft.index for value in moved):
                axes = load.axes_onto(maker.spanning[load.value], part.draft.shape)
                part.made = [access for access in part.made if access.value not in moved]
                for node in nodes:
                    del self.makers[node.result.value]
                    self.extend(maker, {node.result.through(axes): (node.through(axes), 0.0)})
            if self.makers[nodes[-1].result.value] == maker.draft.index:
                part.nodes = [node for node in part.nodes if node not in nodes]
                part.loads[part.loads.index(load)] = nodes[-1].result
                self.stored.add(nodes[-1].result.value)
                self.recipes.pop(nodes[-1].result.value, None)

    def depend(self, index: int, values: list[Value]) -> None:
        self.stored.update(values)
        self.graph.add_edges({maker for value in values if (maker := self.makers[value]) is not None}, index)

    def hold(self, part: Part, access: Access) -> None:
        part.present.add(access)
        value = access.value
        if access.rank != part.rank or value in part.spanning:
            return
        part.spanning[value] = access
        # Sharing a scalar saves nothing, and would tie unrelated groups together.
        if access.rank or value not in self.makers:
            self.holders.setdefault(value, []).append(part)
        if value not in self.makers:
            self.makers[value] = part.draft.index
            part.made.append(access)
            if part is part.draft.finale:
                self.in_finales.add(value)
                self.recipes.pop(value, None)


def form_groups(program: NormalProgram, sums_by_sample: SumsBySample) -> list[Unit]:
    """The program's groups, and its steps that join none. They are not in an order that can run yet."""
    grouper = _Grouper(program, sums_by_sample)
    for step in with_inner_sums_first(program.steps):
        grouper.visit(step)
    drafts = [unit for unit in grouper.units if isinstance(unit, Draft)]
    for draft in drafts:
        if draft.is_product:  # short of registers, so a mask serves it better than the means to compute one
            grouper.load_masks(draft.body)
        grouper.shed_loads(draft.body)
        grouper.load_masks(draft.body)
    loaded = set(grouper.kept)
    for unit in grouper.units:
        loaded.update((unit.finish(()) if isinstance(unit, Draft) else unit).reads)
    return [unit.finish(loaded) if isinstance(unit, Draft) else unit for unit in grouper.units]
