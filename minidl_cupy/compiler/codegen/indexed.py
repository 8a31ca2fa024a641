"""Nodes that depend on their position in the domain: Iota, RandomBits, Gather, Scatter and the pools."""

from collections.abc import Callable, Sequence

from minidl.core.geometry import MAX_SPATIAL_RANK, Window
from minidl.core.primitives import Gather, Iota, MaxPoolGrad, RandomBits, Resample, Reshape, Scatter
from minidl.fusion import Access, Computed, Operand
from minidl.fusion.cut import pool_overlap
from minidl_cupy.compiler.codegen.domain import Addressing
from minidl_cupy.compiler.codegen.members import Members
from minidl_cupy.compiler.layout import Array, Strides, dense_strides, row_major
from minidl_cupy.device.headers import c_type

MAX_UNROLLED_TAPS = 27  # a larger window's size is a run-time argument
_MOST_HELD_CLAIMS = 4

Locate = Callable[[Operand], Array]


def in_domain(result: Access, strides: Sequence[int], rank: int) -> Strides:
    """Strides along the result's own axes, as strides along the domain's."""
    moved = dict(zip(result.axes, strides, strict=False))
    return tuple(moved.get(axis, 0) for axis in range(rank))


def position_on(result: Access, axis: int, rank: int) -> Strides:
    """The strides whose offset is the coordinate on the result's `axis`."""
    return in_domain(result, [other == axis for other in range(len(result.axes))], rank)


def pool_positions(result: Access, rank: int) -> list[Strides]:
    return [position_on(result, axis, rank) for axis in range(2, len(result.axes))]


def node_strides(node: Computed, locate: Locate, rank: int) -> list[Strides]:
    """Every offset that the node computes: one for each table, then those of its position."""
    primitive, result = node.primitive, node.result
    tables = [locate(table).layout.strides for table in node.tables]
    if isinstance(primitive, Iota | RandomBits):
        shape = result.value.spec.shape
        flat = in_domain(result, dense_strides(shape, row_major(len(shape))), rank)
        return [*[(0,) * rank] * len(tables), flat]
    if isinstance(primitive, MaxPoolGrad):
        return [*(in_domain(result, strides[:2], rank) for strides in tables), *pool_positions(result, rank)]
    if isinstance(primitive, Reshape):
        return [position_on(result, axis, rank) for axis in range(len(result.axes))]
    if isinstance(primitive, Resample):
        line = [0 if axis in primitive.axes else stride for axis, stride in enumerate(tables[0])]
        return [in_domain(result, line, rank), *(position_on(result, axis, rank) for axis in primitive.axes)]
    if not isinstance(primitive, Gather | Scatter):
        return []
    axis = primitive.axis
    lines = [in_domain(result, (*strides[:axis], 0, *strides[axis + 1 :]), rank) for strides in tables]
    return [*lines, position_on(result, axis, rank)] if isinstance(primitive, Scatter) else lines


def _line(array: Array, offset: str, axis: int, members: Members) -> str:
    start = f"{members.tensor(array)} + {offset}"
    return f"Line<{c_type(array.dtype)}>{{{start}, {members.index('stride', array.layout.strides[axis])}}}"


def _reporter(node: Computed, members: Members) -> str:
    return members.fault() if node.can_fail else "Unreported{}"


def spell_element(node: Computed, operands: list[str], locate: Locate, addressing: Addressing) -> str:
    """Lane `i` of an Iota, RandomBits, Gather or Scatter."""
    primitive, members = node.primitive, addressing.members
    offsets = [addressing.lane_offset(strides) for strides in node_strides(node, locate, addressing.domain.rank)]
    if isinstance(primitive, Iota):
        return offsets[0]
    axis = primitive.axis if isinstance(primitive, Gather | Scatter) else 0
    arrays = [locate(table) for table in node.tables]
    lines = [_line(array, offset, axis, members) for array, offset in zip(arrays, offsets, strict=False)]
    if isinstance(primitive, RandomBits):
        return f"random_bits({lines[0]}, {offsets[-1]})"
    length = members.add("i64", "length", arrays[0].shape[axis])
    fault = _reporter(node, members)
    if isinstance(primitive, Gather):
        return f"gather({lines[0]}, {operands[0]}, {length}, {fault})"
    assert isinstance(primitive, Scatter)
    size = members.index("length", node.result.value.spec.shape[axis])
    arguments = ", ".join([operands[0], offsets[-1], size, length, fault, *lines])
    return f"scatter<{str(primitive.mode == 'add').lower()}>({arguments})"


def _entry_reader(array: Array, strides: Strides, axis: int, addressing: Addressing) -> str:
    return f"[&](Entry<Index> cell) {{ return {addressing.load(array, strides, (array.layout.strides[axis],))}; }}"


def spell_gathered_lanes(node: Computed, index: str, locate: Locate, addressing: Addressing) -> str:
    """All lanes of a Gather, which share their index."""
    assert isinstance(node.primitive, Gather)
    members, source, axis = addressing.members, locate(node.tables[0]), node.primitive.axis
    (strides,) = node_strides(node, locate, addressing.domain.rank)
    length = members.add("i64", "length", source.shape[axis])
    arguments = ", ".join([index, length, _reporter(node, members), _entry_reader(source, strides, axis, addressing)])
    return f"gather_lanes<{c_type(source.dtype)}, COUNT, Index>({arguments})"


def spell_scatter_sums(node: Computed, locate: Locate, addressing: Addressing) -> str | None:
    """What a sorted scatter adds to all lanes of a step, if they share their index and their position."""
    primitive, members, domain = node.primitive, addressing.members, addressing.domain
    if not (isinstance(primitive, Scatter) and primitive.mode == "add" and len(node.tables) == 3):
        return None
    index_strides, value_strides, order_strides, position = node_strides(node, locate, domain.rank)
    if domain.lane_axis is None or any(item[domain.lane_axis] for item in (index_strides, order_strides, position)):
        return None
    (index, values, order), axis = map(locate, node.tables), primitive.axis
    arguments = [
        addressing.offset(position),
        members.index("length", node.result.value.spec.shape[axis]),
        members.add("i64", "length", index.shape[axis]),
        _reporter(node, members),
        _line(index, addressing.offset(index_strides), axis, members),
        _line(order, addressing.offset(order_strides), axis, members),
        _entry_reader(values, value_strides, axis, addressing),
    ]
    return f"scatter_sums<{c_type(values.dtype)}, COUNT, Index>({', '.join(arguments)})"


def spell_window(window: Window, result: Access, addressing: Addressing) -> str:
    """The first two arguments of `max_pool` and `for_each_claim`."""
    members, missing = addressing.members, MAX_SPATIAL_RANK - window.rank
    axes = ["{1, 1, 1, 0, 1, 1}"] * missing
    for axis in window.axes:
        constants = [
            str(value) if window.taps <= MAX_UNROLLED_TAPS else members.add("int", "window", value)
            for value in (axis.kernel, axis.stride, axis.dilation)
        ]
        sizes = [members.add("int", "window", value) for value in (axis.before, axis.input, axis.output)]
        axes.append(f"{{{', '.join(constants + sizes)}}}")
    positions = [f"int({addressing.offset(strides)})" for strides in pool_positions(result, addressing.domain.rank)]
    return f"{{{', '.join(axes)}}}, {{{', '.join(['0'] * missing + positions)}}}"


def holds_claims(primitive: MaxPoolGrad) -> bool:
    return primitive.window.taps <= MAX_UNROLLED_TAPS and pool_overlap(primitive) <= _MOST_HELD_CLAIMS


def spell_pool_gradient(node: Computed, locate: Locate, addressing: Addressing) -> tuple[str, str]:
    """The type of what is fetched, and how."""
    assert isinstance(node.primitive, MaxPoolGrad)
    types = ", ".join([*(c_type(table.value.spec.dtype) for table in node.tables), "COUNT"])
    held = f"HeldPoolGrad<{types}, {pool_overlap(node.primitive)}>"
    fetched = held if holds_claims(node.primitive) else f"SummedPoolGrad<{types}>"
    readers = [
        f"[&](PoolCell cell) {{ return {addressing.load(array, strides, array.layout.strides[2:])}; }}"
        for array, strides in zip(
            map(locate, node.tables), node_strides(node, locate, addressing.domain.rank), strict=False
        )
    ]
    arguments = [spell_window(node.primitive.window, node.result, addressing), *readers]
    return fetched, f"{fetched}::fetch({', '.join(arguments)})"
