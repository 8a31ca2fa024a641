"""Has the maker of a value store it straight where a concatenation, a pad or a reshape would copy it.

Those three are *joins*: each operand has a region in the result. A value may have several *homes*, and once it is made
it is in all of them. Readers use the first. It is dense if one of them needs that, and else may be such a region.
Regions are fresh memory and never overlap, and a slot lives from its first use to its last, so no order is disturbed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from operator import mul

from minidl.core.primitives import Concat, Pad, Pointwise, Primitive, Reshape, Slice
from minidl.core.primitives.base import with_size
from minidl.core.program import Value
from minidl.fusion import Access, Computed, Expression, FusedProgram, Operand, Step
from minidl_cupy.compiler.codegen.body import locate
from minidl_cupy.compiler.layout import (
    VECTOR_BYTES,
    Array,
    Layout,
    Order,
    channels_last,
    dense_layout,
    make_layout,
    order_of,
    row_major,
    view_layout,
)
from minidl_cupy.compiler.lowering.tasks import Builder, Job
from minidl_cupy.device.kernel import Pointer

MOST_REGIONS = 4  # that one maker fills, as that of an image does whose size is then doubled
_DEEPEST = 64  # joins within joins
_SMALL_BYTES = 1 << 14


def is_join(primitive: Primitive) -> bool:
    return isinstance(primitive, Concat | Reshape) or (isinstance(primitive, Pad) and set(primitive.region.step) == {1})


def as_value(operand: Operand, array: Array) -> Array:
    """Where the operand's value lies, if the operand lies in `array`."""
    strides = [0 if axis is None else array.layout.strides[axis] for axis in operand.access.axes]
    return array._replace(layout=make_layout(operand.value.spec, strides, array.layout.misalignment))


def _repeats(operand: Operand, array: Array) -> Iterator[Array]:
    """`as_value` for each position on the axes along which the operand is broadcast."""
    shape = tuple(size if axis in operand.access.axes else 1 for axis, size in enumerate(operand.shape))
    for start in product(*[range(size // kept) for size, kept in zip(operand.shape, shape, strict=True)]):
        yield as_value(operand, array.view(Slice(start, (1,) * len(shape), shape)))


def join_views(step: Step) -> list[Slice | Reshape]:
    """The view of a join's result that each operand is."""
    primitive, shapes = step.primitive, [operand.shape for operand in step.operands]
    if not isinstance(primitive, Concat):
        return [primitive.region if isinstance(primitive, Pad) else Reshape(shapes[0])]
    rank, starts = len(shapes[0]), accumulate((shape[primitive.axis] for shape in shapes), initial=0)
    pairs = zip(starts, shapes, strict=False)
    return [Slice(with_size((0,) * rank, primitive.axis, start), (1,) * rank, shape) for start, shape in pairs]


def _margins(region: Slice, shape: tuple[int, ...]) -> Iterator[Slice]:
    """Boxes that cover the rest of `shape`."""
    if 0 in region.shape:
        yield Slice((0,) * len(shape), region.step, shape)
        return
    for axis, (first, count) in enumerate(zip(region.start, region.shape, strict=True)):
        for start, size in ((0, first), (first + count, shape[axis] - first - count)):
            starts = (*region.start[:axis], start, *[0] * (len(shape) - axis - 1))
            if size:
                yield Slice(starts, region.step, (*region.shape[:axis], size, *shape[axis + 1 :]))


def _keeps_vectors(place: Layout, dense: Layout) -> bool:
    """Whether a kernel can move as many elements at a time there as in an array of their own."""
    if 1 not in dense.strides:
        return True
    axis, itemsize = dense.strides.index(1), dense.spec.dtype.itemsize
    width = math.gcd(dense.spec.shape[axis] * itemsize, VECTOR_BYTES)
    offsets = [place.misalignment, *(stride * itemsize for at, stride in enumerate(place.strides) if at != axis)]
    return place.strides[axis] == 1 and not any(offset % width for offset in offsets)


def reshaped_order(source: Layout, shape: tuple[int, ...]) -> Order:
    """Channels-last if the source is so, going by the first of the axes that each new one is made of."""
    before = zip(accumulate(source.spec.shape, mul, initial=1), source.strides, strict=False)
    leading = {count: stride for count, stride in before if stride}
    counts = zip(accumulate(shape, mul, initial=1), shape, strict=False)
    order = order_of(shape, tuple(leading.get(count, 0) if size > 1 else 0 for count, size in counts))
    return order if len(shape) in (4, 5) and order == channels_last(len(shape)) else row_major(len(shape))


class Placement:
    def __init__(self, program: FusedProgram, builder: Builder, wanted: Mapping[Value, Order]) -> None:
        self.builder, self.arrays, self.wanted = builder, builder.arrays, wanted
        self.homes: dict[Value, list[Array]] = {}
        self.joins: dict[Value, list[tuple[Step, Operand, Slice | Reshape]]] = defaultdict(list)
        self.dense = {operand.value for operand in program.outputs}
        # Small outputs that lie within each other, as a dense block's statistics do, are copied out at the end.
        concats = (unit for unit in program.units if isinstance(unit, Step) and isinstance(unit.primitive, Concat))
        made = (step.results[0] for step in concats)
        self.late = [value for value in made if value in self.dense and value.spec.nbytes <= _SMALL_BYTES]
        self.dense.difference_update(self.late)
        self.owning: set[Value] = set()
        self.read: set[Value] = set()  # by other units than joins
        self.written = {self.arrays[write.target].pointer.buffer for write in program.writes}
        self.waiting: dict[Value, list[Job]] = defaultdict(list)
        for unit in program.units:
            if isinstance(unit, Step) and is_join(unit.primitive):
                for operand, view in zip(unit.operands, join_views(unit), strict=True):
                    self.joins[operand.value].append((unit, operand, view))
                continue
            self.read.update(unit.reads)
            step = unit if isinstance(unit, Step) else None if unit.prologue else unit.anchor
            if step and not isinstance(step.primitive, Slice):
                self.dense.update(step.reads)

    def regions(self, value: Value, dense: Layout, depth: int = 0) -> tuple[list[Array], bool]:
        """Where to store a value that would otherwise lie so, and whether it needs an array of its own too."""
        found: list[Array] = []
        needs_own = value in self.dense
        for step, operand, view in self.joins.get(value, ()) if value.spec.size and depth < _DEEPEST else ():
            seen, (result,) = locate({value: Array(Pointer(None), dense)}, operand).layout, step.results
            is_reshape, count = isinstance(step.primitive, Reshape), seen.spec.size // value.spec.size
            copies = not (is_reshape and view_layout(step.primitive, seen))
            # An operand that is flat along an axis cannot tell where that axis belongs.
            tells_order = operand.shape.count(1) <= min(other.shape.count(1) for other in step.operands)
            if copies and 0 < count <= MOST_REGIONS - len(found) and (tells_order or result in self.homes):
                for home in self._homes_of_join(step, seen, depth + 1):
                    places = list(_repeats(operand, home.view(view)))
                    if len(found) + count <= MOST_REGIONS and all(_keeps_vectors(x.layout, dense) for x in places):
                        found += places
            needs_own |= is_reshape and result not in self.homes  # which may then be a view of it
        return found, needs_own

    def _settle(self, value: Value, order: Order, depth: int = 0, view: Reshape | None = None) -> list[Array]:
        """Chooses a value's homes, of which each must allow `view`."""
        own = self.arrays.get(value)
        homes, needs_own = self.regions(value, own.layout if own else dense_layout(value.spec, order), depth)
        homes = [home for home in homes if not view or view_layout(view, home.layout)]
        if own or needs_own or not homes:
            homes.insert(0, own or self.builder.new_array(value.spec, order))
            self.owning.add(value)
        self.arrays[value], self.homes[value] = homes[0], homes
        return homes

    def _homes_of_join(self, step: Step, source: Layout, depth: int = 0) -> list[Array]:
        (result,) = step.results
        if result in self.homes:
            return self.homes[result]
        if not isinstance(step.primitive, Reshape):
            return self._settle(result, self.wanted.get(result, source.order), depth)
        view, order = Reshape(source.spec.shape), self.wanted.get(result) or reshaped_order(source, result.spec.shape)
        if view_layout(view, dense_layout(result.spec, order)) is None:
            order = row_major(len(order))
        return self._settle(result, order, depth, view)

    def with_homes(self, expression: Expression, orders: Sequence[Order]) -> Expression:
        """Gives each stored value its homes, with one more store for each but the first."""
        copies = []
        for access, order in zip(expression.stores, orders, strict=True):
            for home in self._settle(access.value, order)[1:]:
                copy = Access(Value(access.value.spec), access.axes)
                self.arrays[copy.value] = home
                copies.append(Computed(Pointwise("cast", home.dtype), copy, (access,)))
        stores = (*expression.stores, *(copy.result for copy in copies))
        return expression._replace(nodes=(*expression.nodes, *copies), stores=stores)

    def _holds(self, region: Array, operand: Operand) -> bool:
        homes = self.homes.get(operand.value) or [self.arrays[operand.value]]
        size = region.layout.spec.size
        if not size or size > len(homes) * operand.value.spec.size:
            return not size
        return all(place in homes for place in _repeats(operand, region))

    def _enclosing(self, value: Value) -> Value | None:
        """The concatenation that holds it everywhere, if nothing else reads it."""
        uses = self.joins.get(value, ())
        if value in self.read or value in self.owning or len(uses) != 1:
            return None
        step, operand, view = uses[0]
        homes = self.homes.get(step.results[0]) if isinstance(step.primitive, Concat) else None
        return step.results[0] if homes and all(self._holds(home.view(view), operand) for home in homes) else None

    def join(self, step: Step) -> list[Job]:
        """Fills in what the operands' makers have not. A reshape is a view where it can be."""
        builder, primitive, (result,) = self.builder, step.primitive, step.results
        sources = [builder.locate(operand) for operand in step.operands]
        largest = max(sources, key=lambda source: source.layout.spec.size)
        if isinstance(primitive, Reshape) and result not in self.homes and view_layout(primitive, largest.layout):
            self.arrays[result] = largest.view(primitive)
            return []
        jobs = self.waiting.pop(result, [])
        for home in self._homes_of_join(step, largest.layout):
            for operand, source, view in zip(step.operands, sources, join_views(step), strict=True):
                if not self._holds(home.view(view), operand):
                    jobs.append(builder.copy_job(source, home.view(view)))
            if isinstance(primitive, Pad):
                margins = _margins(primitive.region, primitive.shape)
                jobs += [builder.fill_job(home.view(margin), primitive.value) for margin in margins]
        # The borders of an image share one launch. An input must be read before the program overwrites it.
        outer = self._enclosing(result)
        if not outer or any(source.pointer.buffer in self.written for source in sources):
            return jobs
        self.waiting[outer] += jobs
        return []

    def finish(self) -> None:
        """Gives memory of its own to each output that has none yet."""
        jobs = []
        for value in (value for value in self.late if value not in self.owning):
            region = self.arrays[value]
            self.arrays[value] = self.builder.new_array(value.spec, region.layout.order)
            jobs.append(self.builder.copy_job(region, self.arrays[value]))
        self.builder.run(jobs)
