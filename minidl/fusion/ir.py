"""What fusion makes of a program.

A group sweeps one shape, its domain. Inside it, permuting, broadcasting and adding or dropping axes of size 1 are no
operations: each use of a value says which axis of the domain indexes each of the value's own axes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from minidl.core.dtypes import Number
from minidl.core.primitives import Check, Gather, Primitive, Reduce, Scatter
from minidl.core.program import Value, Write
from minidl.core.spec import Shape

Axes = tuple[int | None, ...]

NORMAL_CDF = "normal_cdf"  # the one pointwise operation that no program has: `simplify` makes it, in float32


def own_axes(shape: Shape) -> Axes:
    return tuple([None if size == 1 else axis for axis, size in enumerate(shape)])


def rank_of(shape: Shape) -> int:
    """How many axes a domain varies along."""
    return len(shape) - shape.count(1)


class Access(NamedTuple):
    """`value` as seen from a domain: domain axis `axes[i]` indexes its axis i, which is None where the size is 1."""

    value: Value
    axes: Axes

    @classmethod
    def of(cls, value: Value) -> "Access":
        return cls(value, own_axes(value.spec.shape))

    @property
    def rank(self) -> int:
        """How many of the domain's axes it varies along."""
        return len(self.axes) - self.axes.count(None)

    def through(self, outer: Axes) -> "Access":
        """The same access from another domain, whose axis `outer[i]` indexes this one's axis i."""
        return Access(self.value, tuple([None if axis is None else outer[axis] for axis in self.axes]))

    def axes_onto(self, other: "Access", shape: Shape) -> Axes:
        """What `through` needs to turn this access, from a domain of `shape`, into `other` of the same value."""
        pairs = dict(zip(self.axes, other.axes, strict=True))
        return tuple(map(pairs.get, range(len(shape))))


class Operand(NamedTuple):
    """A value seen as a whole array of `shape`."""

    access: Access
    shape: Shape

    @classmethod
    def of(cls, value: Value) -> "Operand":
        return cls(Access.of(value), value.spec.shape)

    @property
    def value(self) -> Value:
        return self.access.value


class Computed(NamedTuple):
    """A primitive whose result can be had one element at a time.

    `operands` are read at that element. `tables` are in memory, and are read wherever the primitive needs: the source
    of a Gather or a shuffle, the state of RandomBits, all operands of MaxPoolGrad and Resample, and (index, values) of
    a Scatter. A long index is sorted, and followed by the order of its values. A Check's result is a bool that nothing
    reads.
    """

    primitive: Primitive
    result: Access
    operands: tuple[Access | Number, ...] = ()
    tables: tuple[Operand, ...] = ()

    @property
    def accesses(self) -> list[Access]:
        return [operand for operand in self.operands if isinstance(operand, Access)]

    @property
    def reads(self) -> list[Value]:
        return [access.value for access in self.accesses] + [table.value for table in self.tables]

    @property
    def stores(self) -> list[Value]:
        return [self.result.value]

    @property
    def can_fail(self) -> bool:
        primitive = self.primitive
        return isinstance(primitive, Check) or (isinstance(primitive, Gather | Scatter) and not primitive.in_range)

    def through(self, outer: Axes) -> "Computed":
        operands = [item.through(outer) if isinstance(item, Access) else item for item in self.operands]
        return Computed(self.primitive, self.result.through(outer), tuple(operands), self.tables)


class Step(NamedTuple):
    """A primitive on whole arrays."""

    primitive: Primitive
    operands: tuple[Operand, ...]
    results: tuple[Value, ...]

    @property
    def reads(self) -> list[Value]:
        return [operand.value for operand in self.operands]

    @property
    def stores(self) -> list[Value]:
        return list(self.results)


class Expression(NamedTuple):
    """Loads from memory, then nodes in order, then stores to memory."""

    loads: tuple[Access, ...] = ()
    nodes: tuple[Computed, ...] = ()
    stores: tuple[Access, ...] = ()

    @property
    def tables(self) -> list[Operand]:
        return [table for node in self.nodes for table in node.tables]

    @property
    def reads(self) -> list[Value]:
        return [access.value for access in self.loads] + [table.value for table in self.tables]

    def through(self, outer: Axes) -> "Expression":
        loads, stores = (tuple([access.through(outer) for access in part]) for part in (self.loads, self.stores))
        return Expression(loads, tuple([node.through(outer) for node in self.nodes]), stores)


class Reduction(NamedTuple):
    primitive: Reduce
    operand: Access
    results: tuple[Access, ...]

    def through(self, outer: Axes) -> "Reduction":
        results = tuple([result.through(outer) for result in self.results])
        return Reduction(self.primitive, self.operand.through(outer), results)


class Link(NamedTuple):
    """A group's place in a chain: consecutive groups that one kernel may run, a row of `shape` at a time.

    Each of them reduces along `row_axes`, or sums along all the other axes, or reduces nothing. Of what they store,
    they read only what belongs to the same element or the same row.
    """

    shape: Shape
    row_axes: tuple[int, ...]
    axes: Axes  # the chain's axis for each of the group's
    private: frozenset[Value]  # stored for the chain's own groups alone
    is_last: bool


class Group(NamedTuple):
    """One sweep over `shape`.

    The anchor is a convolution, a matrix product or a max pool; `body` finds its results at their own axes. A max
    pool's operand comes from `prologue`, whose domain is the pool's input. The reductions run along `reduced_axes`,
    and `finale` goes on from their results, once for each position on the other axes.
    """

    shape: Shape
    body: Expression
    anchor: Step | None = None
    prologue: Expression | None = None
    reduced_axes: tuple[int, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    finale: Expression = Expression()
    link: Link | None = None

    def through(self, outer: Axes, shape: Shape) -> "Group":
        """The same group, which must have no anchor, on a domain of `shape`."""
        return self._replace(
            shape=shape,
            body=self.body.through(outer),
            reduced_axes=tuple(sorted(moved for axis in self.reduced_axes if (moved := outer[axis]) is not None)),
            reductions=tuple([reduction.through(outer) for reduction in self.reductions]),
            finale=self.finale.through(outer),
        )

    @property
    def anchor_reads(self) -> list[Value]:
        source = self.prologue or self.anchor
        return source.reads if source else []

    @property
    def reads(self) -> list[Value]:
        return [*self.anchor_reads, *self.body.reads, *self.finale.reads]

    @property
    def stores(self) -> list[Value]:
        return [access.value for access in (*self.body.stores, *self.finale.stores)]

    @property
    def can_fail(self) -> bool:
        return any(node.can_fail for node in (*self.body.nodes, *self.finale.nodes))


Unit = Group | Step


class FusedProgram(NamedTuple):
    """Stages run in order. The units of one stage are independent, so they can share a launch.

    Each write's source is stored straight into its target's memory, and nothing reads either after that. Those
    that an atomic program must not lose are stored after every unit that can fail, and after every collective.
    """

    inputs: tuple[Value, ...]
    stages: tuple[tuple[Unit, ...], ...]
    outputs: tuple[Operand, ...]
    writes: tuple[Write, ...]

    @property
    def units(self) -> Iterator[Unit]:
        return (unit for stage in self.stages for unit in stage)
